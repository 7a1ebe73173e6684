"""Rotary position embedding of queries and keys in one launch. Element i of a head is paired with i + half."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.launcher import ceil_div, launcher
from patchkit.kernels.layers.tiles import row_tile

TILE = {"elements": 1024, "per_thread": 16}  # of each half


@triton.jit
def _rotate(
    program: tl.tensor,
    x_ptr: tl.tensor,
    strides: tl.tensor,
    out_ptr: tl.tensor,
    out_strides: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    angle_stride: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    ANGLES: tl.constexpr,
    REST: tl.constexpr,
    BACKWARD: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = program * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    token, head = row // HEADS, (row % HEADS).to(tl.int64)
    batch, place = (token // length).to(tl.int64), (token % length).to(tl.int64)
    source = x_ptr + batch * strides[0] + place * strides[1] + head * strides[2]
    target = out_ptr + batch * out_strides[0] + place * out_strides[1] + head * out_strides[2]
    angles, inside = batch * angle_stride + place * ANGLES + column, (token < tokens) & (column < HALF)

    low, high = tl.load(source + column, inside).to(tl.float32), tl.load(source + HALF + column, inside).to(tl.float32)
    cos_low, cos_high = tl.load(cos_ptr + angles, inside), tl.load(cos_ptr + (ANGLES - HALF) + angles, inside)
    sin_low, sin_high = tl.load(sin_ptr + angles, inside), tl.load(sin_ptr + (ANGLES - HALF) + angles, inside)
    if BACKWARD:
        into_low, into_high = sin_high.to(tl.float32), -sin_low.to(tl.float32)
    else:
        into_low, into_high = -sin_low.to(tl.float32), sin_high.to(tl.float32)
    dtype = out_ptr.dtype.element_ty
    tl.store(target + column, (low * cos_low.to(tl.float32) + high * into_low).to(dtype), inside)
    tl.store(target + HALF + column, (high * cos_high.to(tl.float32) + low * into_high).to(dtype), inside)
    if SIZE > 2 * HALF:
        rest = 2 * HALF + tl.arange(0, REST)[None, :]
        kept = (token < tokens) & (rest < SIZE)
        tl.store(target + rest, tl.load(source + rest, kept).to(dtype), kept)


@triton.jit(do_not_specialize=["tokens", "length"])
def rope_kernel(
    q_ptr: tl.tensor,
    q_strides: tl.tensor,
    q_out_ptr: tl.tensor,
    q_out_strides: tl.tensor,
    k_ptr: tl.tensor,
    k_strides: tl.tensor,
    k_out_ptr: tl.tensor,
    k_out_strides: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    angle_stride: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    ANGLES: tl.constexpr,
    REST: tl.constexpr,
    BACKWARD: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program, for_queries = tl.program_id(0), tl.cdiv(tokens * Q_HEADS, ROWS)
    # fmt: off
    if program < for_queries:
        _rotate(
            program, q_ptr, q_strides, q_out_ptr, q_out_strides, cos_ptr, sin_ptr, angle_stride, tokens, length,
            Q_HEADS, SIZE, HALF, ANGLES, REST, BACKWARD, ROWS, BLOCK,
        )
    elif K_HEADS:
        _rotate(
            program - for_queries, k_ptr, k_strides, k_out_ptr, k_out_strides, cos_ptr, sin_ptr, angle_stride, tokens,
            length, K_HEADS, SIZE, HALF, ANGLES, REST, BACKWARD, ROWS, BLOCK,
        )
    # fmt: on


def _strides(x: Tensor) -> tuple[int, ...]:
    return (0, *x.stride()[:2]) if x.ndim == 3 else x.stride()[:3]


def rotate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_out: Tensor, k_out: Tensor, backward: bool, by_pair: bool = False
) -> None:
    """`q` and `k` are [batch, tokens, heads, size], or that without the batch. `cos` and `sin` are contiguous.

    `k` may have no heads. If `by_pair`, the two elements of a pair have one angle, so the angles are half as wide.
    """
    (length, q_heads, size), angles = q.shape[-3:], cos.shape[-1]
    k_heads, half, tokens = k.shape[-2], angles if by_pair else angles // 2, length * (q.shape[0] if q.ndim == 4 else 1)
    tile, rest = row_tile(half, **TILE), 1 << max(size - 2 * half - 1, 0).bit_length()
    programs = ceil_div(tokens * q_heads, tile["ROWS"]) + ceil_div(tokens * k_heads, tile["ROWS"])
    k, k_out = (k, k_out) if k_heads else (q, q_out)
    launcher(rope_kernel, programs)(
        *(q, _strides(q), q_out, _strides(q_out), k, _strides(k), k_out, _strides(k_out)),
        *(cos, sin, length * angles if cos.shape[0] > 1 else 0, tokens, length),
        *(q_heads, k_heads, size, half, angles, rest, backward),
        **tile,
    )


def _heads_innermost(x: Tensor) -> Tensor:
    """If another dimension has a stride of 1 too, `empty_like` may put that one innermost."""
    strides = x.stride()
    return x if strides[3] == 1 and strides.count(1) == 1 else x.contiguous()


def _rotated(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtypes: tuple[torch.dtype, torch.dtype], backward: bool
) -> tuple[Tensor, Tensor]:
    """For [batch, heads, tokens, size]. The results keep the inputs' layout."""
    q, k = _heads_innermost(q), _heads_innermost(k)
    q_out, k_out = (torch.empty_like(x, dtype=dtype) for x, dtype in zip((q, k), dtypes, strict=True))
    with torch.cuda.device_of(q):
        rotate(q.transpose(1, 2), k.transpose(1, 2), cos, sin, q_out.transpose(1, 2), k_out.transpose(1, 2), backward)
    return q_out, k_out


class Function(torch.autograd.Function):
    """A rotation's backward pass is another, so it has derivatives of any order."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        cos: Tensor,
        sin: Tensor,
        dtypes: tuple[torch.dtype, torch.dtype],
        backward: bool = False,
    ) -> tuple[Tensor, Tensor]:
        cos, sin, ctx.dtypes, ctx.reverse = cos.contiguous(), sin.contiguous(), (q.dtype, k.dtype), not backward
        ctx.save_for_backward(cos, sin)
        return _rotated(q, k, cos, sin, dtypes, backward)

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor) -> tuple[Tensor | None, ...]:
        (cos, sin), rotate_back = ctx.saved_tensors, Function.apply if torch.is_grad_enabled() else _rotated
        return *rotate_back(q_grad, k_grad, cos, sin, ctx.dtypes, ctx.reverse), None, None, None, None
