"""Between PEFT's adapters, whose B has the experts as its fastest dimension, and what the products read and write."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.experts.configurations import covering
from patchkit.kernels.experts.stacks import Stack
from patchkit.kernels.launcher import ceil_div, launcher

_CELLS = 4096


@triton.jit
def experts_transpose_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]).to(tl.int64)
    inside = (row < HEIGHT) & (column < WIDTH)
    x = tl.load(x_ptr + row * WIDTH + column, inside)
    tl.store(out_ptr + column * HEIGHT + row, x.to(out_ptr.dtype.element_ty), inside)


def _transposed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous x.T, whose reads and writes are both of whole lines. Torch's copy manages only one of them."""
    height, width = x.shape
    out, short = x.new_empty(width, height, dtype=dtype), covering(min(height, width), 64)
    rows, columns = (short, _CELLS // short) if height < width else (_CELLS // short, short)
    programs = ceil_div(height, rows) * ceil_div(width, columns)
    launcher(experts_transpose_kernel, programs)(x.contiguous(), out, height, width, rows, columns)
    return out


def for_products(stack: Stack, dtype: torch.dtype) -> Stack:
    """With a contiguous adapter in that dtype."""
    if stack.a is None or stack.b is None:
        return stack
    b = _transposed(stack.b.permute(1, 2, 0).flatten(0, 1), dtype).view(stack.b.shape)
    return stack._replace(a=stack.a.to(dtype), b=b)


def as_peft_has_it(b: Tensor) -> Tensor:
    """The same [experts, outputs, rank], as a view of a contiguous [outputs, rank, experts]."""
    return _transposed(b.flatten(1), b.dtype).view(*b.shape[1:], -1).permute(2, 0, 1)
