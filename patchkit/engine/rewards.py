"""A reward model's forward: its backbone runs packed, and its own pooling and head see the padded batch."""

from typing import Any

import torch
from torch import Tensor, nn

from patchkit.engine import context
from patchkit.engine.model.describe import Model, describe_backbone, read_by
from patchkit.engine.model.probe import attempt, once_per_model, ordinary_ids, twin_of
from patchkit.engine.plan.passes import Batch
from patchkit.engine.plan.planner import limits_of, make_plan
from patchkit.engine.reasons import Reason, Why
from patchkit.engine.request import IGNORED, Caller
from patchkit.engine.run.agreement import agreed
from patchkit.engine.run.steps import count_tokens, packed, steps_of
from patchkit.engine.swaps import Swap


@torch.compiler.disable
def rewards(module: nn.Module, inputs: dict[str, Any], caller: Caller) -> Any:
    """`module(**inputs)`, which has `input_ids` and an `attention_mask`, or why stock must run that."""
    if isinstance(model := describe_backbone(module), Reason):
        return model
    if model.scope.has_vouched_forward:
        return Why.FOREIGN_FORWARD(model=model.name)
    if reason := read_by(caller.reader, model).watched or _unknown_pooling(model):
        return reason

    ids, pad = inputs["input_ids"], model.config.pad_token_id
    read = (inputs["attention_mask"] != 0) | (ids != pad)  # the pooling goes by the ids, and not by the mask
    planned = {name: value for name, value in inputs.items() if name != "margin"}  # which the model only hands on
    limits = limits_of(model, planned, ids.shape, caller)
    plan = make_plan(Batch.read(planned, torch.where(read, 0, IGNORED).to(model.device), limits, 1), limits)
    if plan.decoder is None:
        return plan.outcomes["packing"]
    if isinstance(model := agreed(model, plan, caller), Reason):
        return model
    (step,) = steps_of(plan, planned, caller)

    def on_packed_tokens(backbone: context.Function, /, *_: Any, **__: Any) -> Any:
        outputs = backbone(**step.inputs)
        states = outputs.last_hidden_state[0].index_select(0, step.sources)
        outputs["last_hidden_state"] = step.padded(states, ids.shape)
        return outputs

    with packed(model, step, caller), context.around_call(model.inner.base_model, on_packed_tokens, Swap.FORWARD):
        outputs = module(**inputs)
    count_tokens(plan, caller)
    return outputs


@once_per_model
def _unknown_pooling(model: Model) -> Reason | None:
    """Watch the forward once, with NaN for the state of every pad token."""
    inner, pad = model.inner, model.config.pad_token_id
    is_causal = any(getattr(module, "is_causal", False) for module in inner.modules())  # short rows upset some encoders
    if inner.base_model is inner or pad is None or not is_causal:
        return Why.NOT_A_DECODER(model=model.name)
    ids = ordinary_ids(model, 2, 4)
    ids[0, -1] = ids[1, 0] = pad
    mask, given = (ids != pad).long(), []

    def before(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given.append([id(value) for value in (*args, *kwargs.values()) if isinstance(value, Tensor)])

    def after(_module: nn.Module, _args: Any, outputs: Any) -> None:
        outputs["last_hidden_state"] = outputs.last_hidden_state.masked_fill(mask[..., None] == 0, torch.nan)

    with twin_of(model) as (twin, _), torch.no_grad():
        twin.inner.base_model.register_forward_pre_hook(before, with_kwargs=True)
        twin.inner.base_model.register_forward_hook(after)
        found = attempt(lambda: twin.root(input_ids=ids, attention_mask=mask, use_cache=False).logits)
    if isinstance(found, Exception):
        return Why.PROBE_FAILED(model=model.name, what="pooling", error=found)
    return Why.POOLING(model=model.name) if given != [[id(ids), id(mask)]] or found.isnan().any() else None
