"""Sums over each expert's rows, for its gradients, and over each token's slots: in float32, in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.experts.configurations import Tile, covering, options
from patchkit.kernels.experts.order import Order
from patchkit.kernels.launcher import ceil_div, launcher
from patchkit.kernels.layers.tiles import row_tile
from patchkit.kernels.triton_math import dot


@triton.jit
def experts_outer_kernel(
    order_ptr: tl.tensor,
    left_ptr: tl.tensor,
    right_ptr: tl.tensor,
    out_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
    GATHERED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    i = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    j = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    expert, total = tl.program_id(1), tl.zeros((ROWS, COLUMNS), tl.float32)
    start, end = tl.load(order_ptr + expert), tl.load(order_ptr + expert + 1)
    for first in range(start, end, DEPTH):
        row = first + tl.arange(0, DEPTH)[:, None]
        is_row = row < end
        if GATHERED is not None:
            token = tl.load(order_ptr + EXPERTS + 1 + row, is_row, 0) // SLOTS
        left = left_ptr + (token if GATHERED == 0 else row).to(tl.int64) * HEIGHT + i[None, :]
        right = right_ptr + (token if GATHERED == 1 else row).to(tl.int64) * WIDTH + j
        left, right = tl.load(left, is_row & (i[None, :] < HEIGHT), 0.0), tl.load(right, is_row & (j < WIDTH), 0.0)
        total = dot(tl.trans(left), right, total)
    out = out_ptr + expert.to(tl.int64) * (HEIGHT * WIDTH)
    out += i[:, None] + j * HEIGHT if TRANSPOSED else i[:, None] * WIDTH + j
    tl.store(out, total.to(out_ptr.dtype.element_ty), (i[:, None] < HEIGHT) & (j < WIDTH))


def outer(order: Order, left: Tensor, right: Tensor, gathered: int | None, out: Tensor, tile: Tile) -> Tensor:
    """Fills `out`, which is contiguous or the transpose of that, with left.T @ right over each expert's rows.

    The operand whose index is `gathered` has a row for each token.
    """
    experts, height, width = out.shape
    rows, columns = covering(height, tile.rows), covering(width, tile.columns)
    constants = experts, order.slots, gathered, height, width, not out.is_contiguous(), rows, columns, tile.depth
    launch = launcher(experts_outer_kernel, ceil_div(height, rows) * ceil_div(width, columns), experts)
    launch(order.table, left, right, out, *constants, **options(tile))
    return out


@triton.jit(do_not_specialize=["tokens"])
def experts_combine_kernel(
    x_ptr: tl.tensor,
    gains_ptr: tl.tensor,
    out_ptr: tl.tensor,
    tokens: tl.tensor,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    across: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, total = (token < tokens) & (column < WIDTH), tl.zeros((ROWS, BLOCK), tl.float32)
    for slot in tl.static_range(SLOTS):
        pair = token * SLOTS + slot
        x = tl.load(x_ptr + pair * WIDTH + column, inside, 0.0).to(tl.float32)
        total += x if gains_ptr is None else x * tl.load(gains_ptr + pair, token < tokens, 0.0).to(tl.float32)
    tl.store(out_ptr + token * WIDTH + column, total.to(out_ptr.dtype.element_ty), inside)


def combine(x: Tensor, gains: Tensor | None = None) -> Tensor:
    """The sum of [tokens, slots, width] over its slots, each times its gain."""
    tokens, slots, width = x.shape
    out, tile = x.new_empty(tokens, width), row_tile(width, elements=2048, per_thread=8, widest=1024)
    programs = ceil_div(tokens, tile["ROWS"]) * ceil_div(width, tile["BLOCK"])
    launcher(experts_combine_kernel, programs)(x, gains, out, tokens, slots, width, **tile)
    return out
