"""RMSNorm and LayerNorm, with an optional residual add in front. Backward works the statistics out again."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.launcher import ceil_div, launcher
from patchkit.kernels.layers import formulas
from patchkit.kernels.layers.tiles import as_rows, finish_sums, multiprocessors, row_tile
from patchkit.kernels.second_order import by_formula

BACKWARD_TILE = {"elements": 4096, "per_thread": 16}
BACKWARD_WAVES = 2  # programs for each multiprocessor; each sums the parameters' gradients over its rows


class Norm(NamedTuple):
    """normalise(x) * (offset + weight) + bias"""

    weight: Tensor | None  # without one, there is no factor
    bias: Tensor | None
    eps: float
    offset: float = 0.0
    centred: bool = False


@triton.jit
def _places(
    row: tl.tensor, column: tl.tensor, stride: tl.tensor, PITCH: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """Rows lie PITCH apart in groups, as a token's heads do, and the groups are `stride` apart."""
    return (row // GROUP).to(tl.int64) * stride + (row % GROUP) * PITCH + column


@triton.jit
def _normalised(
    x: tl.tensor, inside: tl.tensor, eps: tl.float32, WIDTH: tl.constexpr, CENTRED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if CENTRED:
        x = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    return x * scale, scale


@triton.jit
def _factor(weight_ptr: tl.tensor, offset: tl.float32, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    if weight_ptr is None:
        factor = tl.full(column.shape, 1.0, tl.float32)
    else:
        factor = tl.load(weight_ptr + column, column < WIDTH, 0.0).to(tl.float32) + offset
    return factor


@triton.jit(do_not_specialize=["rows"])
def norm_forward_kernel(
    x_ptr: tl.tensor,
    x_stride: tl.tensor,
    residual_ptr: tl.tensor,
    total_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    eps: tl.float32,
    offset: tl.float32,
    gain: tl.float32,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    PITCH: tl.constexpr,
    CENTRED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside, dense = (row < rows) & (column < WIDTH), row.to(tl.int64) * WIDTH + column
    x = tl.load(x_ptr + _places(row, column, x_stride, PITCH, GROUP), inside, 0.0).to(tl.float32)
    if residual_ptr is not None:
        total = (x * gain + tl.load(residual_ptr + dense, inside, 0.0).to(tl.float32)).to(total_ptr.dtype.element_ty)
        tl.store(total_ptr + dense, total, inside)
        x = total.to(tl.float32)  # as backward will read it
    weight = _factor(weight_ptr, offset, column, WIDTH)
    unit, _ = _normalised(x, inside, eps, WIDTH, CENTRED)
    out = unit * weight
    if bias_ptr is not None:
        out += tl.load(bias_ptr + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out_ptr + dense, out.to(out_ptr.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    x_stride: tl.tensor,
    weight_ptr: tl.tensor,
    carried_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_stride: tl.tensor,
    sums_ptr: tl.tensor,
    rows: tl.tensor,
    eps: tl.float32,
    offset: tl.float32,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    PITCH: tl.constexpr,
    OUT_PITCH: tl.constexpr,
    CENTRED: tl.constexpr,
    SUMS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)[None, :]
    weight = _factor(weight_ptr, offset, column, WIDTH)
    weight_sum, bias_sum = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    # Each turn loads the next tile before it works on its own, so that memory stays busy through the reductions.
    first, step = tl.program_id(0) * ROWS, tl.num_programs(0) * ROWS
    row = first + tl.arange(0, ROWS)[:, None]
    ahead = (row < rows) & (column < WIDTH)
    next_x = tl.load(x_ptr + _places(row, column, x_stride, PITCH, GROUP), ahead, 0.0)
    next_grad = tl.load(grad_ptr + row.to(tl.int64) * WIDTH + column, ahead, 0.0)
    while first < rows:
        row = first + tl.arange(0, ROWS)[:, None]
        inside, dense = (row < rows) & (column < WIDTH), row.to(tl.int64) * WIDTH + column
        x, grad = next_x.to(tl.float32), next_grad.to(tl.float32)
        if carried_ptr is not None:
            carried = tl.load(carried_ptr + dense, inside, 0.0)
        later = (row + step < rows) & (column < WIDTH)
        next_x = tl.load(x_ptr + _places(row + step, column, x_stride, PITCH, GROUP), later, 0.0)
        next_grad = tl.load(grad_ptr + (row + step).to(tl.int64) * WIDTH + column, later, 0.0)

        unit, scale = _normalised(x, inside, eps, WIDTH, CENTRED)
        if ROWS > 1:
            unit = tl.where(row < rows, unit, 0.0)  # with an eps of 0, a row of filler is NaN
        weighted = grad * weight
        out = weighted - unit * (tl.sum(weighted * unit, 1, keep_dims=True) / WIDTH)
        if CENTRED:
            out -= tl.sum(weighted, 1, keep_dims=True) / WIDTH
        out *= scale
        if carried_ptr is not None:
            out += carried.to(tl.float32)
        tl.store(out_ptr + _places(row, column, out_stride, OUT_PITCH, GROUP), out.to(out_ptr.dtype.element_ty), inside)
        if SUMS > 0:
            weight_sum += grad * unit
        if SUMS > 1:
            bias_sum += grad
        first += step
    if SUMS > 0:
        own = sums_ptr + tl.program_id(0) * SUMS * WIDTH + column
        tl.store(own, tl.sum(weight_sum, 0, keep_dims=True), column < WIDTH)
        if SUMS > 1:
            tl.store(own + WIDTH, tl.sum(bias_sum, 0, keep_dims=True), column < WIDTH)


@functools.cache
def _forward_tile(width: int, centred: bool) -> dict[str, int]:
    """Two wide rows share one read of the weight. With LayerNorm's two reductions, one row is faster."""
    return row_tile(width, min(max(triton.next_power_of_2(width) * (1 if centred else 2), 2048), 8192), 16)


def _pitch(x: Tensor) -> int:
    return x.stride(1) if x.ndim == 3 and x.shape[1] > 1 else x.shape[-1]


def forward(
    x: Tensor, norm: Norm, dtype: torch.dtype, residual: Tensor | None = None, gain: float = 1.0
) -> tuple[Tensor, Tensor]:
    """The result, and what was normalised: x, or residual + gain * x.

    `x` is [tokens, width] or [tokens, heads, width], and each row's elements are adjacent.
    """
    width, group = x.shape[-1], x.shape[1] if x.ndim == 3 else 1
    out = x.new_empty(x.shape, dtype=dtype)
    total = None if residual is None else x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    rows, tile = x.shape[0] * group, _forward_tile(width, norm.centred)
    pointers = x, x.stride(0), residual, total, norm.weight, norm.bias, out
    launcher(norm_forward_kernel, ceil_div(rows, tile["ROWS"]))(
        *pointers, rows, norm.eps, norm.offset, gain, width, group, _pitch(x), norm.centred, **tile
    )
    return out, x if total is None else total


def backward(
    grad: Tensor, x: Tensor, norm: Norm, trained: bool, carried: Tensor | None = None, out: Tensor | None = None
) -> tuple[Tensor, list[Tensor]]:
    """The gradient of what was normalised, plus `carried`; and if `trained`, the weight's and any bias's."""
    width, group = x.shape[-1], x.shape[1] if x.ndim == 3 else 1
    out = x.new_empty(x.shape) if out is None else out
    rows, tile = x.shape[0] * group, row_tile(width, **BACKWARD_TILE)
    programs = min(ceil_div(rows, tile["ROWS"]), BACKWARD_WAVES * multiprocessors(x.device))
    found = [torch.empty_like(parameter) for parameter in norm[:2] if trained and parameter is not None]
    count = len(found)
    sums = x.new_empty(programs, count, width, dtype=torch.float32) if trained else None
    pointers = grad, x, x.stride(0), norm.weight, carried, out, out.stride(0), sums
    launcher(norm_backward_kernel, programs)(
        *pointers, rows, norm.eps, norm.offset, width, group, _pitch(x), _pitch(out), norm.centred, count, **tile
    )
    if sums is not None:
        finish_sums(sums, found)
    return out, found


class Function(torch.autograd.Function):
    """`fields` are those of `Norm`. Returns the result, and the sum if there is a residual."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor | None, dtype: torch.dtype, *fields: Any
    ) -> tuple[Tensor, Tensor | None]:
        norm = Norm(*fields)
        # Heads often arrive transposed. Going by memory order saves a copy, and gives the result stock's layout.
        ctx.swapped = x.ndim == 4 and x.stride(1) < x.stride(2) and residual is None and not norm.centred
        given, x = x, x.transpose(1, 2) if ctx.swapped else x
        with torch.cuda.device_of(x):
            added = None if residual is None else residual.contiguous()
            out, total = forward(as_rows(x), norm, dtype, added)
        ctx.rest, ctx.shape = fields[2:], x.shape
        total = given if residual is None else total.view(x.shape).detach()
        ctx.save_for_backward(total, norm.weight, norm.bias)
        return _shaped(ctx, out).detach(), None if residual is None else total

    @staticmethod
    def backward(ctx: Any, grad: Tensor, carried: Tensor | None) -> tuple[Tensor | None, ...]:
        total, weight, bias = ctx.saved_tensors
        norm = Norm(weight, bias, *ctx.rest)
        if torch.is_grad_enabled():

            def formula(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
                return formulas.norm(x, weight, bias, grad.dtype, *ctx.rest)

            out, *parameters = by_formula(formula, (total, weight, bias), [grad])
            out = out if out is None or carried is None else out + carried
        else:
            grad, total = (x.transpose(1, 2) if ctx.swapped else x for x in (grad, total))
            carried, trained = None if carried is None else carried.contiguous(), any(ctx.needs_input_grad[3:5])
            with torch.cuda.device_of(total):
                rows, sums = backward(grad.contiguous(), as_rows(total), norm, trained, carried)
            out, parameters = _shaped(ctx, rows), [*sums, None, None][:2]
        return out, out if ctx.needs_input_grad[1] else None, None, *parameters, *(None for _ in ctx.rest)


def _shaped(ctx: Any, rows: Tensor) -> Tensor:
    return rows.view(ctx.shape).transpose(1, 2) if ctx.swapped else rows.view(ctx.shape)
