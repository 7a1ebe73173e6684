"""heads * sigmoid(gate), for attention whose gate lies among its queries."""

import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.launcher import ceil_div, launcher
from patchkit.kernels.layers.tiles import row_tile

TILE = {"elements": 2048, "per_thread": 8}


@triton.jit(do_not_specialize=["rows"])
def output_gate_kernel(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    gate_out_ptr: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    PITCH: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Without `grad_ptr`, the product. With it, the gradients of the heads and of the gate."""
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside, dense = (row < rows) & (column < SIZE), row * SIZE + column
    spread = row // HEADS * STRIDE + row % HEADS * PITCH + column
    x = tl.load(x_ptr + dense, inside, 0.0).to(tl.float32)
    share = tl.sigmoid(tl.load(gate_ptr + spread, inside, 0.0).to(tl.float32))
    if grad_ptr is None:
        tl.store(out_ptr + dense, (x * share).to(out_ptr.dtype.element_ty), inside)
    else:
        passed = tl.load(grad_ptr + dense, inside, 0.0).to(tl.float32) * share
        tl.store(out_ptr + dense, passed.to(out_ptr.dtype.element_ty), inside)
        tl.store(gate_out_ptr + spread, (passed * x * (1.0 - share)).to(gate_out_ptr.dtype.element_ty), inside)


def launch(x: Tensor, gate: Tensor, grad: Tensor | None = None, gate_out: Tensor | None = None) -> Tensor:
    """The product; or, given its `grad`, the gradient of `x`, and the gate's in `gate_out`.

    All are [tokens, heads, size]. `x` and `grad` are contiguous, and `gate_out` has the gate's strides.
    """
    (tokens, heads, size), out = x.shape, x.new_empty(x.shape)
    tile = row_tile(size, **TILE)
    launcher(output_gate_kernel, ceil_div(tokens * heads, tile["ROWS"]))(
        x, gate, grad, out, gate_out, tokens * heads, *gate.stride()[:2], heads, size, **tile
    )
    return out
