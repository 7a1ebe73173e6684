"""Torch's variable-length flash attention, with each sequence's shared keys copied in front of its own."""

import torch
from torch import Tensor

from patchkit.kernels import card
from patchkit.kernels.attention.gather import gather
from patchkit.kernels.attention.layout import Layout


def is_aligned(x: Tensor) -> bool:
    """The kernel reads 8 elements at a time, and torch does not check that it can."""
    tokens, heads, _ = x.stride()
    return (x.storage_offset() | tokens | heads) % 8 == 0


def supports(query: Tensor, key: Tensor, value: Tensor, layout: Layout, window: int | None, dropout: float) -> bool:
    if not card.describe(query.device).is_cuda_from(8) or query.shape[-1] % 8:
        return False
    if layout.is_two_way or not layout.goes_by_index(window):
        return False
    if not (is_aligned(query) and is_aligned(key) and is_aligned(value)):
        return False
    q, k, v = (tensor.transpose(0, 1).unsqueeze(0) for tensor in (query, key, value))
    return torch.backends.cuda.can_use_flash_attention(
        torch.backends.cuda.SDPAParams(q, k, v, None, dropout, False, True)
    )


def reach(window: int | None) -> dict[str, int]:
    return {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}


def attend(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float, window: int | None, dropout: float
) -> Tensor:
    *sizes, keys = layout.varlen
    if keys is not None:
        key, value = gather(key, keys), gather(value, keys)
    # With fewer queries than keys, this kernel's causal mask lines up the last query with the last key.
    outputs = torch.ops.aten._flash_attention_forward(
        query, key, value, *sizes, dropout, True, False, scale=scale, **reach(window)
    )
    return outputs[0]
