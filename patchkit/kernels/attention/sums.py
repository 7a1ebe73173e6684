"""Add up the gradients of each token's copies: one launch, in float32, and in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.launcher import launcher

LAUNCH = {"BLOCK": 1024, "num_warps": 4}


@triton.jit(do_not_specialize_on_alignment=["order_ptr", "bounds_ptr"])
def sum_repeats_kernel(
    copies_ptr: tl.tensor,
    order_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    index, stop = tl.load(bounds_ptr + token), tl.load(bounds_ptr + token + 1)
    total = tl.zeros((BLOCK,), tl.float32)
    while index < stop:
        total += tl.load(copies_ptr + tl.load(order_ptr + index) * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        index += 1
    tl.store(out_ptr + token * out_stride + column, total.to(out_ptr.dtype.element_ty), column < WIDTH)


def sum_repeats(copies: Tensor, order: Tensor, bounds: Tensor, out: Tensor) -> Tensor:
    """out[i] = copies[order[bounds[i] : bounds[i + 1]]].sum(0). Only the first stride of `out` is free."""
    tokens, width = out.shape[0], out.shape[1:].numel()
    grid = tokens, -(-width // LAUNCH["BLOCK"])
    launcher(sum_repeats_kernel, *grid)(copies, order, bounds, out, out.stride(0), width, **LAUNCH)
    return out
