"""What the launchers share: how rows are cut into tiles, and how the tiles' partial sums are added up."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels import card
from patchkit.kernels.launcher import ceil_div, launcher

SUMS_LAUNCH = {"ROWS": 256, "BLOCK": 32, "num_warps": 8}


@functools.cache
def row_tile(width: int, elements: int, per_thread: int, widest: int = 2**30) -> dict[str, int]:
    """Launch options for a tile of about that many `elements`, which spans a row or `widest` of its columns."""
    block = min(triton.next_power_of_2(width), widest)
    rows = max(1, elements // block)
    return {"ROWS": rows, "BLOCK": block, "num_warps": min(max(rows * block // (32 * per_thread), 1), 16)}


def multiprocessors(device: torch.device) -> int:
    return card.describe(device).multiprocessors


def as_rows(tensor: Tensor) -> Tensor:
    """[rows, last dimension], with each row's elements adjacent. Copies only if it must."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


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
    """outs[i] = sums[:, i].sum(0), and scalar = scalars.sum(). All are contiguous. One launch, in a fixed order."""
    rows, count, width = sums.shape
    grid = ceil_div(width, SUMS_LAUNCH["BLOCK"]) + (scalars is not None), count
    scalar_count = 0 if scalars is None else scalars.numel()
    launcher(finish_sums_kernel, *grid)(sums, rows, tuple(outs), scalars, scalar_count, scalar, width, **SUMS_LAUNCH)
