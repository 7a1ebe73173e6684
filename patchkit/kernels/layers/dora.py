"""DoRA's gain on each output of a linear map: a trained magnitude over the norm of that row of weight + scale * b @ a.

    result = out + (gain - 1) * (out - bias + noise)

`out` is what plain LoRA gives. `noise` is what the adapter's dropout would change in the weight's own product.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.launcher import ceil_div, launcher
from patchkit.kernels.layers.tiles import finish_sums
from patchkit.kernels.triton_math import dot

NORMS_LAUNCH = {"ROWS": 64, "BLOCK": 128, "DEPTH": 16, "num_warps": 4, "num_stages": 2}
GAIN_LAUNCH = {"ROWS": 32, "BLOCK": 128, "num_warps": 8}


@triton.jit
def row_squares_kernel(
    weight_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    scale: tl.tensor,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    row = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    is_row, is_column = (row < outputs)[:, None], column < inputs
    weight = tl.load(weight_ptr + row[:, None] * inputs + column, is_row & is_column, 0.0)
    update = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, RANK, DEPTH):
        rank = start + tl.arange(0, DEPTH)
        a = tl.load(a_ptr + rank[:, None] * inputs + column, (rank < RANK)[:, None] & is_column, 0.0)
        b = tl.load(b_ptr + row[:, None] * RANK + rank[None, :], is_row & (rank < RANK)[None, :], 0.0)
        update = dot(b.to(weight.dtype), a.to(weight.dtype), update)
    total = weight.to(tl.float32) + scale * update
    tl.store(sums_ptr + tl.program_id(0) * outputs + row, tl.sum(total * total, 1), row < outputs)


def row_squares(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """The squared norms, in float32. The weight is read once, and b @ a exists only a tile at a time."""
    outputs, inputs = weight.shape
    grid = ceil_div(inputs, NORMS_LAUNCH["BLOCK"]), ceil_div(outputs, NORMS_LAUNCH["ROWS"])
    sums = weight.new_empty(grid[0], outputs, dtype=torch.float32)
    matrices = weight.contiguous(), a.contiguous(), b.contiguous()
    launcher(row_squares_kernel, *grid)(*matrices, sums, outputs, inputs, scale, len(a), **NORMS_LAUNCH)
    return sums.sum(0)


@triton.jit(do_not_specialize=["rows"])
def gain_kernel(
    out_ptr: tl.tensor,
    magnitude_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    noise_ptr: tl.tensor,
    result_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    noise_grad_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Without `grad_ptr`, the result. With it, the gradients of `out` and the noise, and a part of the magnitude's."""
    across = tl.cdiv(width, BLOCK)
    group, column = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    row, is_column = group * ROWS + tl.arange(0, ROWS)[:, None], column < width
    inside, place, own = (
        (row < rows) & is_column[None, :],
        row * stride + column[None, :],
        row * width + column[None, :],
    )
    norm = tl.sqrt(tl.load(squares_ptr + column, is_column, 1.0))
    gain = (tl.load(magnitude_ptr + column, is_column, 0.0).to(tl.float32) / norm)[None, :]
    out = tl.load(out_ptr + place, inside, 0.0).to(tl.float32)
    scaled = out
    if bias_ptr is not None:
        scaled -= tl.load(bias_ptr + column, is_column, 0.0).to(tl.float32)[None, :]
    if noise_ptr is not None:
        scaled += tl.load(noise_ptr + own, inside, 0.0).to(tl.float32)
    dtype = result_ptr.dtype.element_ty
    if grad_ptr is None:
        tl.store(result_ptr + place, (out + (gain - 1.0) * scaled).to(dtype), inside)
    else:
        grad = tl.load(grad_ptr + place, inside, 0.0).to(tl.float32)
        tl.store(sums_ptr + group * width + column, tl.sum(grad * scaled, 0) / norm, is_column)
        tl.store(result_ptr + place, (gain * grad).to(dtype), inside)
        if noise_ptr is not None:
            tl.store(noise_grad_ptr + own, ((gain - 1.0) * grad).to(dtype), inside)


class Gain(NamedTuple):
    """All are contiguous."""

    magnitude: Tensor
    squares: Tensor
    bias: Tensor | None
    noise: Tensor | None


def _launch(out: Tensor, gain: Gain, result: Tensor, *of_backward: Tensor | None) -> None:
    rows, width = out.shape
    programs = ceil_div(rows, GAIN_LAUNCH["ROWS"]) * ceil_div(width, GAIN_LAUNCH["BLOCK"])
    launcher(gain_kernel, programs)(out, *gain, result, *of_backward, rows, width, out.stride(0), **GAIN_LAUNCH)


def forward(out: Tensor, gain: Gain, result: Tensor) -> None:
    """`out` and `result` are [rows, width], with one stride."""
    _launch(out, gain, result, None, None, None)


def backward(grad: Tensor, out: Tensor, gain: Gain, out_grad: Tensor) -> tuple[Tensor, Tensor | None]:
    """The gradients of the magnitude and the noise. `out_grad` may be `out`, and both have the stride of `grad`."""
    sums = out.new_empty(ceil_div(len(out), GAIN_LAUNCH["ROWS"]), 1, out.shape[1], dtype=torch.float32)
    noise_grad = None if gain.noise is None else torch.empty_like(gain.noise)
    _launch(out, gain, out_grad, grad, noise_grad, sums)
    finish_sums(sums, [magnitude_grad := torch.empty_like(gain.magnitude)])
    return magnitude_grad, noise_grad
