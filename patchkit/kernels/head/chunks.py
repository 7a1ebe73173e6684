"""The head's matrix products, tile by tile, as one autograd function.

A gradient needs each tile of logits a second time, unless it is finished while the forward pass still holds the tile:

    frozen head                      2 products   a token's gradient is one vector times its upstream number
    trained, upstream as expected    3 products   summed in forward, checked and rescaled in backward
    trained, any other upstream      4 products   backward builds the logits again

A gradient through the entropy always takes the last route. Every sum across tiles is in float32.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from patchkit.kernels.head import layout, products
from patchkit.kernels.head.layout import Transform, Wanted
from patchkit.kernels.head.objective import Objective
from patchkit.kernels.head.products import LARGEST_UPSTREAM, Sums, Workspace, blocks, tile_operations, unit_of
from patchkit.kernels.second_order import first_order_only

# Backward knows each row's normaliser, so it can cut the vocabulary too and needs no full float32 weight gradient.
VOCABULARY_SLICE = 16384


class Settings(NamedTuple):
    transform: Transform
    wanted: Wanted
    dtype: torch.dtype  # of the products' operands and of the tile
    training: bool  # can a backward pass follow?
    lookahead: bool  # may forward work on the gradients?
    objective: Objective | None = None  # its score takes the place of the log-prob
    scratch: Tensor | None = None  # bytes that the forward pass may use for its tile


Operands = tuple[Tensor, Tensor, Tensor | None, Tensor]  # hidden, weight, bias and targets


def _score(operands: Operands, settings: Settings, assumed: Tensor | None, sums: Sums) -> Tensor:
    """Return the summary. Given an `assumed` upstream gradient, also fill `sums` with the gradients that follow."""
    hidden, weight, bias, targets = operands
    summary = hidden.new_empty(len(hidden), layout.COLUMNS, dtype=torch.float32)
    # With no activations kept and no copy of the weight there is room for a taller tile, which reads it less often.
    roomy = not settings.training and weight.dtype == settings.dtype
    tiles = tile_operations(hidden.device)
    workspace = Workspace(hidden, len(weight), settings.dtype, roomy=roomy, scratch=settings.scratch)
    weight, transform, objective = weight.to(settings.dtype), settings.transform, settings.objective
    # A frozen head's tokens are rescaled one by one in backward, so any upstream serves, and `summarise` may choose.
    frozen = sums.weight is None and sums.bias is None
    one_pass = frozen and not objective and not transform.capped and settings.dtype != torch.float16
    for rows in blocks(len(hidden), workspace.rows):
        states, upstream = hidden[rows].to(settings.dtype), None if assumed is None else assumed[rows]
        tile, chosen = workspace.project(states, weight), upstream if one_pass else None
        tiles.summarise(tile, bias, targets[rows], summary[rows], transform, settings.wanted, objective, chosen)
        if objective:
            objective.apply(summary[rows], targets[rows])
        if upstream is None:
            continue
        if not one_pass:
            tiles.differentiate(tile, bias, 0, targets[rows], summary[rows], transform, upstream, None, objective)
        sums.add(tile, states, weight, rows)
    return summary


def _recompute(
    ctx: Any, operands: Operands, trained: Tensor, summary: Tensor, logprob_grad: Tensor, entropy_grad: Tensor | None
) -> tuple[Tensor | None, ...]:
    """The gradients for any upstream, from logits built a second time. `trained` is the weight or its last columns."""
    hidden, weight, bias, targets = operands
    settings, needs = ctx.settings, ctx.needs_input_grad
    unit = unit_of(logprob_grad) if entropy_grad is None else unit_of(logprob_grad, entropy_grad)
    logprob_grad = logprob_grad / unit
    entropy_grad = None if entropy_grad is None else entropy_grad / unit
    transform, objective = settings.transform, settings.objective
    factor = unit * transform.slope

    width = min(len(weight), VOCABULARY_SLICE)
    tiles, workspace = tile_operations(hidden.device), Workspace(hidden, width, settings.dtype)
    hidden_sum = products.float32_like(hidden, needs[0])
    slice_sum = products.float32_like(trained[:width], needs[1])
    weight_grad = torch.empty_like(trained) if needs[1] else None
    bias_sum = weight.new_zeros(len(weight), dtype=torch.float32) if needs[2] else None
    for ids in blocks(len(weight), width):
        vectors, offsets = weight[ids].to(settings.dtype), None if bias is None else bias[ids]
        for rows in blocks(len(hidden), workspace.rows):
            states = hidden[rows].to(settings.dtype)
            tile = workspace.project(states, vectors)
            upstream = logprob_grad[rows], None if entropy_grad is None else entropy_grad[rows]
            tiles.differentiate(tile, offsets, ids.start, targets[rows], summary[rows], transform, *upstream, objective)
            if hidden_sum is not None:
                products.accumulate(hidden_sum[rows], tile, vectors, first=ids.start == 0)
            if slice_sum is not None:
                products.accumulate(
                    slice_sum[: len(vectors)], tile.T, states[:, -trained.shape[1] :], first=rows.start == 0
                )
            if bias_sum is not None:
                bias_sum[ids] += tile.sum(dim=0, dtype=torch.float32)
        if slice_sum is not None and weight_grad is not None:
            tiles.rescale(slice_sum[: len(vectors)], factor.expand(len(vectors)), weight_grad[ids])
    bias_grad = None if bias is None else products.rescaled(bias_sum, factor, bias)
    return products.rescaled(hidden_sum, factor, hidden), weight_grad, bias_grad


def outputs_of(ctx: Any, summary: Tensor, wanted: Wanted) -> tuple[Tensor | None, ...]:
    """The fields of `TokenScores`. They are copies, so that a caller may edit them in place."""
    outputs = [
        summary[..., column].to(torch.bool if column == layout.IS_TOP1 else torch.float32, copy=True) if on else None
        for column, on in enumerate((True, *wanted))
    ]
    ctx.mark_non_differentiable(*(output for output in outputs[layout.ENTROPY + 1 :] if output is not None))
    return tuple(outputs)


class ChunkedHead(torch.autograd.Function):
    """Takes contiguous [tokens, hidden] states and valid int64 targets; returns the fields of `TokenScores`.

    Given a `whole` weight, the products use that, and `weight` is its last columns: the only ones to get a gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        expected_grad: Tensor | None,
        settings: Settings,
        whole: Tensor | None,
    ) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[:3]
        trained = needs[1] or needs[2]
        assumed = None
        if settings.training and settings.lookahead and len(hidden) > 0:
            if trained and expected_grad is not None:
                assumed = expected_grad / unit_of(expected_grad)
            elif needs[0] and not trained:
                assumed = torch.full_like(targets, LARGEST_UPSTREAM, dtype=torch.float32)
        sums = Sums() if assumed is None else Sums.like(hidden, weight, bias, needs)
        with torch.autocast(hidden.device.type, enabled=False):
            summary = _score((hidden, weight if whole is None else whole, bias, targets), settings, assumed, sums)

        ctx.settings = settings
        ctx.save_for_backward(hidden, weight, whole, bias, targets, summary, assumed, *sums)
        ctx.set_materialize_grads(False)
        return outputs_of(ctx, summary, settings.wanted)

    @staticmethod
    @first_order_only
    def backward(
        ctx: Any, logprob_grad: Tensor | None, entropy_grad: Tensor | None, *_: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, whole, bias, targets, summary, assumed, *sums = ctx.saved_tensors
        inputs, needs = (hidden, weight, bias), ctx.needs_input_grad[:3]
        untracked = (None, None, None, None)
        if len(hidden) == 0:
            zeros = [torch.zeros_like(x) if needed else None for x, needed in zip(inputs, needs, strict=True)]
            return *zeros, *untracked
        if logprob_grad is None:
            logprob_grad = summary.new_zeros(len(hidden))

        if assumed is not None and entropy_grad is None:
            trained = needs[1] or needs[2]
            factor = products.multiple_of(assumed, logprob_grad) if trained else logprob_grad / assumed
            if factor is not None:
                return *Sums(*sums).times(factor * ctx.settings.transform.slope, *inputs), *untracked
        operands = hidden, weight if whole is None else whole, bias, targets
        with torch.autocast(hidden.device.type, enabled=False):
            return *_recompute(ctx, operands, weight, summary, logprob_grad, entropy_grad), *untracked
