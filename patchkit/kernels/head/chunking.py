"""The head's matrix products, tile by tile, as one autograd function.

A gradient needs each tile of logits a second time, unless it is finished while the forward pass still holds the tile:

    frozen head                      2 products   a token's gradient is one vector times its upstream number
    trained, upstream as expected    3 products   summed in forward, checked and rescaled in backward
    trained, any other upstream      4 products   backward builds the logits again

A gradient through the entropy always takes the last route. Every sum across tiles is in float32.
"""

import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from patchkit.kernels.backend import backend_for
from patchkit.kernels.head import layout
from patchkit.kernels.head.layout import Transform, Wanted
from patchkit.kernels.second_order import first_order_only

# The most that a tile may take. The torch path makes several float32 temporaries of its tile, so it gets less.
TILE_BYTES = {"triton": 640 * 2**20, "torch": 64 * 2**20}
# A small vocabulary would otherwise put, and under autocast copy, any number of hidden states in one product.
_MOST_ROWS = 16384
# With more elements than this in one operand, torch 2.11's cuBLAS silently gets some products wrong on an H200.
_MOST_ELEMENTS = 2**31 - 1
# Backward knows each row's normaliser, so it can cut the vocabulary too and needs no full float32 weight gradient.
VOCABULARY_SLICE = 16384

# Upstream gradients are rescaled so that the largest is this. A tile's gradient is at most 1 + log(vocabulary) times
# as much, so float16 cannot overflow, and it keeps small probabilities whether or not a loss scale has arrived.
_LARGEST_UPSTREAM = 2.0**11
# How far, relatively, an upstream gradient may be from a multiple of the expected one: a few float32 roundings.
_EXPECTATION_TOLERANCE = 2e-6


class Settings(NamedTuple):
    transform: Transform
    wanted: Wanted
    dtype: torch.dtype  # of the products' operands and of the tile
    training: bool  # can a backward pass follow?
    lookahead: bool  # may forward work on the gradients?


class Gradients(NamedTuple):
    hidden: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


def _blocks(length: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def _tiles(device: torch.device) -> ModuleType:
    return importlib.import_module(f"patchkit.kernels.head.{backend_for(device.type)}_tiles")


def _spans(weight: Tensor) -> Iterator[slice]:
    """The vocabulary in pieces that cuBLAS can take: one piece, for all but the very largest heads."""
    return _blocks(len(weight), _MOST_ELEMENTS // weight.shape[1] // layout.ROW_ALIGNMENT * layout.ROW_ALIGNMENT)


class _Workspace:
    """One reusable tile, of `rows` tokens by up to `width` vocabulary entries."""

    def __init__(self, hidden: Tensor, width: int, dtype: torch.dtype, *, roomy: bool = False) -> None:
        stride = -(-width // layout.ROW_ALIGNMENT) * layout.ROW_ALIGNMENT
        fitting = max(1, TILE_BYTES[backend_for(hidden.device.type)] // (stride * dtype.itemsize))
        rows = 1 << (fitting.bit_length() - 1)  # powers of two fill cuBLAS's waves best
        self.rows = min(rows * 3 // 2 if roomy else rows, _MOST_ROWS)
        self._buffer = hidden.new_empty(min(len(hidden), self.rows), stride, dtype=dtype)

    def project(self, hidden: Tensor, weight: Tensor) -> Tensor:
        tile = self._buffer[: len(hidden), : len(weight)]
        for ids in _spans(weight):
            torch.mm(hidden, weight[ids].T, out=tile[:, ids])
        return tile


def _accumulate(total: Tensor, a: Tensor, b: Tensor, *, first: bool) -> None:
    """total += a @ b, or total = a @ b when `first`, with no rounding below float32 on the way."""
    beta = 0 if first else 1
    if a.is_cuda and a.dtype != torch.float32:
        torch.addmm(total, a, b, out_dtype=torch.float32, beta=beta, out=total)
    else:
        total.addmm_(a.float(), b.float(), beta=beta)


def _unit(*upstream: Tensor) -> Tensor:
    """The divisor that brings the largest upstream gradient to `_LARGEST_UPSTREAM`."""
    largest = torch.cat(upstream).abs().amax()
    return (largest / _LARGEST_UPSTREAM).clamp(min=torch.finfo(torch.float32).tiny)


def _rescaled(total: Tensor | None, factor: Tensor, like: Tensor) -> Tensor | None:
    if total is None:
        return None
    out = torch.empty_like(total, dtype=like.dtype)
    matrix = torch.atleast_2d(total)
    _tiles(total.device).rescale(matrix, factor.expand(len(matrix)), out.view_as(matrix))
    return out


def _float32(like: Tensor | None, needed: bool) -> Tensor | None:
    return like.new_empty(like.shape, dtype=torch.float32) if needed and like is not None else None


def _score(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    settings: Settings,
    assumed: Tensor | None,
    sums: Gradients,
) -> Tensor:
    """Return the summary. Given an `assumed` upstream gradient, also fill `sums` with the gradients that follow."""
    summary = hidden.new_empty(len(hidden), layout.COLUMNS, dtype=torch.float32)
    # With no activations kept and no copy of the weight there is room for a taller tile, which reads it less often.
    roomy = not settings.training and weight.dtype == settings.dtype
    tiles, workspace = _tiles(hidden.device), _Workspace(hidden, len(weight), settings.dtype, roomy=roomy)
    weight = weight.to(settings.dtype)
    if sums.bias is not None:
        sums.bias.zero_()
    for rows in _blocks(len(hidden), workspace.rows):
        states = hidden[rows].to(settings.dtype)
        tile = workspace.project(states, weight)
        tiles.summarise(tile, bias, targets[rows], summary[rows], settings.transform, settings.wanted)
        if assumed is None:
            continue
        tiles.differentiate(tile, bias, 0, targets[rows], summary[rows], settings.transform, assumed[rows], None)
        for ids in _spans(weight):
            if sums.hidden is not None:
                _accumulate(sums.hidden[rows], tile[:, ids], weight[ids], first=ids.start == 0)
            if sums.weight is not None:
                _accumulate(sums.weight[ids], tile[:, ids].T, states, first=rows.start == 0)
        if sums.bias is not None:
            sums.bias.add_(tile.sum(dim=0, dtype=torch.float32))
    return summary


def _recompute(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    settings: Settings,
    summary: Tensor,
    logprob_grad: Tensor,
    entropy_grad: Tensor | None,
    needs: tuple[bool, ...],
) -> Gradients:
    """The gradients for any upstream, from logits built a second time."""
    unit = _unit(logprob_grad) if entropy_grad is None else _unit(logprob_grad, entropy_grad)
    logprob_grad = logprob_grad / unit
    entropy_grad = None if entropy_grad is None else entropy_grad / unit
    factor = unit * settings.transform.slope

    width = min(len(weight), VOCABULARY_SLICE)
    tiles, workspace = _tiles(hidden.device), _Workspace(hidden, width, settings.dtype)
    hidden_sum = _float32(hidden, needs[0])
    slice_sum = _float32(weight[:width], needs[1])
    weight_grad = torch.empty_like(weight) if needs[1] else None
    bias_sum = weight.new_zeros(len(weight), dtype=torch.float32) if needs[2] else None
    for ids in _blocks(len(weight), width):
        vectors, offsets = weight[ids].to(settings.dtype), None if bias is None else bias[ids]
        for rows in _blocks(len(hidden), workspace.rows):
            states = hidden[rows].to(settings.dtype)
            tile = workspace.project(states, vectors)
            upstream = logprob_grad[rows], None if entropy_grad is None else entropy_grad[rows]
            tiles.differentiate(tile, offsets, ids.start, targets[rows], summary[rows], settings.transform, *upstream)
            if hidden_sum is not None:
                _accumulate(hidden_sum[rows], tile, vectors, first=ids.start == 0)
            if slice_sum is not None:
                _accumulate(slice_sum[: len(vectors)], tile.T, states, first=rows.start == 0)
            if bias_sum is not None:
                bias_sum[ids] += tile.sum(dim=0, dtype=torch.float32)
        if slice_sum is not None and weight_grad is not None:
            tiles.rescale(slice_sum[: len(vectors)], factor.expand(len(vectors)), weight_grad[ids])
    bias_grad = None if bias is None else _rescaled(bias_sum, factor, bias)
    return Gradients(_rescaled(hidden_sum, factor, hidden), weight_grad, bias_grad)


def _multiple_of(assumed: Tensor, actual: Tensor) -> Tensor | None:
    """The scalar s for which actual = s * assumed, if there is one. Waits for the device."""
    largest = assumed.abs().argmax(dim=0, keepdim=True)
    scalar = (actual[largest] / assumed[largest]).nan_to_num(0.0, 0.0, 0.0).squeeze(0)
    return scalar if torch.allclose(actual, scalar * assumed, rtol=_EXPECTATION_TOLERANCE, atol=0) else None


class ChunkedHead(torch.autograd.Function):
    """Takes contiguous [tokens, hidden] states and valid int64 targets; returns the fields of `TokenScores`."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        expected_grad: Tensor | None,
        settings: Settings,
    ) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[:3]
        trained = needs[1] or needs[2]
        assumed = None
        if settings.training and settings.lookahead and len(hidden) > 0:
            if trained and expected_grad is not None:
                assumed = expected_grad / _unit(expected_grad)
            elif needs[0] and not trained:
                assumed = torch.full_like(targets, _LARGEST_UPSTREAM, dtype=torch.float32)
        sums = Gradients() if assumed is None else Gradients(*map(_float32, (hidden, weight, bias), needs))
        with torch.autocast(hidden.device.type, enabled=False):
            summary = _score(hidden, weight, bias, targets, settings, assumed, sums)

        ctx.settings = settings
        ctx.save_for_backward(hidden, weight, bias, targets, summary, assumed, *sums)
        ctx.set_materialize_grads(False)
        # Copies, so that a caller may edit them in place.
        outputs = [
            summary[:, column].to(torch.bool if column == layout.IS_TOP1 else torch.float32, copy=True) if on else None
            for column, on in enumerate((True, *settings.wanted))
        ]
        ctx.mark_non_differentiable(*(output for output in outputs[layout.ENTROPY + 1 :] if output is not None))
        return tuple(outputs)

    @staticmethod
    @first_order_only
    def backward(
        ctx: Any, logprob_grad: Tensor | None, entropy_grad: Tensor | None, *_: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, summary, assumed, *sums = ctx.saved_tensors
        inputs, needs = (hidden, weight, bias), ctx.needs_input_grad[:3]
        untracked = (None, None, None)
        if len(hidden) == 0:
            return *(
                torch.zeros_like(x) if needed else None for x, needed in zip(inputs, needs, strict=True)
            ), *untracked
        if logprob_grad is None:
            logprob_grad = summary.new_zeros(len(hidden))

        if assumed is not None and entropy_grad is None:
            trained = needs[1] or needs[2]
            factor = _multiple_of(assumed, logprob_grad) if trained else logprob_grad / assumed
            if factor is not None:
                factor = factor * ctx.settings.transform.slope
                return *(_rescaled(total, factor, x) for total, x in zip(sums, inputs, strict=True)), *untracked
        with torch.autocast(hidden.device.type, enabled=False):
            return *_recompute(*inputs, targets, ctx.settings, summary, logprob_grad, entropy_grad, needs), *untracked
