"""The pairs of a token and one of its slots, sorted by expert. Each pair is a row of the grouped products.

An order is one int32 tensor: each expert's first row, the number of rows, and then each row's pair, as
token * slots + slot. The sort is stable, so the same choices always give the same order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.launcher import ceil_div, launcher

_MOST_PROGRAMS = 128
_CELLS = 8192  # of a tile of pairs by experts


class Order(NamedTuple):
    table: Tensor
    experts: int
    slots: int

    @property
    def pairs(self) -> Tensor:
        return self.table[self.experts + 1 :]

    @property
    def rows(self) -> int:
        return self.table.shape[0] - self.experts - 1


@triton.jit
def _matches(chosen_ptr: tl.tensor, pair: tl.tensor, end: tl.tensor, expert: tl.tensor) -> tl.tensor:
    return (tl.load(chosen_ptr + pair, pair < end, -1).to(tl.int32)[:, None] == expert[None, :]).to(tl.int32)


@triton.jit(do_not_specialize=["chosen_ptr", "pairs", "span"])
def experts_count_kernel(
    chosen_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    pairs: tl.tensor,
    span: tl.tensor,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """How often each expert is chosen in each span of pairs."""
    expert, first = tl.arange(0, BINS), tl.program_id(0) * span
    end, counts = tl.minimum(first + span, pairs), tl.zeros((BLOCK, BINS), tl.int32)
    while first < end:
        counts += _matches(chosen_ptr, first + tl.arange(0, BLOCK), end, expert)
        first += BLOCK
    tl.store(counts_ptr + tl.program_id(0) * BINS + expert, tl.sum(counts, 0))


@triton.jit(do_not_specialize=["chosen_ptr", "pairs", "span"])
def experts_place_kernel(
    chosen_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    order_ptr: tl.tensor,
    pairs: tl.tensor,
    span: tl.tensor,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    expert, own = tl.arange(0, BINS), tl.program_id(0)
    totals, earlier, done = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32), own * 0
    while done < tl.num_programs(0):
        other = done + tl.arange(0, BLOCK)[:, None]
        counts = tl.load(counts_ptr + other * BINS + expert[None, :], other < tl.num_programs(0), 0)
        totals += tl.sum(counts, 0)
        earlier += tl.sum(tl.where(other < own, counts, 0), 0)
        done += BLOCK
    ends = tl.cumsum(totals, 0)
    if own == 0:
        tl.store(order_ptr + 1 + expert, ends, expert < EXPERTS)
    free, first = ends - totals + earlier, own * span
    end = tl.minimum(first + span, pairs)
    while first < end:
        pair = first + tl.arange(0, BLOCK)
        matches = _matches(chosen_ptr, pair, end, expert)
        row = tl.sum(matches * (free[None, :] + tl.cumsum(matches, 0) - 1), 1)
        tl.store(order_ptr + EXPERTS + 1 + row, pair, pair < end)
        free += tl.sum(matches, 0)
        first += BLOCK


def bins_for(experts: int) -> int:
    return max(16, 1 << (experts - 1).bit_length())


def sort(chosen: Tensor, experts: int) -> Order:
    pairs, bins = chosen.numel(), bins_for(experts)
    block = min(max(_CELLS // bins, 1), 256)
    span = block * max(ceil_div(pairs, block * _MOST_PROGRAMS), 1)
    programs = ceil_div(pairs, span)
    # Zeros say that there are no rows, which is safe to read if these launches are skipped for compilation.
    table = chosen.new_zeros(experts + 1 + pairs, dtype=torch.int32)
    counts = table.new_empty(programs, bins)
    launcher(experts_count_kernel, programs)(chosen, counts, pairs, span, bins, block, num_warps=8)
    launcher(experts_place_kernel, programs)(chosen, counts, table, pairs, span, experts, bins, block, num_warps=8)
    return Order(table, experts, chosen.shape[1])


@triton.jit
def own_tile(
    order_ptr: tl.tensor, EXPERTS: tl.constexpr, BINS: tl.constexpr, ROWS: tl.constexpr, ACROSS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A program's expert, first row, the end of the expert's rows, and its tile of columns. Spare programs get no rows.

    Neighbours take up to 8 tiles of rows with the same columns, so a weight comes from memory once and then from L2.
    """
    each = tl.arange(0, BINS)
    sizes = tl.load(order_ptr + 1 + each, each < EXPERTS, 0) - tl.load(order_ptr + each, each < EXPERTS, 0)
    programs = (sizes + ROWS - 1) // ROWS * ACROSS
    is_before = tl.cumsum(programs, 0) <= tl.program_id(0)
    expert = tl.minimum(tl.sum(is_before.to(tl.int32)), EXPERTS)
    place = tl.program_id(0) - tl.sum(tl.where(is_before, programs, 0))
    start, end = tl.load(order_ptr + expert), tl.load(order_ptr + tl.minimum(expert + 1, EXPERTS))
    start += place // (8 * ACROSS) * (8 * ROWS)
    height = tl.maximum(tl.minimum((end - start + ROWS - 1) // ROWS, 8), 1)
    place %= 8 * ACROSS
    tile = ((place + 0.5) / height).to(tl.int32)  # exact for numbers so small, and quicker than `//`
    return expert, start + (place - tile * height) * ROWS, end, tile


def most_tiles(order: Order, rows: int) -> int:
    """Of that many rows each, however the tokens chose."""
    used = min(order.experts, order.rows)
    return used + (order.rows - used) // rows
