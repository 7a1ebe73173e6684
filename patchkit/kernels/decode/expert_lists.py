"""For each expert, a list of the live rows that chose it. A pair is a row and one of its slots: row * slots + slot."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.decode.cache import Rows
from patchkit.kernels.decode.overlap import admit_next, overlapping, wait
from patchkit.kernels.decode.products import add_up

BLOCK = 512


class Lists(NamedTuple):
    counts: Tensor  # [experts]
    pairs: Tensor  # [experts, pairs + group]: after each list comes a group of -1
    rows: int
    slots: int
    group: int  # the pairs that a product takes at once


@triton.jit(do_not_specialize=["rows"])
def expert_lists_kernel(
    chosen_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    added_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
    SLOT_BLOCK: tl.constexpr,
    ADDED: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A program for each expert, and then one for each row."""
    admit_next(OVERLAPS)
    wait(OVERLAPS)
    if tl.program_id(0) < EXPERTS:
        expert, count = tl.program_id(0), 0
        own = pairs_ptr + expert.to(tl.int64) * (rows * SLOTS + GROUP)
        for start in range(0, rows * SLOTS, BLOCK):
            pair = start + tl.arange(0, BLOCK)
            is_pair = pair < rows * SLOTS
            is_own = tl.load(chosen_ptr + pair, is_pair, 0) == expert
            is_own &= is_pair & (tl.load(ends_ptr + tl.load(rows_ptr + pair // SLOTS, is_pair, 0)) == 0)
            tl.store(own + count + tl.cumsum(is_own.to(tl.int32)) - 1, pair, is_own)
            count += tl.sum(is_own.to(tl.int32))
        tl.store(own + count + tl.arange(0, GROUP), -1)
        tl.store(counts_ptr + expert, count)
    else:
        row, slot = (tl.program_id(0) - EXPERTS).to(tl.int64), tl.arange(0, SLOT_BLOCK)[:, None]
        is_live, split = tl.load(ends_ptr + tl.load(rows_ptr + row)) == 0, tl.cast(rows, tl.int64) * WIDTH
        choice = tl.where(is_live, tl.load(chosen_ptr + row * SLOTS + slot, slot < SLOTS, 0), -1)
        is_unused = (slot < SLOTS) & ((choice < 0) | (choice >= EXPERTS))
        for first in range(0, WIDTH, BLOCK):
            column = first + tl.arange(0, BLOCK)
            place, inside = row * WIDTH + column, column < WIDTH
            tl.store(out_ptr + slot * split + place[None, :], 0.0, is_unused & inside[None, :])
            if added_ptr is not None:
                added = tl.where(is_live, add_up(added_ptr + place, split, inside, ADDED), 0.0)
                tl.store(out_ptr + SLOTS * split + place, added, inside)


@triton.jit
def group_ends(
    counts_ptr: tl.tensor, pairs: tl.tensor, EXPERTS: tl.constexpr, BLOCK: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """How many groups there are up to and with each expert. Even the garbage of a precompilation stays in bounds."""
    counts = tl.load(counts_ptr + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < EXPERTS, 0)
    return tl.cumsum(tl.cdiv(tl.minimum(tl.maximum(counts, 0), pairs), GROUP))


@triton.jit
def find_group(
    pairs_ptr: tl.tensor, pairs: tl.tensor, ends: tl.tensor, group: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its expert, its pairs, and which of those are real."""
    expert, first = tl.sum((ends <= group).to(tl.int32)).to(tl.int64), tl.max(tl.where(ends <= group, ends, 0))
    pair = tl.load(pairs_ptr + expert * (pairs + GROUP) + (group - first) * GROUP + tl.arange(0, GROUP))
    return expert, pair, (pair >= 0) & (pair < pairs)


def list_pairs(chosen: Tensor, rows: Rows, experts: int, group: int, out: Tensor, added: Tensor | None) -> Lists:
    """It also writes what no expert will of `out`: zeros for a pair in no list, and `added` as one last split."""
    slots, counts = chosen.shape[1], chosen.new_empty(experts, dtype=torch.int32)
    pairs = counts.new_empty(experts, chosen.numel() + group)
    overlapping(expert_lists_kernel, experts + len(chosen))(
        *(chosen, rows.rows, rows.cache.ends, added, counts, pairs, out, len(chosen)),
        *(experts, slots, triton.next_power_of_2(slots), 0 if added is None else len(added), out.shape[2]),
        *(group, BLOCK),
        num_warps=4,
    )
    return Lists(counts, pairs, len(chosen), slots, group)
