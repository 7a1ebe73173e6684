"""`tiled` under autograd, for a model's own attention module with sinks, blocks, or heads too wide for `flash`."""

import weakref
from collections.abc import Callable
from dataclasses import replace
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
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        tiling: tiled.Tiling,
        formula: Callable[..., Any],
    ) -> Tensor:
        out, log_total = tiling.forward(q, k, v, sinks)
        ctx.save_for_backward(q, k, v, out, log_total, sinks)
        ctx.tiling, ctx.formula = tiling, formula
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (*saved, sinks), copies = ctx.saved_tensors, ctx.tiling.copies
        if torch.is_grad_enabled():
            with torch.autocast(grad.device.type, enabled=False):
                return *by_formula(ctx.formula, [*saved[:3], sinks], [grad]), None, None
        trained = sinks if ctx.needs_input_grad[3] else None
        query, key, value, *to_sinks = ctx.tiling.backward(*map(_aligned, (grad, *saved)), trained)
        if copies.gathers:
            order, bounds = copies.repeats
            key, value = (sum_repeats(x, order, bounds, x.new_empty(saved[1].shape)) for x in (key, value))
        return query, key, value, to_sinks[0] if to_sinks else None, None, None


def supports(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float, window: int | None) -> bool:
    if len({(x.dtype, x.shape[2]) for x in (query, key, value)}) > 1:
        return False
    return tiled.supports(layout, [x.shape[1] for x in (query, key, value)], query.shape[2], query.dtype, scale, window)


def attend(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float, window: int | None, sinks: Tensor | None
) -> Tensor:
    settings, made = (query.shape[1], key.shape[1], key.shape[2], scale, window), _TILINGS.setdefault(layout, {})
    if settings not in made:
        made[settings] = tiled.Tiling(replace(layout), *settings)  # an entry that held its own key would never go

    def formula(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        return dense.attend(q, k, v, layout, sinks, scale=scale, window=window, softcap=None, dropout=0.0)

    sinks = None if sinks is None else sinks.contiguous()
    return _Attend.apply(*map(_aligned, (query, key, value)), sinks, made[settings], formula)


def _aligned(x: Tensor) -> Tensor:
    """The tiles fit only if a thread can read 16 bytes at once."""
    return x.contiguous() if x.storage_offset() % 8 == 0 else x.clone(memory_format=torch.contiguous_format)
