"""Matrices of 4-bit codes, in bitsandbytes' layout: an element is its code's value times its block's scale.

Blocks run through the rows without a break, and a byte's first element is in its high half.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.launcher import ceil_div, launcher

LAUNCH = {"ELEMENTS": 4096, "num_warps": 4}
WORD = 8  # codes in 32 bits
NESTED_BLOCK = 256  # scales, when those are quantised too

_WORD, _NESTED_BLOCK = tl.constexpr(WORD), tl.constexpr(NESTED_BLOCK)
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# Four 16-bit values, as one word of their low bytes and one of their high bytes.
_PLANES = tl.constexpr("""{
.reg .b32 a, b;
mov.b32 a, {$2, $3}; mov.b32 b, {$4, $5};
prmt.b32 $0, a, b, 0x6420; prmt.b32 $1, a, b, 0x7531;
}""")
# A permute looks up four codes at once among eight bytes. A code's top bit then picks one of two such results.
_HALF_WORD = """
prmt.b32 a, $9, $11, index; prmt.b32 b, $13, $15, index; prmt.b32 low, a, b, side;
prmt.b32 a, $10, $12, index; prmt.b32 b, $14, $16, index; prmt.b32 high, a, b, side;
prmt.b32 pair{0}, low, high, 0x4051; prmt.b32 pair{1}, low, high, 0x6273;
"""
_LOOK_UP = tl.constexpr(
    "{ .reg .b32 index, side, a, b, low, high, pair<4>;\n"
    "and.b32 index, $8, 0x77777777; shr.u32 side, $8, 1; lop3.b32 side, side, 0x44444444, 0x32103210, 0xEA;"
    + _HALF_WORD.format(0, 1)
    + "shr.u32 index, index, 16; shr.u32 side, side, 16;"
    + _HALF_WORD.format(2, 3)
    + "mov.b32 {$0, $1}, pair0; mov.b32 {$2, $3}, pair1; mov.b32 {$4, $5}, pair2; mov.b32 {$6, $7}, pair3; }"
)


class FourBit(NamedTuple):
    words: Tensor  # [outputs, inputs / WORD], in int32
    values: Tensor  # of the 16 codes, in float32
    block: int
    scales: Tensor  # in float32; or bytes, if they are nested
    nested: tuple[Tensor, ...] = ()  # the values of those bytes, their own blocks' scales, and an offset to add

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[0], self.words.shape[1] * WORD

    @property
    def dtype(self) -> int:
        """Equal for matrices with the same values."""
        return self.values.data_ptr()


@triton.jit
def values_at(pointer: tl.tensor) -> tuple[tl.tensor, ...]:
    values = ()
    for code in tl.static_range(16):
        values = values + (tl.load(pointer + code),)  # type: ignore[assignment]  # noqa: RUF005 - no star in 3.6
    return values


@triton.jit
def _planes(values: tl.tensor, FIRST: tl.constexpr, scales: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, ...]:
    a, b = (values[FIRST] * scales).to(dtype), (values[FIRST + 1] * scales).to(dtype)
    c, d = (values[FIRST + 2] * scales).to(dtype), (values[FIRST + 3] * scales).to(dtype)
    return tl.inline_asm_elementwise(_PLANES, "=r,=r,h,h,h,h", [a, b, c, d], (tl.int32, tl.int32), True, 1)


@triton.jit
def _by_permutes(words: tl.tensor, scales: tl.tensor, values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """In under three instructions an element, from a table of the block's sixteen results."""
    a, b = _planes(values, 0, scales, dtype)
    c, d = _planes(values, 4, scales, dtype)
    e, f = _planes(values, 8, scales, dtype)
    g, h = _planes(values, 12, scales, dtype)
    x = tl.inline_asm_elementwise(
        _LOOK_UP,
        "=h,=h,=h,=h,=h,=h,=h,=h,r,r,r,r,r,r,r,r,r",
        [words, a, b, c, d, e, f, g, h],
        (tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16, tl.int16),
        True,
        1,
    )
    even = tl.join(tl.join(x[0], x[4]), tl.join(x[2], x[6]))
    return tl.join(even, tl.join(tl.join(x[1], x[5]), tl.join(x[3], x[7]))).to(dtype, bitcast=True)


@triton.jit
def unpacked(words: tl.tensor, scales: tl.tensor, values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """[rows, elements], from [rows, words] and a scale for each word. Each is rounded once, as by bitsandbytes."""
    if not _INTERPRETED and tl.target_info.is_cuda() and dtype.primitive_bitwidth == 16:
        out = _by_permutes(words, scales, values, dtype)
    else:
        codes = (words[:, :, None] >> 4 * (tl.arange(0, _WORD) ^ 1)[None, None, :]) & 15
        found = tl.zeros(codes.shape, tl.float32)
        for code in tl.static_range(16):
            found = tl.where(codes == code, values[code], found)
        out = (found * scales[:, :, None]).to(dtype)
    return tl.reshape(out, (words.shape[0], words.shape[1] * _WORD))


@triton.jit
def _scales(scales_ptr: tl.tensor, nested: tl.tensor, block: tl.tensor, inside: tl.tensor) -> tl.tensor:
    scales = tl.load(scales_ptr + block, inside, 0)
    if len(nested) > 0:
        outer = tl.load(nested[1] + block // _NESTED_BLOCK, inside, 0.0)
        scales = tl.load(nested[0] + scales.to(tl.int32)) * outer + tl.load(nested[2]).to(tl.float32)
    return scales


@triton.jit
def dequantise_kernel(
    words_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    nested: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    ELEMENTS: tl.constexpr,
) -> None:
    """Of `count` words, in lines of 32 elements: the least block."""
    line = tl.program_id(0).to(tl.int64) * (ELEMENTS // 32) + tl.arange(0, ELEMENTS // 32)[:, None]
    word, element = line * 4 + tl.arange(0, 4)[None, :], line * 32 + tl.arange(0, 32)[None, :]
    words = tl.load(words_ptr + word, word < count, 0)
    scales = _scales(scales_ptr, nested, line // (BLOCK // 32), line * 4 < count)
    out = unpacked(words, scales, values_at(values_ptr), out_ptr.dtype.element_ty)
    tl.store(out_ptr + element, out, element < count.to(tl.int64) * _WORD)


@triton.jit
def scales_kernel(
    scales_ptr: tl.tensor, nested: tl.tensor, out_ptr: tl.tensor, count: tl.tensor, REPEATS: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * 1024 + tl.arange(0, 1024)
    tl.store(out_ptr + index, _scales(scales_ptr, nested, index // REPEATS, index < count), index < count)


def dequantise(matrix: FourBit, dtype: torch.dtype) -> Tensor:
    out = matrix.words.new_empty(matrix.shape, dtype=dtype)
    launcher(dequantise_kernel, ceil_div(out.numel(), LAUNCH["ELEMENTS"]))(
        matrix.words, matrix.values, matrix.scales, matrix.nested, out, matrix.words.numel(), matrix.block, **LAUNCH
    )
    return out


def write_scales(matrix: FourBit, out: Tensor) -> None:
    """To [outputs, groups], in float32. A group of elements must lie within one block."""
    repeats = matrix.block * out.shape[1] // matrix.shape[1]
    launcher(scales_kernel, ceil_div(out.numel(), 1024))(matrix.scales, matrix.nested, out, out.numel(), repeats)
