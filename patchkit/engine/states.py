"""A backbone's states at every position, for code that wants real logits. The model's own head and loss do the rest."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from patchkit.engine import context
from patchkit.engine.model.decoder import Decoder
from patchkit.engine.model.describe import describe_backbone, read_by
from patchkit.engine.model.zero import has_shards
from patchkit.engine.plan.padding import plan_everywhere
from patchkit.engine.plan.passes import Batch
from patchkit.engine.plan.planner import limits_of
from patchkit.engine.reasons import Reason, Why
from patchkit.engine.request import Caller
from patchkit.engine.run.steps import count_tokens, fuses, packed, steps_of
from patchkit.engine.swaps import Swap

_FOR_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch")  # a model's forward hands them on, unread


@contextlib.contextmanager
def packing_calls(module: nn.Module, caller: Callable[[], Caller]) -> Iterator[None]:
    """Meanwhile each call of `module`'s backbone is packed if it can be, as the model then stands."""
    if isinstance(model := describe_backbone(module), Reason):  # a wrapper may copy or compile what is swapped
        caller().record("packing", model)
        yield
        return
    backbone = model.inner.base_model

    @torch.compiler.disable
    def call(stock: context.Function, /, *args: Any, **kwargs: Any) -> Any:
        if context.current().is_scoring:
            return stock(*args, **kwargs)
        with context.using(is_scoring=True):
            inputs = dict(zip(_parameters(type(backbone).forward), args, strict=False)) | kwargs
            outputs = _unusual(backbone, inputs) or _packed(module, stock, inputs, caller())
            if isinstance(outputs, Reason):
                caller().record("packing", outputs)
                return stock(*args, **kwargs)
        return outputs

    with context.around_call(backbone, call, Swap.BACKBONE):
        yield


@functools.cache
def _parameters(forward: context.Function) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _unusual(backbone: Any, inputs: dict[str, Any]) -> Reason | None:
    """A call that wants more than the last states, or more than one derivative of them."""

    def asks(name: str) -> Any:
        return getattr(backbone.config.get_text_config(), name, None) if inputs.get(name) is None else inputs[name]

    if asks("output_hidden_states") or asks("output_attentions"):
        return Why.LAYER_OUTPUTS()
    is_checkpointed = getattr(getattr(backbone, "language_model", backbone), "gradient_checkpointing", False)
    drops_cache = is_checkpointed and backbone.training and torch.is_grad_enabled()
    if inputs.get("past_key_values") is not None or (asks("use_cache") and not drops_cache):
        return Why.CACHE_WANTED()
    if asks("return_dict") is False or not isinstance(ids := inputs.get("input_ids"), Tensor) or ids.ndim != 2:
        return Why.UNUSUAL_CALL()
    is_transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    return Why.UNUSUAL_CALL() if is_transformed or _is_checkpointed_whole() or not ids.numel() else None


def _is_checkpointed_whole() -> bool:
    """The caller's checkpoint would repeat the call in autograd's thread, which has none of our swaps."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) or ()
    is_in_function = not torch._C._is_fwd_grad_enabled() or torch._C._current_graph_task_id() != -1  # if reentrant
    return is_in_function or any(getattr(hook, "__module__", "") == "torch.utils.checkpoint" for hook in hooks)


def _packed(module: nn.Module, backbone: context.Function, inputs: dict[str, Any], caller: Caller) -> Any:
    """What the backbone returns, or why stock must run it."""
    if isinstance(model := describe_backbone(module), Reason):
        return model
    model, ids = read_by(caller.reader, model), inputs["input_ids"]
    inputs = {name: value for name, value in inputs.items() if name not in _FOR_THE_LOSS}
    if type(kept := inputs.get("logits_to_keep")) is int and not kept:  # all, in Gemma 4's backbone
        del inputs["logits_to_keep"]
    limits = limits_of(model, inputs, ids.shape, caller)
    if not isinstance(limits.decoder, Decoder):
        return limits.decoder
    batch = Batch.read(inputs, torch.zeros_like(ids, device=model.device), limits, 1)
    if isinstance(plan := plan_everywhere(model, batch, limits), Reason):
        return plan
    (step,) = steps_of(plan, inputs, caller)

    # Router logits, or what a hook keeps, could bring the padding a gradient unseen.
    may_spare = "skip-zero" in caller.features and not (limits.routes or model.has_foreign_code)
    runner = None
    if may_spare and step.tokens and step.tokens.padding and fuses(model, caller) and not has_shards(model.root):
        from patchkit.engine.layers.padding import SparingRunner  # needs Triton

        runner = SparingRunner(step.tokens)
    with packed(model, step, caller, runner=runner) as own:
        outputs = backbone(**own)
    if runner:
        runner.watch(outputs.last_hidden_state, caller)
    outputs["last_hidden_state"] = outputs.last_hidden_state[0].index_select(0, step.sources).unflatten(0, ids.shape)
    if routing := outputs.get("router_logits"):
        outputs["router_logits"] = tuple(logits.flatten(0, -2)[step.sources] for logits in routing)
    count_tokens(plan, caller)
    return outputs
