"""Repeat tokens, and add up their gradients without rounding on the way."""

from typing import Any

import torch
from torch import Tensor


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index, tokens.shape
        return tokens.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        return wide.new_zeros(ctx.shape).index_add_(0, ctx.index, wide).to(grad.dtype), None


def gather(tokens: Tensor, index: Tensor) -> Tensor:
    """`tokens[index]`. A prompt's token gets a gradient from every completion, so they are summed in float32."""
    return _Gather.apply(tokens, index.flatten()).unflatten(0, index.shape)
