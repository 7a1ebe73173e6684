"""Logits that already exist, read where they lie: to a summary a row, and from that to their gradient.

The forward pass reads them once. The backward pass reads them once more, and writes the gradient.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from patchkit.kernels.backend import FLOAT_DTYPES, imported
from patchkit.kernels.checks import check_tensor
from patchkit.kernels.head import products
from patchkit.kernels.head.chunks import outputs_of
from patchkit.kernels.head.layout import Transform, Wanted
from patchkit.kernels.head.objective import Objective
from patchkit.kernels.second_order import first_order_only


class Scoring(NamedTuple):
    transform: Transform
    wanted: Wanted
    ignore_index: int | None = None
    inplace: bool = False  # may backward overwrite the logits?
    objective: Objective | None = None


class Upstream(NamedTuple):
    logprobs: Tensor | None = None  # None means ones
    entropy: Tensor | None = None
    factor: Tensor | None = None  # a scalar that multiplies `logprobs`


def row_operations(device: torch.device) -> ModuleType:
    """Its functions take [batch, positions, V] logits whose last stride is 1, and contiguous targets and mask.

    The targets are [batch, length]. Positions past that length are skipped, like masked and ignored ones.
    """
    return imported(f"patchkit.kernels.losses.{products.backend_for(device.type)}_rows")


def check_logits(logits: Tensor) -> None:
    check_tensor("logits", logits, FLOAT_DTYPES, ("logits", logits))
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"logits must be [..., vocabulary] with a vocabulary above 0, but is {list(logits.shape)}")


def as_batch(logits: Tensor) -> Tensor:
    """A view, unless the vocabulary is strided or the dimensions before the last two cannot be merged."""
    if logits.ndim != 3:
        logits = logits.flatten(0, -3) if logits.ndim > 3 else logits[(None,) * (3 - logits.ndim)]
    return logits if logits.stride(2) == 1 else logits.contiguous()


def _overlaps(rows: Tensor) -> bool:
    extent = rows.shape[2]
    for stride, size in sorted(zip(rows.stride()[:2], rows.shape[:2], strict=True)):
        if size > 1 and stride < extent:
            return True
        extent += stride * (size - 1)
    return False


def summarised(
    ctx: Any, logits: Tensor, targets: Tensor, mask: Tensor | None, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """The targets as [batch, length], and their summary."""
    # Under such hooks, as in checkpointing, torch would not notice that another operation's saved logits had changed.
    if scoring.inplace and torch._C._autograd._top_saved_tensors_default_hooks(False) is not None:
        scoring = scoring._replace(inplace=False)
    rows, targets, ctx.scoring = as_batch(logits), targets.contiguous(), scoring
    if targets.ndim != 2:
        targets = targets.view(rows.shape[:2])
    summary = row_operations(rows.device).summarise(rows, targets, None if mask is None else mask.contiguous(), scoring)
    if scoring.objective:
        scoring.objective.apply(summary, targets)
    return targets, summary


def saved_by(ctx: Any) -> tuple[Tensor, ...]:
    if getattr(ctx, "overwritten", False):
        raise RuntimeError("the first backward pass overwrote the logits; a second one needs inplace=False")
    return ctx.saved_tensors


def logits_gradient(ctx: Any, saved: Sequence[Tensor], upstream: Upstream) -> Tensor:
    """`saved` is the logits, and then what `summarised` gave."""
    logits, targets, summary = saved
    rows, scoring = as_batch(logits), ctx.scoring
    ctx.overwritten = scoring.inplace and not _overlaps(rows)
    out = rows.detach() if ctx.overwritten else rows.new_empty(rows.shape)
    row_operations(rows.device).differentiate(rows, targets, summary, scoring, upstream, out)
    if ctx.overwritten:  # so that anything else that saved the logits fails, rather than reads their gradient
        torch.autograd.graph.increment_version(logits)
    return out if logits.ndim == 3 else out.view(logits.shape)


class ScoredLogits(torch.autograd.Function):
    """Takes [..., V] logits; returns the fields of `TokenScores`."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, targets: Tensor, mask: Tensor | None, scoring: Scoring
    ) -> tuple[Tensor | None, ...]:
        ids, summary = summarised(ctx, logits, targets, mask, scoring)
        ctx.save_for_backward(logits, ids, summary)
        ctx.set_materialize_grads(False)
        return outputs_of(ctx, summary.view(*targets.shape, summary.shape[2]), scoring.wanted)

    @staticmethod
    @first_order_only
    def backward(
        ctx: Any, logprob_grad: Tensor | None, entropy_grad: Tensor | None, *_: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        logits, ids, summary = saved_by(ctx)
        if logprob_grad is None:
            logprob_grad = summary.new_zeros(ids.shape)
        return logits_gradient(ctx, (logits, ids, summary), Upstream(logprob_grad, entropy_grad)), None, None, None
