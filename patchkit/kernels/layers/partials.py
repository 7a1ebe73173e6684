"""Finish parameters' gradients from the partial sums that a backward kernel's programs leave: one launch, in order."""

import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.launcher import launcher
from patchkit.kernels.layers.tiles import ceil_div

LAUNCH = {"ROWS": 256, "BLOCK": 32, "num_warps": 8}


@triton.jit(do_not_specialize=["rows", "scalar_count"])
def finish_sums_kernel(
    sums_ptr: tl.tensor,
    rows: tl.tensor,
    outs: tl.tensor,
    scalars_ptr: tl.tensor,
    scalar_count: tl.tensor,
    scalar_out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column, total = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.zeros((ROWS, BLOCK), tl.float32)
    first = tl.program_id(0) * 0
    if tl.program_id(0) * BLOCK < WIDTH:
        while first < rows:
            row = first + tl.arange(0, ROWS)[:, None]
            own = sums_ptr + (row * len(outs) + tl.program_id(1)) * WIDTH + column[None, :]
            total += tl.load(own, (row < rows) & (column[None, :] < WIDTH), 0.0)
            first += ROWS
        for i in tl.static_range(len(outs)):
            if tl.program_id(1) == i:
                tl.store(outs[i] + column, tl.sum(total, 0).to(outs[i].dtype.element_ty), column < WIDTH)
    elif scalars_ptr is not None:  # noqa: SIM102 - this one is settled when the kernel is compiled
        if tl.program_id(1) == 0:
            while first < scalar_count:
                index = first + tl.arange(0, ROWS)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
                total += tl.load(scalars_ptr + index, index < scalar_count, 0.0)
                first += ROWS * BLOCK
            tl.store(scalar_out_ptr, tl.sum(total).to(scalar_out_ptr.dtype.element_ty))


def finish_sums(sums: Tensor, outs: list[Tensor], scalars: Tensor | None = None, scalar: Tensor | None = None) -> None:
    """outs[i] = sums[:, i].sum(0), and scalar = scalars.sum(). All are contiguous."""
    rows, count, width = sums.shape
    grid = ceil_div(width, LAUNCH["BLOCK"]) + (scalars is not None), count
    scalar_count = 0 if scalars is None else scalars.numel()
    launcher(finish_sums_kernel, *grid)(sums, rows, tuple(outs), scalars, scalar_count, scalar, width, **LAUNCH)
