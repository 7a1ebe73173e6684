"""How the delta rule's kernels find their tiles. A chunk's tokens run down a tile, and those past its end are zero."""

import triton
import triton.language as tl

from patchkit.kernels.triton_math import dot

# The gates are float32 [chunks, heads, GATES, CHUNK], with these lines.
COARSE, FINE = tl.constexpr(0), tl.constexpr(1)  # add up to log2 of the decay since the chunk's start
QUERY, KEY, WEIGHT = tl.constexpr(2), tl.constexpr(3), tl.constexpr(4)  # what scales q, k as it reads, k as it writes
READ, RECALL, WRITE = tl.constexpr(5), tl.constexpr(6), tl.constexpr(7)  # the same, from or to the chunk's edge
LOG, SLOPE, REST = tl.constexpr(8), tl.constexpr(9), tl.constexpr(10)  # g, dg/da and 1 - beta
DECAY = tl.constexpr(11)  # since the chunk's start
GATES = tl.constexpr(12)


@triton.jit
def own_chunk(chunks_ptr: tl.tensor, HEADS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A program's place among all chunks' heads, its head, its first token, and how many tokens it has."""
    place = tl.program_id(0)
    entry = chunks_ptr + place // HEADS * 2
    return place.to(tl.int64), place % HEADS, tl.load(entry).to(tl.int64), tl.load(entry + 1)


@triton.jit
def gate(gates_ptr: tl.tensor, place: tl.tensor, LINE: tl.constexpr, CHUNK: tl.constexpr) -> tl.tensor:
    return gates_ptr + (place * GATES + LINE) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def whole_decay(gates_ptr: tl.tensor, place: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    return tl.load(gates_ptr + (place * GATES + DECAY) * CHUNK + (CHUNK - 1))


@triton.jit
def decays(coarse: tl.tensor, fine: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """To each row's token from each column's, and zero from a later one."""
    token = tl.arange(0, CHUNK)
    bits = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
    return tl.exp2(tl.where(token[:, None] >= token[None, :], bits, -float("inf")))


@triton.jit
def _tile(
    pointer: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    row, column = tl.arange(0, HEIGHT)[:, None], first + tl.arange(0, WIDTH)[None, :]
    inside = row < rows
    if SIZE // WIDTH * WIDTH < SIZE:
        inside = inside & (column < SIZE)
    return pointer + (row * STRIDE + column), inside


@triton.jit
def load(
    pointer: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """[HEIGHT, WIDTH] of a matrix [rows, SIZE], from column `first` on."""
    pointers, inside = _tile(pointer, rows, first, STRIDE, SIZE, HEIGHT, WIDTH)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store(
    pointer: tl.tensor, rows: tl.tensor, first: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr, tile: tl.tensor
) -> None:
    pointers, inside = _tile(pointer, rows, first, STRIDE, SIZE, tile.shape[0], tile.shape[1])
    tl.store(pointers, tile.to(pointer.dtype.element_ty), inside)


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return dot(a, b, tl.zeros((a.shape[0], b.shape[1]), tl.float32))
