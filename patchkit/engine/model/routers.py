"""What a balancing loss does on this model: whether it trains anything, and whether it is the usual formula."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from patchkit.engine.model import balancing
from patchkit.engine.model.describe import Model
from patchkit.engine.model.probe import attempt, once_per_model, ordinary_ids, twin_of
from patchkit.engine.model.reentrant import is_reentrant
from patchkit.engine.model.rows import adapter_switches, separate_random_state
from patchkit.engine.model.zero import has_shards
from patchkit.engine.recurrence import is_recurrent
from patchkit.engine.walk import having
from patchkit.kernels.second_order import own_graph


def trains_routing(model: Model) -> bool:
    """On text. It is False only if no gradient can pass from any router's logits to a trained parameter.

    That is so if all of those come after the last router, and where a reentrant checkpoint cuts the logits off.
    """
    if model.has_foreign_code or has_shards(model.root):  # the twin has neither that code nor these parameters
        return True
    description = model.description
    trained = [each for each in description.parameters if each.requires_grad]
    layers = description.once(trains_routing, lambda: [*having(description.modules, "gradient_checkpointing")])
    # Not the checkpointing functions themselves, which TRL makes anew each time that it has sampled.
    checkpoints = [(each.training and each.gradient_checkpointing, is_reentrant(each)) for each in layers]
    key = trains_routing, *map(id, trained), adapter_switches(model), *checkpoints
    if key not in description.of_weights:
        description.of_weights[key] = attempt(functools.partial(_reaches, model, trained, layers)) is not False
    return description.of_weights[key]


def _reaches(model: Model, trained: list[nn.Parameter], layers: list[nn.Module]) -> bool:
    recurrent = filter(is_recurrent, model.description.modules)  # which the twin leaves out
    if any(each.requires_grad for module in recurrent for each in module.parameters()):
        return True
    routed: list[Any] = []

    def keep(_module: nn.Module, _args: object, outputs: Any) -> None:
        routed.append(outputs.get("router_logits") or ())
        outputs["router_logits"] = routed[-1] or None  # with no experts, a model fails in its own balancing loss

    unsaved = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
    with twin_of(model, training=True) as (twin, twins), separate_random_state(model.device), own_graph(), unsaved:
        for layer in layers:
            twins[layer].gradient_checkpointing = layer.gradient_checkpointing
        inputs = {"input_ids": ordinary_ids(model, 1, 8), "use_cache": False, "output_router_logits": True}
        twin.inner.base_model.register_forward_hook(keep)
        own = twin.root(**inputs).get("aux_loss")
    (logits,) = routed
    return not {*map(id, leaves(*logits, *[own] * isinstance(own, Tensor)))}.isdisjoint(map(id, trained))


def leaves(*outputs: Tensor) -> list[Tensor]:
    """The tensors to which a backward pass from these would give a gradient."""
    nodes: dict[Any, None] = {}
    queue = [output.grad_fn for output in outputs]
    for node in queue:
        if node is not None and node not in nodes:
            nodes[node] = None
            queue += (parent for parent, _ in node.next_functions)
    return [node.variable for node in nodes if hasattr(node, "variable")]


@once_per_model
def balances_as_usual(model: Model) -> bool:
    """Whether its forward's `aux_loss`, if it has one, is the formula in `balancing`, with the config's choices."""

    def agrees() -> bool:
        routings = []

        def replaced(_module: nn.Module, _args: object, outputs: Any) -> None:
            routings.append(balancing.made_up(outputs["router_logits"][0].shape[-1], model.device))
            outputs["router_logits"] = routings[0].padded()

        mask, choices = balancing.made_up(1, model.device).mask, model.config.num_experts_per_tok
        assert mask is not None
        inputs = {"input_ids": ordinary_ids(model, *mask.shape), "attention_mask": mask, "use_cache": False}
        with twin_of(model) as (twin, _), torch.no_grad():
            twin.inner.base_model.register_forward_hook(replaced)
            value = twin.root(**inputs, output_router_logits=True).get("aux_loss")
        return value is None or balancing.is_loss_of(routings[0], choices, value)

    return attempt(agrees) is True
