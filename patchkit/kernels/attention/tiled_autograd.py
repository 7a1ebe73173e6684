"""`tiled` under autograd, for a model's own attention module whose heads are too wide for flash attention."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from patchkit.kernels.attention import dense, tiled
from patchkit.kernels.attention.layout import Layout
from patchkit.kernels.attention.sums import sum_repeats
from patchkit.kernels.second_order import Gradients, by_formula

_TILINGS = weakref.WeakKeyDictionary[Layout, dict[tuple[Any, ...], tiled.Tiling]]()


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, tiling: tiled.Tiling, formula: Callable[..., Any]) -> Tensor:
        out, log_total = tiling.forward(q, k, v)
        ctx.save_for_backward(q, k, v, out, log_total)
        ctx.tiling, ctx.formula = tiling, formula
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        saved, copies = ctx.saved_tensors, ctx.tiling.copies
        if torch.is_grad_enabled():
            with torch.autocast(grad.device.type, enabled=False):
                return *by_formula(ctx.formula, saved[:3], [grad]), None, None
        query, key, value = ctx.tiling.backward(*map(_aligned, (grad, *saved)))
        if copies.gathers:
            order, bounds = copies.repeats
            key, value = (sum_repeats(x, order, bounds, x.new_empty(saved[1].shape)) for x in (key, value))
        return query, key, value, None, None


def supports(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float, window: int | None) -> bool:
    if len({(x.dtype, x.shape[2]) for x in (query, key, value)}) > 1:
        return False
    return tiled.supports(layout, [x.shape[1] for x in (query, key, value)], query.shape[2], query.dtype, scale, window)


def attend(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float, window: int | None) -> Tensor:
    settings, made = (query.shape[1], key.shape[1], key.shape[2], scale, window), _TILINGS.setdefault(layout, {})
    if settings not in made:
        made[settings] = tiled.Tiling(layout, *settings)
    formula = functools.partial(dense.attend, layout=layout, scale=scale, window=window, softcap=None, dropout=0.0)
    return _Attend.apply(*map(_aligned, (query, key, value)), made[settings], formula)


def _aligned(x: Tensor) -> Tensor:
    """The tiles fit only if a thread can read 16 bytes at once."""
    return x.contiguous() if x.storage_offset() % 8 == 0 else x.clone(memory_format=torch.contiguous_format)
