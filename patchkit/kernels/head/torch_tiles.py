"""The tile operations in plain torch: the path for devices without Triton, and the readable statement of the maths."""

import torch
from torch import Tensor

from patchkit.kernels.head import layout
from patchkit.kernels.head.layout import Transform, Wanted
from patchkit.kernels.head.objective import Objective


def _logits(tile: Tensor, bias: Tensor | None, transform: Transform) -> Tensor:
    z = (tile.float() if bias is None else tile.float() + bias) * transform.inner
    return z.tanh_().mul_(transform.outer) if transform.capped else z


def summarise(
    tile: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    summary: Tensor,
    transform: Transform,
    wanted: Wanted,
    objective: Objective | None = None,
    upstream: Tensor | None = None,
) -> None:
    """Fill `summary` from a tile that spans the whole vocabulary.

    Given `upstream`, also `differentiate` the tile for it, after changing it to whatever is cheapest. That is only for
    a tile with float32's range, no cap and no objective.
    """
    z = _logits(tile, bias, transform)
    peak, best = z.max(dim=1)
    if wanted.mean_logits:
        summary[:, layout.MEAN_LOGIT] = z.mean(dim=1)
    if wanted.is_top1:
        summary[:, layout.IS_TOP1] = best == targets

    z -= peak[:, None]
    rows = torch.arange(len(z), device=z.device)
    own = z[rows, targets]
    if objective and objective.smoothing:
        gaps = z - own[:, None]
        summary[:, layout.SPREAD] = (gaps if objective.class_weight is None else gaps * objective.class_weight).mean(1)
    mass = z.exp()
    total = mass.sum(dim=1)
    own_mass = mass[rows, targets]
    mass[rows, targets] = 0
    others = mass.sum(dim=1)
    mass[rows, targets] = own_mass
    log_total = torch.where(own == 0, others.log1p(), total.log())

    summary[:, layout.LOGPROB] = own - log_total
    summary[:, layout.PEAK] = peak
    summary[:, layout.LOG_TOTAL] = log_total
    summary[:, layout.MISS] = others / total
    summary[:, layout.LOG_NORM] = peak + log_total
    if wanted.entropy:
        summary[:, layout.ENTROPY] = total.log() - z.clamp_(min=layout.FLOOR).mul_(mass).sum(dim=1) / total
    if wanted.log_sum_sq_probs:
        summary[:, layout.LOG_SUM_SQ] = mass.square_().sum(dim=1).log() - 2 * log_total
    if upstream is not None:
        del z, mass
        differentiate(tile, bias, 0, targets, summary, transform, upstream, None)


def differentiate(
    tile: Tensor,
    bias: Tensor | None,
    first_id: int,
    targets: Tensor,
    summary: Tensor,
    transform: Transform,
    logprob_grad: Tensor,
    entropy_grad: Tensor | None,
    objective: Objective | None = None,
) -> None:
    """Overwrite a tile, whose first column is token `first_id`, with its gradient divided by `transform.slope`."""
    z = _logits(tile, bias, transform)
    log_p = (z - summary[:, layout.PEAK, None]).sub_(summary[:, layout.LOG_TOTAL, None]).clamp_(min=layout.FLOOR)
    p = log_p.exp()
    is_target = torch.arange(first_id, first_id + tile.shape[1], device=tile.device) == targets[:, None]
    grad = torch.where(is_target, summary[:, layout.MISS, None], -p)
    if objective:
        grad.mul_(summary[:, layout.OWN, None]).addcmul_(p, summary[:, layout.SHIFT, None])
    if objective and objective.smoothing:
        even, weights = summary[:, layout.EVEN, None], objective.class_weight
        grad += even if weights is None else even * weights[first_id : first_id + tile.shape[1]]
    grad *= logprob_grad[:, None]
    if entropy_grad is not None:
        grad -= log_p.add_(summary[:, layout.ENTROPY, None]).mul_(p).mul_(entropy_grad[:, None])
    if transform.capped:
        grad *= 1 - (z / transform.outer).square()
    tile.copy_(grad)


def rescale(total: Tensor, factor: Tensor, out: Tensor) -> None:
    """Write each row of a contiguous float32 matrix, times its factor, to `out`."""
    torch.mul(total, factor[:, None], out=out)
