"""`grpo_compute_loss` and its derivative in two small kernels, for logits that already exist.

In torch they are over a hundred launches, which at most batch sizes take longer than reading the logits.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.head import layout
from patchkit.kernels.launcher import launcher
from patchkit.kernels.losses.rows import Scoring, Upstream, logits_gradient, saved_by, summarised
from patchkit.kernels.second_order import first_order_only

METRICS = ("kl", "clip_ratio", "completion_length", "logprob_mean", "logprob_std", "mean_logit")

_LOGPROB = tl.constexpr(layout.LOGPROB)
_MEAN_LOGIT = tl.constexpr(layout.MEAN_LOGIT)
_SCORED = tl.constexpr(layout.SCORED)
_COLUMNS = tl.constexpr(layout.COLUMNS)
_VESPO_FLOOR = tl.constexpr(math.log(1e-8))
# A sequence's totals. SQUARES are about its own mean; SHARED is the slope that each token gets through its ratio.
_COUNT, _LOSS, _KL, _CLIPPED, _LOGPROBS, _SQUARES, _LOGITS, _SHARED, _TOTALS = map(tl.constexpr, range(9))

LAUNCH = {"BLOCK": 512, "num_warps": 4}


@triton.jit
def _load(pointer: tl.tensor, offsets: tl.tensor, kept: tl.tensor, absent: tl.tensor) -> tl.tensor:
    return absent if pointer is None else tl.load(pointer + offsets, mask=kept, other=0.0).to(tl.float32)


@triton.jit
def _clamp(x: tl.tensor, low: tl.float32, high: tl.float32) -> tl.tensor:
    return tl.where(x < low, low, tl.where(x > high, high, x))  # keeps NaN


@triton.jit(
    do_not_specialize=["length", "advantage_stride", "advantage_step", "vllm_stride", "vllm_step"],
    do_not_specialize_on_alignment=["advantages_ptr", "old_ptr", "ref_ptr", "vllm_ptr", "upstream_ptr"],
)
def grpo_sequences_kernel(
    summary_ptr: tl.tensor,
    length: tl.tensor,
    advantages_ptr: tl.tensor,
    advantage_stride: tl.tensor,
    advantage_step: tl.tensor,
    vllm_ptr: tl.tensor,
    vllm_stride: tl.tensor,
    vllm_step: tl.tensor,
    old_ptr: tl.tensor,
    ref_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    beta: tl.float32,
    low: tl.float32,
    high: tl.float32,
    delta: tl.float32,
    steepness_pos: tl.float32,  # SAPO's temperatures, or VESPO's powers
    steepness_neg: tl.float32,
    decay_pos: tl.float32,
    decay_neg: tl.float32,
    GAIN: tl.constexpr,
    BY_SEQUENCE: tl.constexpr,
    BIAS_CORRECTED: tl.constexpr,
    AVERAGED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program a sequence. A token's slope is the derivative of the sequence's loss by its log-prob."""
    sequence = tl.program_id(0).to(tl.int64)
    zeros = tl.zeros([BLOCK], tl.float32)

    counts, logprobs, logits, log_ratios = zeros, zeros, zeros, zeros
    for start in range(0, length, BLOCK):
        position = (start + tl.arange(0, BLOCK)).to(tl.int64)
        token = sequence * length + position
        kept = tl.load(summary_ptr + token * _COLUMNS + _SCORED, mask=position < length, other=0.0) != 0
        logprob = tl.load(summary_ptr + token * _COLUMNS + _LOGPROB, mask=kept, other=0.0)
        log_ratio = logprob - _load(old_ptr, token, kept, logprob)
        if GAIN == "vespo":
            correction = _load(vllm_ptr, sequence * vllm_stride + position * vllm_step, kept, zeros + 1.0)
            log_ratio = _clamp(log_ratio, -20.0, 20.0) + _clamp(tl.log(correction), _VESPO_FLOOR, 20.0)
            log_ratio = tl.where(correction > 0, log_ratio, 0.0)
        counts += kept.to(tl.float32)
        logprobs += logprob
        logits += tl.load(summary_ptr + token * _COLUMNS + _MEAN_LOGIT, mask=kept, other=0.0)
        log_ratios += log_ratio
    count, logprob_sum, log_ratio_sum = tl.sum(counts), tl.sum(logprobs), tl.sum(log_ratios)
    share = 1.0 / tl.maximum(count, 1.0)

    losses, kls, clips, squares, shared = zeros, zeros, zeros, zeros, zeros
    for start in range(0, length, BLOCK):
        position = (start + tl.arange(0, BLOCK)).to(tl.int64)
        token = sequence * length + position
        kept = tl.load(summary_ptr + token * _COLUMNS + _SCORED, mask=position < length, other=0.0) != 0
        logprob = tl.load(summary_ptr + token * _COLUMNS + _LOGPROB, mask=kept, other=0.0)
        log_ratio = logprob - _load(old_ptr, token, kept, logprob)
        advantage = _load(advantages_ptr, sequence * advantage_stride + position * advantage_step, kept, zeros)
        correction = _load(vllm_ptr, sequence * vllm_stride + position * vllm_step, kept, zeros + 1.0)
        weight = _load(upstream_ptr, token, kept, zeros + (share if AVERAGED else 1.0))
        ratio = tl.exp(zeros + log_ratio_sum * share if BY_SEQUENCE else log_ratio)

        # The gain, and its derivatives by the log-prob itself and by the logarithm of `ratio`.
        direct, through_ratio, clipped = zeros, zeros, zeros != 0
        if GAIN == "cispo":
            direct = _clamp(ratio, 0.0, high)
            gain = direct * logprob
            clipped = (advantage > 0) & (ratio > high)
        elif GAIN == "sapo":
            steepness = tl.where(advantage > 0, steepness_pos, steepness_neg)
            gate = tl.sigmoid(steepness * (ratio - 1.0))
            gain = 4.0 / steepness * gate
            through_ratio = 4.0 * gate * (1.0 - gate) * ratio
        elif GAIN == "vespo":
            log_weight = _clamp(log_ratio_sum, _VESPO_FLOOR, 20.0)
            power = tl.where(advantage < 0, steepness_neg, steepness_pos)
            decay = tl.maximum(tl.where(advantage < 0, decay_neg, decay_pos), 1e-4)
            direct = tl.exp(power * log_weight + decay * (1.0 - tl.exp(log_weight)))
            direct = tl.where(direct < float("inf"), direct, 0.0)
            gain = direct * logprob
            correction = (correction > 0).to(tl.float32)
        else:
            capped, bounded = _clamp(ratio, 0.0, delta), _clamp(ratio, low, high)
            # At a tie torch gives each side half of the gradient.
            chosen = tl.where(capped == bounded, 0.5, tl.where((capped < bounded) == (advantage > 0), 1.0, 0.0))
            gain = tl.where(chosen > 0, capped, bounded)
            live = tl.where(capped == ratio, chosen, 0.0) + tl.where(bounded == ratio, 1.0 - chosen, 0.0)
            through_ratio = live * ratio
            clipped = ((advantage > 0) & (capped > high)) | ((advantage < 0) & (capped < low))
        pull = -advantage * correction
        loss, slope = pull * gain, pull * direct
        if BY_SEQUENCE:
            shared += tl.where(kept, weight * pull * through_ratio, 0.0)
        else:
            slope += pull * through_ratio

        if ref_ptr is not None:
            gap = _load(ref_ptr, token, kept, zeros) - logprob
            # Near 0, exp(gap) - 1 would keep few digits.
            series = gap * gap * (1 / 2 + gap * (1 / 6 + gap * (1 / 24 + gap * (1 / 120 + gap * (1 / 720)))))
            kl = tl.where(tl.abs(gap) < 0.2, series, tl.exp(gap) - 1.0 - gap)
            kl_slope = -(kl + gap)
            if BIAS_CORRECTED:
                kl, kl_slope = kl * tl.exp(log_ratio), -gap * tl.exp(log_ratio)
            if beta != 0:
                loss += beta * kl
                slope += beta * kl_slope
            kls += kl
        loss = tl.where(kept, loss, 0.0)
        if losses_ptr is not None:
            tl.store(losses_ptr + token, loss, mask=position < length)
        tl.store(slopes_ptr + token, weight * slope, mask=position < length)
        losses += weight * loss
        clips += clipped.to(tl.float32)
        deviation = tl.where(kept, logprob - logprob_sum * share, 0.0)
        squares += deviation * deviation

    totals_ptr += sequence * _TOTALS
    tl.store(totals_ptr + _COUNT, count)
    tl.store(totals_ptr + _LOSS, tl.sum(losses))
    tl.store(totals_ptr + _KL, tl.sum(kls))
    tl.store(totals_ptr + _CLIPPED, tl.sum(clips))
    tl.store(totals_ptr + _LOGPROBS, logprob_sum)
    tl.store(totals_ptr + _SQUARES, tl.sum(squares))
    tl.store(totals_ptr + _LOGITS, tl.sum(logits))
    tl.store(totals_ptr + _SHARED, tl.sum(shared) * share)


@triton.jit
def _column(
    totals_ptr: tl.tensor, column: tl.constexpr, start: tl.tensor, batch: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    sequences = start + tl.arange(0, BLOCK)
    return tl.load(totals_ptr + sequences * _TOTALS + column, mask=sequences < batch, other=0.0)


@triton.jit(do_not_specialize=["batch", "length"], do_not_specialize_on_alignment=["divisor_ptr"])
def grpo_batch_kernel(
    totals_ptr: tl.tensor,
    batch: tl.tensor,
    length: tl.tensor,
    slopes_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    metrics_ptr: tl.tensor,
    divisor_ptr: tl.tensor,
    divisor: tl.float32,  # 0 for the number of tokens
    temperature: tl.float32,
    CLIPS_SEQUENCES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program a sequence, which finishes its slopes. The first also writes the loss and `METRICS`."""
    zeros = tl.zeros([BLOCK], tl.float32)
    counts, logprobs = zeros, zeros
    for start in range(0, batch, BLOCK):
        counts += _column(totals_ptr, _COUNT, start, batch, BLOCK)
        logprobs += _column(totals_ptr, _LOGPROBS, start, batch, BLOCK)
    tokens = tl.maximum(tl.sum(counts), 1.0)
    if divisor_ptr is not None:
        factor = 1.0 / tl.maximum(tl.load(divisor_ptr).to(tl.float32), 1.0)
    else:
        factor = 1.0 / tl.where(divisor == 0, tokens, divisor)

    sequence = tl.program_id(0).to(tl.int64)
    shared = tl.load(totals_ptr + sequence * _TOTALS + _SHARED)
    for start in range(0, length, BLOCK):
        position = start + tl.arange(0, BLOCK)
        pointers = slopes_ptr + sequence * length + position
        tl.store(pointers, (tl.load(pointers, mask=position < length) + shared) * factor, mask=position < length)

    if sequence == 0:
        mean = tl.sum(logprobs) / tokens
        losses, kls, clips, squares, logits = zeros, zeros, zeros, zeros, zeros
        for start in range(0, batch, BLOCK):
            count = _column(totals_ptr, _COUNT, start, batch, BLOCK)
            clipped = _column(totals_ptr, _CLIPPED, start, batch, BLOCK)
            offset = _column(totals_ptr, _LOGPROBS, start, batch, BLOCK) / tl.maximum(count, 1.0) - mean
            losses += _column(totals_ptr, _LOSS, start, batch, BLOCK)
            kls += _column(totals_ptr, _KL, start, batch, BLOCK)
            clips += tl.minimum(clipped, 1.0) / batch if CLIPS_SEQUENCES else clipped / tokens
            squares += _column(totals_ptr, _SQUARES, start, batch, BLOCK) + count * offset * offset
            logits += _column(totals_ptr, _LOGITS, start, batch, BLOCK)
        if loss_ptr is not None:
            tl.store(loss_ptr, tl.sum(losses) * factor)
        tl.store(metrics_ptr, tl.sum(kls) / tokens)
        tl.store(metrics_ptr + 1, tl.sum(clips))
        tl.store(metrics_ptr + 2, tl.sum(counts) / batch)
        tl.store(metrics_ptr + 3, mean)
        tl.store(metrics_ptr + 4, tl.sqrt(tl.sum(squares) / tokens))
        tl.store(metrics_ptr + 5, tl.sum(logits) * temperature / tokens)


class Inputs(NamedTuple):
    """The tensors of `grpo_compute_loss` that get no gradient."""

    advantages: Tensor
    vllm_ratio: Tensor | None
    old_logprobs: Tensor | None
    ref_logprobs: Tensor | None


def _strided(x: Tensor | None) -> tuple[Tensor | None, int, int]:
    return (None, 0, 0) if x is None else (x, x.stride(0), x.stride(1) if x.ndim == 2 and x.shape[1] > 1 else 0)


def _divisor(options: Mapping[str, Any], batch: int, device: torch.device) -> tuple[Tensor | None, float]:
    kind, items = options["loss_type"], options["num_items_in_batch"]
    if not options["reduce"]:
        return None, 1.0
    if kind in ("grpo", "sapo", "luspo", "dr_grpo"):
        return None, float(batch * (options["max_completion_length"] if kind == "dr_grpo" else 1))
    if kind == "bnpo" or items is None:
        return None, 0.0
    return (items, 0.0) if isinstance(items, Tensor) and items.device == device else (None, max(float(items), 1.0))


def _evaluate(
    summary: Tensor, inputs: Inputs, options: Mapping[str, Any], temperature: float, upstream: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the metrics, and the slopes: of the loss, or of the unreduced losses times `upstream`."""
    (batch, length, _), kind, reduce = summary.shape, options["loss_type"], options["reduce"]
    loss, slopes = summary.new_empty(() if reduce else (batch, length)), summary.new_empty(batch, length)
    totals, metrics = summary.new_empty(batch, _TOTALS.value), summary.new_empty(len(METRICS))
    high = options["epsilon_low"] if options["epsilon_high"] is None else options["epsilon_high"]
    steepness = "sapo_temperature" if kind == "sapo" else "vespo_k"
    by_sequence, advantages = options["importance_sampling_level"] == "sequence", _strided(inputs.advantages)
    gain = kind if kind in ("cispo", "sapo", "vespo") else "clip"
    with torch.cuda.device_of(summary):
        launcher(grpo_sequences_kernel, batch)(
            summary,
            length,
            *advantages,
            *_strided(inputs.vllm_ratio),
            *(x if x is None else x.contiguous() for x in (inputs.old_logprobs, inputs.ref_logprobs, upstream)),
            None if reduce else loss,
            slopes,
            totals,
            float(options["beta"]),
            1.0 - options["epsilon_low"],
            float(high) if kind == "cispo" else 1.0 + high,
            float(options["delta"] or math.inf),
            float(options[steepness + "_pos"]),
            float(options[steepness + "_neg"]),
            float(options["vespo_lambda_pos"]),
            float(options["vespo_lambda_neg"]),
            gain,
            by_sequence,
            bool(options["use_bias_correction_kl"]),
            reduce and kind in ("grpo", "sapo"),
            **LAUNCH,
        )
        launcher(grpo_batch_kernel, batch)(
            totals,
            batch,
            length,
            slopes,
            loss if reduce else None,
            metrics,
            *_divisor(options, batch, summary.device),
            float(temperature),
            by_sequence and inputs.advantages.shape[1:] in ((), (1,)),
            **LAUNCH,
        )
    return loss, metrics, slopes


class FusedGRPO(torch.autograd.Function):
    """Takes checked arguments, at least one token, and every option. Returns the loss and a vector of `METRICS`."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        targets: Tensor,
        mask: Tensor | None,
        inputs: Inputs,
        options: Mapping[str, Any],
        scoring: Scoring,
    ) -> tuple[Tensor, Tensor]:
        targets, summary = summarised(ctx, logits, targets, mask, scoring)
        loss, metrics, slopes = _evaluate(summary, inputs, options, 1 / scoring.transform.slope)
        ctx.options = options
        kept = (
            [slopes] if options["reduce"] else [x.clone() if x is not None and x.is_inference() else x for x in inputs]
        )
        ctx.save_for_backward(logits, targets, summary, *kept)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(metrics)
        return loss, metrics

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 6
        logits, targets, summary, *rest = saved_by(ctx)
        if ctx.options["reduce"]:
            upstream = Upstream(rest[0], factor=grad)
        else:
            upstream = Upstream(_evaluate(summary, Inputs(*rest), ctx.options, 1.0, grad)[2])
        return logits_gradient(ctx, (logits, targets, summary), upstream), *(None,) * 5
