"""A step's attention in plain torch, for any device, and for dropout."""

import torch
from torch import Tensor

from patchkit.kernels.decode.cache import PAGE, LayerCache, Rows


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer: LayerCache,
    rows: Rows,
    scale: float,
    softcap: float | None,
    dropout: float,
    sinks: Tensor | None = None,
) -> Tensor:
    """Stores `k` and `v`, and attends. All are [rows, heads, size]. Every one of the rows must have a slot."""
    cache, (count, heads, size), (places, tokens, distances) = rows.cache, k.shape, rows.padded
    step, last = cache.step, cache.step // PAGE
    slots = cache.slots[layer.first_page(step) : last + 1, rows.rows].long()
    layer.pages[last][slots[-1], :, step % PAGE] = torch.cat([k, v], -1).to(layer.keys.dtype)
    numbered = enumerate(slots, layer.first_page(step))
    own = torch.cat([layer.pages[page][:, :, : step + 1 - page * PAGE].index_select(0, at) for page, at in numbered], 2)
    if layer.window is not None:
        own, reach = own[:, :, -layer.window :], max(tokens.shape[1] - max(layer.window - step - 1, 0), 0)
        tokens, distances = tokens[:, reach:], distances[:, reach:]

    def by_group(x: Tensor) -> Tensor:
        """[rows, heads, shared heads, n] as [groups, heads, rows * shared heads, n]"""
        spread = x.new_zeros(len(tokens) * rows.largest_group, *x.shape[1:]).index_copy_(0, places, x)
        return spread.unflatten(0, (len(tokens), -1)).transpose(1, 2).flatten(2, 3)

    def by_row(x: Tensor) -> Tensor:
        return x.unflatten(2, (rows.largest_group, -1)).transpose(1, 2).flatten(0, 1).index_select(0, places)

    with torch.autocast(q.device.type, enabled=False):
        q, own = q.float().unflatten(1, (heads, -1)) * scale, own.float()
        keys, values = (x[tokens].float().transpose(1, 2) for x in (layer.keys, layer.values))
        scores = [by_group(q) @ keys.mT, q @ own[..., :size].mT]
        if softcap is not None:
            scores = [(each / softcap).tanh() * softcap for each in scores]
        shared = by_row(scores[0].masked_fill(distances[:, None, None] == 0, -torch.inf))
        pieces = [shared, scores[1]]
        if sinks is not None:
            pieces.append(sinks.float().view(heads, -1, 1).expand(count, -1, -1, -1))
        weights = torch.dropout(torch.cat(pieces, -1).softmax(-1), dropout, train=dropout > 0)
        of_prompt, of_own, *_ = weights.split([each.shape[-1] for each in pieces], -1)
        mixed = by_row(by_group(of_prompt) @ values) + of_own @ own[..., size:]
    return mixed.view(count, -1, v.shape[2]).to(v.dtype)
