"""Causal attention over packed sequences, which may share their first tokens.

`flash` is torch's variable-length kernel. `dense` takes whatever that cannot: a CPU, a T4, ROCm, float32, a softcap,
odd masks. `by_hand` serves the fused layer, and runs `tiled`, in Triton, on the GPUs that `configurations` covers.
Sinks, two-way blocks and heads too wide for `flash` get `tiled` here too. `sums` adds up the gradients of shared keys.
"""

import torch
from torch import Tensor

from patchkit.kernels.attention import dense, flash
from patchkit.kernels.attention.layout import Layout
from patchkit.kernels.backend import autocast_dtype, backend_for, imported

__all__ = ["Layout", "packed_attention"]


def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
) -> tuple[Tensor, str]:
    """The attended values, [queries, heads, size], and the name of the implementation that ran.

    Args:
        query: [queries, heads, size].
        key: [tokens, key heads, size]. Consecutive query heads share a key head.
        value: As `key`.
        layout: Which keys each query sees.
        scale: Multiplies the scores. By default, 1 / sqrt(size).
        window: A query looks back over only this many columns, its own included.
        softcap: c in c * tanh(scores / c).
        dropout: The chance that an attention weight is dropped.
        sinks: [heads]. One more score in each query's softmax, with no value. It is neither scaled nor capped.
    """
    if dtype := autocast_dtype(query.device.type):
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if softcap is None and sinks is None and flash.supports(query, key, value, layout, window, dropout):
        return flash.attend(query, key, value, layout, scale, window, dropout), "flash"
    is_beyond_flash = sinks is not None or layout.is_two_way or query.shape[-1] > 128
    if softcap is None and not dropout and is_beyond_flash and backend_for(query.device.type) == "triton":
        tiled = imported("patchkit.kernels.attention.tiled_autograd")
        if tiled.supports(query, key, value, layout, scale, window):
            return tiled.attend(query, key, value, layout, scale, window, sinks), "Triton"
    # A CPU's 16-bit kernels round differently in each bucket, which would keep a policy ratio from starting at 1.
    q, k, v = (x.float() if x.is_cpu and x.itemsize == 2 else x for x in (query, key, value))
    with torch.autocast(query.device.type, enabled=False):
        mixed = dense.attend(q, k, v, layout, sinks, scale=scale, window=window, softcap=softcap, dropout=dropout)
    return mixed.to(value.dtype), "dense"
