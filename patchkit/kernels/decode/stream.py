"""The residual stream between two mixers, in one launch: stream += gain * [norm] branch, and the next mixer's norm."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.decode.products import add_up
from patchkit.kernels.launcher import launcher
from patchkit.kernels.layers.norm import Norm


class Stream(NamedTuple):
    """With what is still to be added to it."""

    settled: Tensor  # [rows, width]
    branch: Tensor | None = None  # [splits, rows, width]
    norm: Norm | None = None
    gain: float = 1.0


@triton.jit
def _normed(
    x: tl.tensor, weight_ptr: tl.tensor, eps: tl.float32, offset: tl.float32, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + column, column < WIDTH, 0.0).to(tl.float32) + offset
        x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight
    return x


@triton.jit
def settle_kernel(
    stream_ptr: tl.tensor,
    branch_ptr: tl.tensor,
    total_ptr: tl.tensor,
    out_ptr: tl.tensor,
    after_ptr: tl.tensor,
    after_eps: tl.float32,
    after_offset: tl.float32,
    before_ptr: tl.tensor,
    before_eps: tl.float32,
    before_offset: tl.float32,
    gain: tl.float32,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    own, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    x = tl.load(stream_ptr + own, inside, 0.0).to(tl.float32)
    if branch_ptr is not None:
        branch = add_up(branch_ptr + own, tl.num_programs(0).to(tl.int64) * WIDTH, inside, SPLITS)
        x += gain * _normed(branch, after_ptr, after_eps, after_offset, column, WIDTH)
        tl.store(total_ptr + own, x.to(total_ptr.dtype.element_ty), inside)
    if out_ptr is not None:
        out = _normed(x, before_ptr, before_eps, before_offset, column, WIDTH)
        tl.store(out_ptr + own, out.to(out_ptr.dtype.element_ty), inside)


def norm_arguments(norm: Norm | None) -> tuple[Tensor | None, float, float]:
    return (norm.weight, float(norm.eps), float(norm.offset)) if norm else (None, 0.0, 0.0)


def settle(stream: Stream, norm: Norm | None = None, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """The sum; and, given a `dtype`, that in it, after any `norm`."""
    x, branch = stream.settled, stream.branch
    total = x if branch is None else torch.empty_like(x)
    out = None if dtype is None else torch.empty_like(x, dtype=dtype)
    block = triton.next_power_of_2(x.shape[1])
    launcher(settle_kernel, len(x))(
        *(x, branch, total, out, *norm_arguments(stream.norm), *norm_arguments(norm), float(stream.gain)),
        *(0 if branch is None else len(branch), x.shape[1], block),
        num_warps=min(max(block // 256, 1), 16),
    )
    return total, total if out is None else out
