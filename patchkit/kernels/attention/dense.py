"""Masked attention on batches of sequences of like size, so that the cost follows each sequence's own length."""

import torch
from torch import Tensor
from torch.nn import functional

from patchkit.kernels.attention.gather import gather
from patchkit.kernels.attention.layout import Layout


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: Layout,
    scale: float,
    window: int | None,
    softcap: float | None,
    dropout: float,
) -> Tensor:
    buckets, places = layout.buckets
    groups, outputs = query.shape[1] // key.shape[1], []
    for bucket in buckets:
        distance = bucket.query_columns[:, None, :, None] - bucket.key_columns[:, None, None, :]
        visible = distance >= 0 if window is None else (distance >= 0) & (distance < window)
        q = gather(query, bucket.queries).transpose(1, 2)
        k, v = (gather(x, bucket.keys).transpose(1, 2).repeat_interleave(groups, dim=1) for x in (key, value))
        if softcap is None:
            mixed = functional.scaled_dot_product_attention(q, k, v, visible, dropout, scale=scale)
        else:
            scores = (q @ k.mT * (scale / softcap)).tanh() * softcap
            weights = scores.masked_fill(~visible, -torch.inf).softmax(-1, torch.float32).to(v.dtype)
            mixed = functional.dropout(weights, dropout) @ v
        outputs.append(mixed.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, places)
