"""The one scoring seam: plan the batch, run the model's own forward with the fused head in it, scatter the results."""

import contextlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from patchkit.kernels import TokenScores
from patchkit.kernels.backend import autocast_dtype, backend_for
from patchkit.kernels.head.api import scatter_scores
from patchkit.replacements import ACTIVE, RL_REPLACEMENTS
from patchkit.replacements.layers.rivals import owned_elsewhere
from patchkit.replacements.planning.attention import PackedRun
from patchkit.replacements.planning.choice import make_plan
from patchkit.replacements.planning.noise import separate_random_state
from patchkit.replacements.planning.plan import Pass
from patchkit.replacements.planning.zero_rows import reached_parameters, without_gradient
from patchkit.replacements.scoring.eligibility import Decline, Parts, find_parts, upcasts_its_input
from patchkit.replacements.scoring.interception import intercepted
from patchkit.replacements.scoring.probe import Tail, stand_in_logits, tail_of
from patchkit.replacements.scoring.recording import count_tokens, record, stage_of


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

    device, stage = parts.head.weight.device, stage_of(trainer, model)
    plan = make_plan(trainer, parts, inputs, request.targets.to(device))
    for feature, outcome in plan.outcomes.items():
        record(feature, trainer, stage, outcome)
    packed = None if plan.decoder is None else PackedRun(plan.decoder, plan.lean)
    results: list[Any] = []
    for step in plan.passes:
        # DDP must see one forward on every rank, so a second pass goes round it. The first brings every gradient,
        # and draws as many random numbers as stock's one pass.
        entry = parts.root if results else model
        spared = reached_parameters(parts, inputs) if _is_spared(step) and not results else []
        random_state = separate_random_state(device) if results else contextlib.nullcontext()
        with _running(packed, step, parts, inputs) as own, random_state:
            results.append(_run(entry, parts, step, own, tail, request, spared))

    fields = zip(*(outputs["logits"] for outputs in results), strict=True)
    flat = TokenScores._make(None if pieces[0] is None else torch.cat(pieces) for pieces in fields)
    tokens = scatter_scores(flat, torch.cat([step.destinations for step in plan.passes]), request.targets.shape)
    results[0]["logits"] = None

    record("head", trainer, stage, backend_for(device.type))
    _record_rivals(trainer, model)
    if packed is not None:
        record("packing", trainer, stage, f"{packed.backend} attention")
    if packed is not None and plan.lean is not None:
        for reason in plan.lean.reasons:
            record("layers", trainer, stage, Decline(reason, by_request=True))
        if plan.lean.ran:
            record("layers", trainer, stage, "lean layer, as a CUDA graph" if packed.replayed else "lean layer")
    count_tokens(
        stock=request.targets.numel(),
        run=sum(step.tokens for step in plan.passes),
        backward=sum(step.tokens for step in plan.passes if not step.idle) if torch.is_grad_enabled() else 0,
        projected=len(flat.logprobs),
    )
    return Scored(tokens, results[0])


def declined(trainer: Any, model: nn.Module, decline: Decline) -> None:
    """Record that stock will do this call."""
    _record_rivals(trainer, model)
    record("head", trainer, stage_of(trainer, model), decline)


def _record_rivals(trainer: Any, model: nn.Module) -> None:
    for reason in owned_elsewhere(model) if "layers" in ACTIVE else ():
        record("layers", trainer, stage_of(trainer, model), reason)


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
    tail = tail_of(parts, model, inputs, request.targets.shape)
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


def _is_spared(step: Pass) -> bool:
    """Whether stock would keep a graph for this pass, and we do not."""
    return step.idle and torch.is_grad_enabled()


def _running(
    packed: PackedRun | None, step: Pass, parts: Parts, inputs: dict[str, Any]
) -> contextlib.AbstractContextManager[dict[str, Any]]:
    if packed is None:
        return contextlib.nullcontext(step.inputs)
    return packed.running(step, parts.language_model.base_model, inputs.get("attention_mask"))


def _run(
    model: nn.Module,
    parts: Parts,
    step: Pass,
    inputs: dict[str, Any],
    tail: Tail,
    request: Request,
    spared: list[nn.Parameter],
) -> Any:
    """The model's outputs, with the flat scores where the logits would be. `spared` get zeros from an idle pass."""
    scores, is_spared = [], _is_spared(step)

    def fused_head(hidden: Tensor) -> Tensor:
        scores.append(_project(hidden.flatten(0, 1).index_select(0, step.sources), parts.head, step, tail, request))
        return stand_in_logits(parts.head)

    def drop_graph(*_: Any) -> None:
        torch.set_grad_enabled(False)  # inside DDP, which gets ready for a backward pass only while gradients are on

    def hand_over(outputs: Any) -> None:
        (outputs["logits"],) = scores
        if is_spared:
            torch.set_grad_enabled(True)
            torch.clear_autocast_cache()
            outputs["logits"] = without_gradient(outputs["logits"], spared)

    with (
        torch.set_grad_enabled(torch.is_grad_enabled()),
        parts.root.register_forward_pre_hook(drop_graph) if is_spared else contextlib.nullcontext(),
        intercepted(parts, fused_head, hand_over),
    ):
        return model(**inputs)


def _project(states: Tensor, head: nn.Linear, step: Pass, tail: Tail, request: Request) -> TokenScores:
    device = states.device.type
    if request.float32_head or upcasts_its_input(head):
        states = states.float()
    with torch.autocast(device, enabled=False) if request.float32_head else contextlib.nullcontext():
        dtype = head.weight.dtype if autocast_dtype(device) else states.dtype
        return RL_REPLACEMENTS["linear_logprobs"](
            states,
            head.weight.to(dtype),
            step.targets,
            None if head.bias is None else head.bias.to(dtype),
            temperature=request.temperature,
            logit_scale=tail.logit_scale,
            softcap=tail.softcap,
            expected_grad=torch.ones_like(step.targets) if request.mean_loss else None,
            lookahead=not request.entropy_in_loss,
            check_targets=False,
            **dict.fromkeys(request.statistics, True),
        )
