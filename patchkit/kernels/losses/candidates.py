"""Log-probs among the candidates that a top-k or top-p sampler could draw, without a logit for every token at once."""

from typing import Any

import torch
from torch import Tensor

from patchkit.kernels.backend import autocast_dtype
from patchkit.kernels.head.products import Sums, Workspace, blocks, unit_of
from patchkit.kernels.losses.projection import Projection
from patchkit.kernels.second_order import first_order_only

_NEVER = -1e30  # minus infinity would make NaN of the gradient where the target is the only candidate


def candidate_logprobs(model: Projection, targets: Tensor, candidates: Tensor, temperature: float) -> Tensor:
    """Of `targets`, [N], under a softmax over themselves and `candidates`: [N, K] ids, padded with -1."""
    others = candidates.sort(dim=1).values
    counts = (others >= 0) & (others != targets[:, None])
    counts[:, 1:] &= others[:, 1:] != others[:, :-1]
    ids = torch.cat([targets[:, None], others.clamp(min=0)], dim=1)
    device = model.hidden.device.type
    dtype = autocast_dtype(device) or model.weight.dtype
    with torch.autocast(device, enabled=False):
        products = _Chosen.apply(model.hidden, model.weight, ids, dtype)
        biased = products if model.bias is None else products + model.bias.float()[ids]
        logits = model._replace(bias=None).logits(biased) / temperature
        rest = logits[:, 1:].masked_fill(~counts, _NEVER).logsumexp(dim=1)
        return -torch.nn.functional.softplus(rest - logits[:, 0])


class _Chosen(torch.autograd.Function):
    """(hidden @ weight.T).gather(1, ids), in float32, from products in `dtype`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, ids: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(hidden, weight, ids)
        ctx.dtype = dtype
        chosen = hidden.new_empty(ids.shape, dtype=torch.float32)
        space, matrix = Workspace(hidden, len(weight), dtype), weight.to(dtype)
        for rows in blocks(len(hidden), space.rows):
            chosen[rows] = space.project(hidden[rows].to(dtype), matrix).gather(1, ids[rows])
        return chosen

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, ids = ctx.saved_tensors
        sums = Sums.like(hidden, weight, None, (*ctx.needs_input_grad[:2], False))
        space, matrix = Workspace(hidden, len(weight), ctx.dtype), weight.to(ctx.dtype)
        unit = unit_of(grad.flatten(), grad.new_zeros(1))
        with torch.autocast(hidden.device.type, enabled=False), torch.cuda.device_of(hidden):
            for rows in blocks(len(hidden), space.rows):
                tile = space.held(0, len(ids[rows]), len(weight)).zero_()
                tile.scatter_add_(1, ids[rows], (grad[rows] / unit).to(ctx.dtype))  # an id's repeats bring zeros
                sums.add(tile, hidden[rows].to(ctx.dtype), matrix, rows)
            return *sums.times(unit, hidden, weight, weight)[:2], None, None
