"""`torch.mm` and `torch.addmm` for operands that are too large for cuBLAS to get right."""

import itertools

import torch
from torch import Tensor

from patchkit.kernels.head.products import accumulate, blocks, safe_rows


def addmm(
    start: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1, out: Tensor | None = None
) -> Tensor:
    """Where a sum is cut up, its pieces are added in float32, and so it is still rounded once."""
    out = a.new_empty(len(a), b.shape[1]) if out is None else out
    start, size = start.expand_as(out), safe_rows(max(*a.stride(), *b.stride(), *out.stride()))
    for rows, columns in itertools.product(blocks(len(a), size), blocks(b.shape[1], size)):
        if len(b) <= size:
            torch.addmm(start[rows, columns], a[rows], b[:, columns], beta=beta, alpha=alpha, out=out[rows, columns])
            continue
        total = torch.empty_like(out[rows, columns], dtype=torch.float32)
        for inner in blocks(len(b), size):
            accumulate(total, a[rows, inner], b[inner, columns], first=inner.start == 0)
        total.mul_(alpha)
        out[rows, columns] = total.add_(start[rows, columns], alpha=beta) if beta else total
    return out


def mm(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    out = a.new_empty(len(a), b.shape[1]) if out is None else out
    return addmm(out, a, b, beta=0, out=out)
