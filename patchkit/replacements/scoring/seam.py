"""The one scoring seam: plan the batch, run the model's own forward with the fused head in it, scatter the results."""

import contextlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from patchkit.kernels import TokenScores
from patchkit.kernels.backend import autocast_dtype, backend_for
from patchkit.kernels.head.api import scatter_scores
from patchkit.patcher.report import PathStatus
from patchkit.replacements import JOURNAL, RL_REPLACEMENTS
from patchkit.replacements.scoring.eligibility import Decline, Parts, find_parts, upcasts_its_input
from patchkit.replacements.scoring.interception import intercepted
from patchkit.replacements.scoring.plan import Plan, plan_batch
from patchkit.replacements.scoring.probe import Tail, stand_in_logits, tail_of


@dataclass(frozen=True)
class Request:
    inputs: dict[str, Any]  # what stock would pass to the model's forward
    targets: Tensor  # [rows, positions]: the token that each position predicts, or IGNORED
    statistics: tuple[str, ...] = ()  # fields of TokenScores
    temperature: float = 1.0
    float32_head: bool = False  # project outside autocast
    mean_loss: bool = False  # every log-prob will probably get the same gradient
    entropy_in_loss: bool = False
    # The logit scale and cap that stock applies to the backbone's output, where it bypasses the model's forward.
    stock_transform: tuple[float, float | None] | None = None


class Scored(NamedTuple):
    tokens: TokenScores  # shaped like the targets
    outputs: Any  # the model's own, without logits


@torch.compiler.disable
def score(trainer: Any, model: nn.Module, request: Request) -> Scored | None:
    """Score the targets under `model`, as the trainer holds it. None means that stock must; the report says why."""
    inputs = {key: value for key, value in request.inputs.items() if key not in ("labels", "logits_to_keep")}
    inputs["use_cache"] = False
    recognised = _recognise(trainer, model, inputs, request)
    if isinstance(recognised, Decline):
        declined(trainer, model, recognised)
        return None
    parts, tail = recognised

    plan = plan_batch(inputs, request.targets.to(parts.head.weight.device), parts.head.out_features)
    outputs = _run(model, parts, plan, tail, request)
    tokens = scatter_scores(TokenScores(*outputs["logits"]), plan.destinations, request.targets.shape)
    outputs["logits"] = None

    _record(trainer, model, "ran", backend=backend_for(parts.head.weight.device.type))
    JOURNAL.tokens.update({"run": request.targets.numel(), "projected": len(plan.targets)})
    return Scored(tokens, outputs)


def declined(trainer: Any, model: nn.Module, decline: Decline) -> None:
    """Record that stock will do this call."""
    _record(trainer, model, "not-needed" if decline.by_request else "declined", reason=decline.reason)


def _record(trainer: Any, model: nn.Module, status: PathStatus, **details: str) -> None:
    if model is getattr(trainer, "ref_model", None):
        stage = "reference model"
    else:
        stage = "training" if torch.is_grad_enabled() else "no-grad"
    JOURNAL.record("head", type(trainer).__name__, stage, status, **details)


def _recognise(
    trainer: Any, model: nn.Module, inputs: dict[str, Any], request: Request
) -> tuple[Parts, Tail] | Decline:
    parts = find_parts(model)
    if isinstance(parts, Decline):
        return parts
    # Policy and reference take the same path or neither does, so that their rounding cancels in a ratio.
    for other in getattr(trainer, "model_wrapped", None), getattr(trainer, "ref_model", None):
        if other is not None and other is not model and isinstance(other_parts := find_parts(other), Decline):
            return other_parts
    tail = tail_of(model, parts, inputs, request.targets.shape)
    if isinstance(tail, Decline):
        return tail
    return _conflict_with_stock(tail, request.stock_transform) or (parts, tail)


def _conflict_with_stock(tail: Tail, stock_transform: tuple[float, float | None] | None) -> Decline | None:
    """Where TRL's own head and the model disagree, the same training means TRL's; the user should hear of it."""
    if stock_transform is None:
        return None
    if not tail.reads_backbone:
        return Decline("the model changes its hidden states before the head, and TRL's head may not do the same")
    if tail.same_transform(*stock_transform):
        return None
    return Decline(
        f"TRL's head uses (logit scale, softcap) = {stock_transform}, but the model's forward uses "
        f"{(tail.logit_scale, tail.softcap)}, so TRL's log-probs for this model are probably wrong"
    )


def _run(model: nn.Module, parts: Parts, plan: Plan, tail: Tail, request: Request) -> Any:
    """The model's outputs, with the flat scores where the logits would be."""
    scores = []

    def fused_head(hidden: Tensor) -> Tensor:
        scores.append(_project(hidden.flatten(0, 1).index_select(0, plan.sources), parts.head, plan, tail, request))
        return stand_in_logits(parts.head)

    def hand_over(outputs: Any) -> None:
        (outputs["logits"],) = scores

    with intercepted(parts, fused_head, hand_over):
        return model(**plan.inputs)


def _project(states: Tensor, head: nn.Linear, plan: Plan, tail: Tail, request: Request) -> TokenScores:
    device = states.device.type
    if request.float32_head or upcasts_its_input(head):
        states = states.float()
    with torch.autocast(device, enabled=False) if request.float32_head else contextlib.nullcontext():
        dtype = head.weight.dtype if autocast_dtype(device) else states.dtype
        return RL_REPLACEMENTS["linear_logprobs"](
            states,
            head.weight.to(dtype),
            plan.targets,
            None if head.bias is None else head.bias.to(dtype),
            temperature=request.temperature,
            logit_scale=tail.logit_scale,
            softcap=tail.softcap,
            expected_grad=torch.ones_like(plan.targets) if request.mean_loss else None,
            lookahead=not request.entropy_in_loss,
            check_targets=False,
            **dict.fromkeys(request.statistics, True),
        )
