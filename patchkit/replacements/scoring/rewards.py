"""The planner, for a reward model: its backbone runs packed, and its own pooling and head see the padded batch."""

from typing import Any

import torch
from torch import Tensor, nn

from patchkit.engine.overrides import Function, around_call
from patchkit.replacements.models.eligibility import Body, find_body, under
from patchkit.replacements.models.probing import once_per_model, ordinary_ids, twin_of
from patchkit.replacements.outcomes import Decline, record
from patchkit.replacements.planning.choice import make_plan
from patchkit.replacements.planning.passes import IGNORED, Pass
from patchkit.replacements.planning.running import PackedRun
from patchkit.replacements.provenance import differentiates_twice
from patchkit.replacements.scoring.recording import record_plan, stage_of


@torch.compiler.disable
def score_rewards(trainer: Any, model: nn.Module, inputs: dict[str, Any]) -> Any:
    """`model(**inputs)`."""
    body, stage = find_body(model), stage_of(trainer, model)
    body = body if isinstance(body, Decline) else _obstacle(trainer, body, inputs) or body
    if isinstance(body, Decline):
        record("packing", trainer, stage, body)
        return model(**inputs)

    ids, pad = inputs["input_ids"], body.language_model.config.get_text_config().pad_token_id
    read = (inputs["attention_mask"] != 0) | (ids != pad)  # the pooling goes by the ids, and not by the mask
    planned = {name: value for name, value in inputs.items() if name != "margin"}  # which the model only hands on
    plan = make_plan(trainer, body, planned, torch.where(read, 0, IGNORED).to(body.device))
    for feature, outcome in plan.outcomes.items():
        record(feature, trainer, stage, outcome)
    if plan.decoder is None:
        return model(**inputs)

    (step,), packed, backbone = plan.passes, PackedRun(plan.decoder, plan.lean), body.language_model.base_model
    with packed.running(step, backbone, inputs["attention_mask"]), around_call(backbone, _as_packed(step, ids.shape)):
        outputs = model(**inputs)
    record_plan(trainer, model, plan, packed, ids.numel())
    return outputs


def _as_packed(step: Pass, shape: torch.Size) -> Function:
    def call(backbone: Function, /, *_: Any, **__: Any) -> Any:
        outputs = backbone(**step.inputs)
        outputs["last_hidden_state"] = step.padded(outputs.last_hidden_state[0].index_select(0, step.sources), shape)
        return outputs

    return call


def _obstacle(trainer: Any, body: Body, inputs: dict[str, Any]) -> Decline | None:
    model = body.language_model
    if any(inputs.get(name) is None for name in ("input_ids", "attention_mask")):
        return Decline("the batch has no input_ids, or no attention_mask", expected=True)
    if inputs.get("return_dict") is False or not getattr(model.config, "return_dict", True):
        return Decline("the model returns a tuple", expected=True)
    if body.scope.has_vouched_forward:
        return Decline(f"{type(model).__name__}'s forward is not transformers' own, and may pool in another way")
    if model.base_model is model or model.config.get_text_config().pad_token_id is None:
        return Decline("the model has no backbone, or no pad token", expected=True)
    if twice := differentiates_twice(trainer):
        return Decline(f"{twice.name} may take a second derivative, which the lean layer does not have")
    return under(trainer, body).watched or _unknown_pooling(body)


@once_per_model
def _unknown_pooling(body: Body) -> Decline | None:
    """Watch the forward once, with NaN for the state of every pad token."""
    model = body.language_model
    if not any(getattr(module, "is_causal", False) for module in model.modules()):  # short rows upset some encoders
        return Decline(f"{type(model).__name__} is not a causal decoder", expected=True)
    ids, pad = ordinary_ids(body, 2, 4), model.config.get_text_config().pad_token_id
    ids[0, -1] = ids[1, 0] = pad
    mask, given = (ids != pad).long(), []

    def before(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given.append([value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)])

    def after(_module: nn.Module, _args: Any, outputs: Any) -> None:
        outputs["last_hidden_state"] = outputs.last_hidden_state.masked_fill(mask[..., None] == 0, torch.nan)

    with twin_of(body) as (twin, _), torch.no_grad():
        twin.language_model.base_model.register_forward_pre_hook(before, with_kwargs=True)
        twin.language_model.base_model.register_forward_hook(after)
        rewards = twin.root(input_ids=ids, attention_mask=mask, use_cache=False).logits
    if [list(map(id, tensors)) for tensors in given] != [[id(ids), id(mask)]]:
        return Decline(f"{type(model).__name__} does not hand its backbone just the ids and the mask")
    return Decline(f"{type(model).__name__}'s reward reads the states of padding") if rewards.isnan().any() else None
