"""The one scoring seam: plan the batch, run the model's own forward with the fused head in it, scatter the results."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from patchkit.engine.overrides import Function
from patchkit.engine.scope import costs_everything
from patchkit.engine.walk import having
from patchkit.kernels import TokenScores
from patchkit.kernels.backend import autocast_dtype, backend_for
from patchkit.kernels.head.api import scatter_scores
from patchkit.kernels.losses.candidates import candidate_logprobs
from patchkit.kernels.losses.projection import Projection
from patchkit.replacements import RL_REPLACEMENTS
from patchkit.replacements.models.eligibility import Parts, find_parts, under, upcasts_its_input
from patchkit.replacements.models.probing import ramp_logits
from patchkit.replacements.models.sharding import is_sharded
from patchkit.replacements.outcomes import Decline, record
from patchkit.replacements.planning.choice import make_plan
from patchkit.replacements.planning.lockstep import note_second_pass
from patchkit.replacements.planning.noise import separate_random_state
from patchkit.replacements.planning.passes import Pass
from patchkit.replacements.planning.running import PackedRun
from patchkit.replacements.planning.zero_rows import Reached, without_gradient
from patchkit.replacements.provenance import differentiates_twice, replaced_reduction
from patchkit.replacements.scoring.interception import intercepted
from patchkit.replacements.scoring.recording import count_tokens, record_plan, record_rivals, stage_of, teachers_of
from patchkit.replacements.scoring.tail import Tail, tail_of


@dataclass(frozen=True)
class Request:
    inputs: dict[str, Any]  # what stock would pass to the model's forward
    targets: Tensor  # [rows, positions]: the token that each position predicts, or IGNORED
    statistics: tuple[str, ...] = ()  # fields of TokenScores
    candidates: Tensor | None = None  # [rows, positions or fewer, ids]: log-probs are among these, less any -1
    temperature: float = 1.0
    float32_head: bool = False  # project outside autocast
    mean_loss: bool = False  # every log-prob will probably get the same gradient
    entropy_in_loss: bool = False
    # The logit scale and cap that stock applies to the backbone's output, where it bypasses the model's forward.
    stock_transform: tuple[float, float | None] | None = None
    stock_reads_backbone: bool = False  # it bypasses the forward, but we leave the projection to it
    outlives_forward: bool = False  # the states or the head's weight are used after the forward has returned
    passed_on: dict[str, Any] = field(default_factory=dict)  # what stock's forward also hands to the backbone, unread

    @property
    def forward_inputs(self) -> dict[str, Any]:
        inputs = {key: value for key, value in self.inputs.items() if key not in ("labels", "logits_to_keep")}
        return inputs | {"use_cache": False}

    @property
    def watched_inputs(self) -> dict[str, Any]:
        """For a backbone that holds foreign code, which may read any of its arguments."""
        if self.stock_transform:  # TRL's heads switch the cache off too
            return self.forward_inputs
        return {key: x for key, x in (self.inputs | self.passed_on).items() if key not in ("labels", "logits_to_keep")}


class _Reshaped(Exception):
    """Foreign code has changed the number of positions."""


class Scored(NamedTuple):
    tokens: TokenScores  # shaped like the targets
    outputs: Any  # the model's own, without logits
    vocabulary: int


# Takes the states that have a target, in the batch's order, and the pass. It runs inside the model's wrappers, so under
# its autocast, and DDP finds the parameters in use behind the tensors that it returns.
Head = Callable[[Projection, Pass], Any]


@torch.compiler.disable
def score(trainer: Any, model: nn.Module, request: Request) -> Scored | None:
    """Score the targets under `model`, as the trainer holds it. None means that stock must; the report says why."""
    if (found := _recognised(trainer, model, request)) is None:
        return None
    if not (results := _attempt(trainer, model, request, *found, functools.partial(_token_scores, request))):
        return None
    fields = zip(*(outputs["logits"] for _, outputs in results), strict=True)
    flat = TokenScores._make(None if pieces[0] is None else torch.cat(pieces) for pieces in fields)
    tokens = scatter_scores(flat, torch.cat([step.destinations for step, _ in results]), request.targets.shape)
    _, outputs = results[0]
    outputs["logits"] = None
    return Scored(tokens, outputs, found[0].vocabulary)


@torch.compiler.disable
def run_with_head(trainer: Any, model: nn.Module, request: Request, head: Head) -> Any:
    """The model's outputs, with what `head` returns as their logits, or None. For trainers that have no idle rows."""
    if (found := _recognised(trainer, model, request)) is None:
        return None
    results = _attempt(trainer, model, request, *found, head, sparing=False)
    return results[0][1] if results else None


@torch.compiler.disable
def accepts(trainer: Any, model: nn.Module, request: Request) -> bool:
    """Whether the seam would run this request. If not, the report says why."""
    return _recognised(trainer, model, request) is not None


def project(states: Projection, targets: Tensor, request: Request) -> TokenScores:
    """The fused head, on targets that are all valid."""
    count_tokens(projected=len(targets))
    return RL_REPLACEMENTS["linear_logprobs"](
        states.hidden,
        states.weight,
        targets,
        states.bias,
        temperature=request.temperature,
        logit_scale=states.logit_scale,
        softcap=states.softcap,
        expected_grad=torch.ones_like(targets) if request.mean_loss else None,
        lookahead=not request.entropy_in_loss,
        check_targets=False,
        **dict.fromkeys(request.statistics, True),
    )


def _token_scores(request: Request, states: Projection, step: Pass) -> TokenScores:
    if request.candidates is None:
        return project(states, step.targets, request)
    with torch.set_grad_enabled(torch.is_grad_enabled() and request.entropy_in_loss):
        statistics = project(states, step.targets, request)  # these are over the whole vocabulary
    width = request.targets.shape[1]
    candidates = request.candidates.to(step.targets.device)[step.destinations // width, step.destinations % width]
    return statistics._replace(logprobs=candidate_logprobs(states, step.targets, candidates, request.temperature))


def declined(trainer: Any, model: nn.Module, decline: Decline) -> None:
    """Record that stock will do this call."""
    record_rivals(trainer, model)
    record("head", trainer, stage_of(trainer, model), decline)


def _attempt(
    trainer: Any, model: nn.Module, request: Request, parts: Parts, tail: Tail, head: Head, *, sparing: bool = True
) -> list[tuple[Pass, Any]]:
    """Empty if the hidden states turn out not to be the tokens', as when a hook adds a soft prompt."""
    failures = parts.description.once(_Reshaped, list[Decline], sees_hooks=True)
    if not failures:
        try:
            return _run_passes(trainer, model, request, parts, tail, head, sparing)
        except _Reshaped:
            failures.append(Decline("foreign code in the backbone changes the number of positions"))
    declined(trainer, model, failures[0])
    return []


def _run_passes(
    trainer: Any, model: nn.Module, request: Request, parts: Parts, tail: Tail, head: Head, sparing: bool
) -> list[tuple[Pass, Any]]:
    inputs, stage = request.watched_inputs if parts.watched else request.forward_inputs, stage_of(trainer, model)
    plan = make_plan(trainer, parts, inputs, request.targets.to(parts.device))
    # A batch with no target at all is idle too. But only scores can be given a zero gradient, and FSDP's other ranks
    # wait for this one's backward pass through every layer.
    if not sparing or is_sharded(parts.root):
        plan.passes[0] = replace(plan.passes[0], idle=False)
    if len(plan.passes) > 1:
        note_second_pass()
    for feature, outcome in plan.outcomes.items():
        record(feature, trainer, stage, outcome)
    packed = None if plan.decoder is None else PackedRun(plan.decoder, plan.lean)
    results: list[tuple[Pass, Any]] = []
    for step in plan.passes:
        # DDP must see one forward on every rank, so a second pass goes round it. The first brings every gradient,
        # and draws as many random numbers as stock's one pass.
        entry = parts.root if results else model
        spared = Reached(parts, inputs) if _is_spared(step) and not results else None
        random_state = separate_random_state(parts.device) if results else contextlib.nullcontext()
        on_states = functools.partial(_apply, head, parts.head, tail, request.float32_head, step)
        with _running(packed, step, parts, inputs) as own, random_state:
            results.append((step, _run(entry, parts, step, own, on_states, spared)))
    record("head", trainer, stage, backend_for(parts.device.type))
    record_plan(trainer, model, plan, packed, request.targets.numel())
    return results


def _recognised(trainer: Any, model: nn.Module, request: Request) -> tuple[Parts, Tail] | None:
    if isinstance(found := _recognise(trainer, model, request), Decline):
        declined(trainer, model, found)
        return None
    return found


def _recognise(trainer: Any, model: nn.Module, request: Request) -> tuple[Parts, Tail] | Decline:
    if isinstance(parts := find_parts(model), Decline):
        return parts
    if replaced := replaced_reduction(trainer):
        return Decline(costs_everything([replaced]))
    if twice := differentiates_twice(trainer):
        return Decline(f"{twice.name} may take a second derivative, which the fused head does not have")
    # Policy and reference take the same path or neither does, so that their rounding cancels in a ratio.
    parts, reference, teachers = under(trainer, parts), getattr(trainer, "ref_model", None), teachers_of(trainer)
    for other in getattr(trainer, "model_wrapped", None), reference, *teachers:
        if other is None or other is model:
            continue
        if isinstance(theirs := find_parts(other), Decline):
            return theirs
        is_partner = reference is not None and theirs.device == parts.device
        if is_partner and isinstance(tail := tail_of(theirs, request.forward_inputs, request.targets.shape), Decline):
            return tail
        if is_partner and not parts.watched:
            parts = replace(parts, watched=under(trainer, theirs).watched)
    tail = tail_of(parts, request.forward_inputs, request.targets.shape)
    if isinstance(tail, Decline):
        return tail
    if request.outlives_forward and is_sharded(parts.root):
        return Decline("the loss reads the head after the forward, when FSDP may have sharded it again")
    if (request.stock_transform or request.stock_reads_backbone) and not tail.reads_backbone:
        return Decline("the model's forward does more than call its backbone and its head, and TRL bypasses it")
    return _conflict_with_stock(tail, request.stock_transform) or _leaks_in_stock(parts, request) or (parts, tail)


def _leaks_in_stock(parts: Parts, request: Request) -> Decline | None:
    """transformers keeps packed sequences apart only where it has no cache, and the seam always switches that off."""
    model, inputs = parts.language_model, request.inputs
    if parts.watched:  # and so gets stock's own `use_cache`
        return None
    if inputs.get("position_ids") is None or inputs.get("attention_mask") is not None or request.stock_transform:
        return None
    config = model.config.get_text_config()
    asked = getattr(config, "use_cache", False) if inputs.get("use_cache") is None else inputs["use_cache"]
    if not asked or "flash" in config._attn_implementation:
        return None
    checkpointed = next(having(parts.description.modules, "gradient_checkpointing"), None)
    if model.training and checkpointed is not None:  # which switches the cache off
        return None
    restarts = (inputs["position_ids"].diff() != 1).any()
    return Decline("use_cache is on, so stock lets packed sequences attend to each other") if restarts else None


def _conflict_with_stock(tail: Tail, stock_transform: tuple[float, float | None] | None) -> Decline | None:
    """Where TRL's own head and the model disagree, the same training means TRL's; the user should hear of it."""
    if stock_transform is None or tail.same_transform(*stock_transform):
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
    on_states: Callable[[Tensor], Any],
    spared: Reached | None,
) -> Any:
    """The model's outputs, with the head's result where the logits would be. `spared` get zeros from an idle pass."""
    results, is_spared = [], _is_spared(step)
    unread = spared if spared is not None and spared.parameters is None else None

    def head(hidden: Tensor) -> tuple[Tensor, Any]:
        if hidden.shape[:-1] != step.inputs["input_ids"].shape and parts.has_foreign_code:
            raise _Reshaped
        if unread is not None:
            unread.read(hidden)
            torch.set_grad_enabled(False)
        results.append(on_states(hidden.flatten(0, 1).index_select(0, step.sources)))
        return ramp_logits(parts.head), results[0] if is_sharded(parts.head) else None

    def forward(stock: Function, /, *args: Any, **kwargs: Any) -> Any:
        # Inside DDP, which gets ready for a backward pass only while gradients are on, and which looks in the outputs
        # for the parameters in use.
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled() and (not is_spared or bool(unread))))
            if unread is not None:
                stack.enter_context(unread.watching())
            outputs = stock(*args, **kwargs)
        if is_spared:
            torch.clear_autocast_cache()
            results[:] = [without_gradient(scores, (spared and spared.parameters) or ()) for scores in results]
        (outputs["logits"],) = results
        return outputs

    with intercepted(parts, head, forward):
        outputs = model(**inputs)
    if is_sharded(parts.root):
        (outputs["logits"],) = results  # as they were before FSDP rounded them to its output dtype
    return outputs


def _apply(head: Head, linear: nn.Linear, tail: Tail, in_float32: bool, step: Pass, states: Tensor) -> Any:
    """Call `head` with the operands, and under the autocast, that stock's product would have."""
    device = states.device.type
    if in_float32 or upcasts_its_input(linear):
        states = states.float()
    with torch.autocast(device, enabled=False) if in_float32 else contextlib.nullcontext():
        dtype = linear.weight.dtype if autocast_dtype(device) else states.dtype
        bias = None if linear.bias is None else linear.bias.to(dtype)
        return head(Projection(states, linear.weight.to(dtype), bias, tail.logit_scale, tail.softcap), step)
