"""Dynamic Tanh: weight * tanh(alpha * x) + bias."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.launcher import ceil_div, launcher
from patchkit.kernels.layers import formulas
from patchkit.kernels.layers.tiles import as_rows, finish_sums, multiprocessors, row_tile
from patchkit.kernels.second_order import by_formula
from patchkit.kernels.triton_math import tanh

FORWARD_TILE = {"elements": 2048, "per_thread": 16, "widest": 256}
BACKWARD_TILE = {"elements": 2048, "per_thread": 16, "widest": 1024}
BACKWARD_WAVES = 4  # programs for each multiprocessor; each sums the parameters' gradients over its rows


@triton.jit
def _squashed(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    z = alpha * x.to(tl.float32)
    if x.dtype == tl.float32:
        return tanh(z)
    else:  # noqa: RET505 - Triton compiles what follows a return
        # Fewer instructions. It is off by about 1e-7, which 16 bits show only very near zero.
        return tl.where(tl.abs(z) < 0.004, z, 1.0 - 2.0 / (tl.exp2(z * 2.8853900817779268) + 1.0))


@triton.jit(do_not_specialize=["rows"])
def dyt_forward_kernel(
    x_ptr: tl.tensor,
    x_stride: tl.tensor,
    alpha_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    across: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    x = tl.load(x_ptr + row * x_stride + column, inside, 0.0)
    weight = tl.load(weight_ptr + column, column < WIDTH, 0.0).to(tl.float32)
    out = weight * _squashed(x, tl.load(alpha_ptr).to(tl.float32))
    if bias_ptr is not None:
        out += tl.load(bias_ptr + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + column, out.to(out_ptr.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def dyt_backward_kernel(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    x_stride: tl.tensor,
    alpha_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    alphas_ptr: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    alpha = tl.load(alpha_ptr).to(tl.float32)
    weight = tl.load(weight_ptr + column, column < WIDTH, 0.0).to(tl.float32)
    alpha_sum = tl.zeros((ROWS, BLOCK), tl.float32)
    weight_sum, bias_sum = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    first = tl.program_id(1) * ROWS
    while first < rows:
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside = (row < rows) & (column < WIDTH)
        x = tl.load(x_ptr + row * x_stride + column, inside, 0.0)
        grad = tl.load(grad_ptr + row * WIDTH + column, inside, 0.0).to(tl.float32)
        squashed = _squashed(x, alpha)
        inner = grad * weight * (1.0 - squashed * squashed)
        tl.store(out_ptr + row * WIDTH + column, (inner * alpha).to(out_ptr.dtype.element_ty), inside)
        alpha_sum += inner * x.to(tl.float32)
        weight_sum += grad * squashed
        bias_sum += grad
        first += tl.num_programs(1) * ROWS
    tl.store(alphas_ptr + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.sum(alpha_sum))
    own = sums_ptr + tl.program_id(1) * 2 * WIDTH + column
    tl.store(own, tl.sum(weight_sum, 0, keep_dims=True), column < WIDTH)
    tl.store(own + WIDTH, tl.sum(bias_sum, 0, keep_dims=True), column < WIDTH)


class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, alpha, weight, bias)
        flat, out = as_rows(x), x.new_empty(x.shape)
        (rows, width), tile = flat.shape, row_tile(x.shape[-1], **FORWARD_TILE)
        with torch.cuda.device_of(x):
            launcher(dyt_forward_kernel, ceil_div(rows, tile["ROWS"]) * ceil_div(width, tile["BLOCK"]))(
                flat, flat.stride(0), alpha, weight, bias, out, rows, width, **tile
            )
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, alpha, weight, bias = ctx.saved_tensors
        if torch.is_grad_enabled():
            return by_formula(formulas.dynamic_tanh, (x, alpha, weight, bias), [grad])
        flat, out = as_rows(x), x.new_empty(x.shape)
        (rows, width), tile = flat.shape, row_tile(x.shape[-1], **BACKWARD_TILE)
        across = ceil_div(width, tile["BLOCK"])
        down = min(ceil_div(rows, tile["ROWS"]), max(BACKWARD_WAVES * multiprocessors(x.device) // across, 1))
        sums, alphas = (x.new_empty(shape, dtype=torch.float32) for shape in ((down, 2, width), (down, across)))
        alpha_grad, *found = map(torch.empty_like, (alpha, weight, weight if bias is None else bias))
        with torch.cuda.device_of(x):
            launcher(dyt_backward_kernel, across, down)(
                grad.contiguous(), flat, flat.stride(0), alpha, weight, out, sums, alphas, rows, width, **tile
            )
            finish_sums(sums, found, alphas, alpha_grad)
        return out, alpha_grad, found[0], found[1] if ctx.needs_input_grad[3] else None
