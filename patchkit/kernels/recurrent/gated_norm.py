"""An RMSNorm of each head, times silu(gate). Backward works the statistics out again."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.launcher import ceil_div, launcher
from patchkit.kernels.layers.glu import activate
from patchkit.kernels.layers.tiles import finish_sums, row_tile

TILE = {"elements": 2048, "per_thread": 16}
SUMMED_TILES = 8  # by one program


@triton.jit(do_not_specialize=["rows"])
def gated_norm_kernel(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    gate_stride: tl.tensor,
    weight_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    gate_out_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    rows: tl.tensor,
    eps: tl.float32,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row is one head. Without `grad_ptr`, the result. With it, the gradients of x and of the gate."""
    column = tl.arange(0, BLOCK)[None, :]
    dtype = out_ptr.dtype.element_ty
    weight, total = tl.load(weight_ptr + column, column < SIZE, 0.0).to(tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(TILES):
        row = (tl.program_id(0) * TILES + tile) * ROWS + tl.arange(0, ROWS)[:, None]
        inside, dense = (row < rows) & (column < SIZE), row.to(tl.int64) * SIZE + column
        of_gate = (row // HEADS).to(tl.int64) * gate_stride + row % HEADS * SIZE + column
        x, gate = tl.load(x_ptr + dense, inside, 0.0).to(tl.float32), tl.load(gate_ptr + of_gate, inside, 0.0)
        if grad_ptr is not None:
            grad = tl.load(grad_ptr + dense, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps)
        unit = x * tl.where(row < rows, scale, 0.0)  # with an eps of 0, a row of filler would be NaN
        opening, slope = activate(gate.to(tl.float32), 0)
        if grad_ptr is None:
            tl.store(out_ptr + dense, (unit * weight * opening).to(dtype), inside)
        else:
            weighted = grad * opening * weight
            out = (weighted - unit * (tl.sum(weighted * unit, 1, keep_dims=True) / SIZE)) * scale
            tl.debug_barrier()  # the gate's gradient may take its place
            tl.store(out_ptr + dense, out.to(dtype), inside)
            tl.store(gate_out_ptr + of_gate, (grad * unit * weight * slope).to(dtype), inside)
            total += grad * opening * unit
    if sums_ptr is not None:
        tl.store(sums_ptr + tl.program_id(0) * SIZE + column, tl.sum(total, 0, keep_dims=True), column < SIZE)


def forward(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`x` is [tokens, heads, size] and contiguous. The gate, like the result, is [tokens, heads * size]."""
    tokens, heads, size = x.shape
    out, tile = x.new_empty(tokens, heads * size), row_tile(size, **TILE)
    launcher(gated_norm_kernel, ceil_div(tokens * heads, tile["ROWS"]))(
        x, gate, gate.stride(0), weight, None, out, None, None, tokens * heads, eps, heads, size, 1, **tile
    )
    return out


def backward(
    grad: Tensor, x: Tensor, gate: Tensor, weight: Tensor, eps: float, gate_out: Tensor, trained: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of `x` and, if `trained`, of the weight. The gate's goes to `gate_out`, which has its strides."""
    tokens, heads, size = x.shape
    out, tile, tiles = torch.empty_like(x), row_tile(size, **TILE), SUMMED_TILES if trained else 1
    programs = ceil_div(tokens * heads, tile["ROWS"] * tiles)
    sums = x.new_empty(programs, 1, size, dtype=torch.float32) if trained else None
    launcher(gated_norm_kernel, programs)(
        x, gate, gate.stride(0), weight, grad, out, gate_out, sums, tokens * heads, eps, heads, size, tiles, **tile
    )
    if sums is None:
        return out, None
    finish_sums(sums, [of_weight := torch.empty_like(weight)])
    return out, of_weight
