"""The row operations in plain torch: the head's tile operations, on a few rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from patchkit.kernels.head import layout, products, torch_tiles
from patchkit.kernels.losses.rows import Scoring, Upstream


def _tiles(targets: Tensor, width: int) -> Iterator[tuple[int, slice]]:
    height = max(1, products.TILE_BYTES["torch"] // (4 * width))
    return ((row, span) for row in range(len(targets)) for span in products.blocks(targets.shape[1], height))


def summarise(logits: Tensor, targets: Tensor, mask: Tensor | None, scoring: Scoring) -> Tensor:
    """An id outside the vocabulary gets a summary of NaN."""
    summary = logits.new_zeros(*targets.shape, layout.COLUMNS, dtype=torch.float32)
    ids = targets.long().clamp(0, logits.shape[2] - 1)
    for at in _tiles(targets, logits.shape[2]):
        torch_tiles.summarise(
            logits[at], None, ids[at], summary[at], scoring.transform, scoring.wanted, scoring.objective
        )
    summary.masked_fill_((ids != targets)[..., None], torch.nan)[..., layout.SCORED] = 1
    if mask is not None:
        summary.masked_fill_((mask == 0).view(*targets.shape, 1), 0)
    if scoring.ignore_index is not None:
        summary.masked_fill_((targets == scoring.ignore_index)[..., None], 0)
    return summary


def differentiate(
    logits: Tensor, targets: Tensor, summary: Tensor, scoring: Scoring, upstream: Upstream, out: Tensor
) -> None:
    """Write the gradient to `out`, which may be `logits`."""
    logprob_grad, entropy_grad, factor = upstream
    if logprob_grad is None:
        logprob_grad = summary.new_ones(targets.shape)
    logprob_grad = (logprob_grad if factor is None else logprob_grad * factor).reshape(targets.shape)
    entropy_grad = None if entropy_grad is None else entropy_grad.reshape(targets.shape)
    for at in _tiles(targets, logits.shape[2]):
        tile = logits[at].to(torch.float32, copy=True)
        grads = logprob_grad[at], None if entropy_grad is None else entropy_grad[at]
        torch_tiles.differentiate(tile, None, 0, targets[at], summary[at], scoring.transform, *grads, scoring.objective)
        out[at] = tile.mul_(scoring.transform.slope).masked_fill_(summary[at][:, layout.SCORED, None] == 0, 0)
    out[:, targets.shape[1] :] = 0
