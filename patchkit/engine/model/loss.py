"""Whether the loss that a model returns for its labels is one that can be built from per-token log-probs."""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss import loss_utils

from patchkit.engine.model.describe import LanguageModel
from patchkit.engine.model.probe import attempt, ordinary_ids, ramp_logits, stubs_for, twin_of
from patchkit.engine.provenance.origins import Foreign, is_foreign, label
from patchkit.engine.provenance.reach import foreign_behind
from patchkit.engine.provenance.scope import blame
from patchkit.engine.reasons import Reason, Why
from patchkit.engine.walk import walk
from patchkit.patcher.definitions import mentions_of


class ModelLoss(NamedTuple):
    """It is transformers' cross-entropy, plus perhaps a multiple of the model's `aux_loss`."""

    arguments: frozenset[str]  # those of the forward's that reach the cross-entropy
    aux_weight: float


def loss_of(model: LanguageModel) -> ModelLoss | Reason:
    if reason := _other_loss_function(model.inner):
        return reason
    if model.scope.has_vouched_forward:
        return Why.FOREIGN_FORWARD(model=model.name)
    if (mentions := mentions_of(type(model.inner).forward)) is None or "training" in mentions.attributes:
        return Why.LOSS_MODE(model=model.name)
    return model.description.once(loss_of, lambda: _watch(model), sees_hooks=model.has_foreign_code)


def _other_loss_function(model: PreTrainedModel) -> Reason | None:
    """Unless the model would call transformers' cross-entropy, as transformers wrote it."""
    if replaced := foreign_behind(loss_utils, ("ForCausalLMLoss",)):
        return blame(Why.FOREIGN_HEAD, replaced)
    if (function := model.loss_function) is loss_utils.ForCausalLMLoss:
        return None
    if hasattr(model, "_loss_function") or not is_foreign(function):
        return Why.LOSS_FUNCTION(function=label(function))
    return blame(Why.FOREIGN_HEAD, Foreign(f"the loss function {label(function)}", vouchable=False))


def _ignores(model: LanguageModel, module: nn.Module, argument: int | str) -> bool:
    """Whether its forward never mentions that parameter, as in Gemma 3, or hands it down unread, as in Gemma 4."""
    is_named = argument in inspect.signature(type(module).forward).parameters
    if not is_named and (isinstance(argument, int) or model.has_foreign_code):
        return False
    forwards = {type(each).forward for each in ([module] if is_named else walk(module))}
    found = (mentions_of(forward) for forward in forwards if not forward.__module__.startswith("torch."))
    return all(each is not None and argument not in each.names | each.strings for each in found)


@torch.inference_mode(False)  # where tensors keep no version
def _watch(model: LanguageModel) -> ModelLoss | Reason:
    """Watch the forward hand three tokens' logits and labels to a loss function of ours."""
    ids, device = ordinary_ids(model, 1, 3), model.device
    given = {"labels": ids.clone(), "shift_labels": ids.clone(), "num_items_in_batch": torch.tensor(7, device=device)}
    routed = {"output_router_logits": True} if hasattr(model.config, "output_router_logits") else {}
    calls: list[dict[str, Any]] = []
    readers: list[nn.Module] = []  # of the labels

    def loss_function(*args: Any, **kwargs: Any) -> Tensor:
        calls.append(dict(zip(("logits", "labels", "vocab_size"), args, strict=False)) | kwargs)
        return torch.ones((), device=device)

    def on_child(child: nn.Module, _twin: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        handed = (key for key, value in (*enumerate(args), *kwargs.items()) if value is given["labels"])
        readers.extend(child for key in handed if not _ignores(model, child, key))

    with twin_of(model, stubs_for(model, ids.shape)) as (twin, twins), torch.no_grad():
        vars(twin.head)["forward"] = lambda _: ramp_logits(twin.head)
        twin.inner.loss_function = loss_function
        for child in model.inner.children():  # in transformers 4, a multimodal model is its own `base_model`
            twins[child].register_forward_pre_hook(functools.partial(on_child, child), with_kwargs=True)
        outputs = attempt(lambda: twin.root(input_ids=ids, use_cache=False, **given, **routed))
    if isinstance(outputs, Exception):
        return Why.PROBE_FAILED(model=model.name, what="loss", error=outputs)
    if len(calls) != 1 or calls[0].get("labels") is not given["labels"] or "ignore_index" in calls[0]:
        return Why.LOSS_FORM(model=model.name)
    if given["labels"]._version or readers:
        return Why.LABELS_USED(model=model.name)
    aux_loss, weight = outputs.get("aux_loss"), getattr(model.inner, "router_aux_loss_coef", 0.0)
    expected = torch.ones((), device=device) + (0 if aux_loss is None else weight * aux_loss)
    same_logits = outputs.get("logits") is not None and torch.equal(calls[0]["logits"].float(), outputs.logits.float())
    if not same_logits or not torch.allclose(outputs.loss, expected, rtol=1e-6):
        return Why.LOSS_FORM(model=model.name)
    return ModelLoss(frozenset(key for key, value in given.items() if calls[0].get(key) is value), weight)
