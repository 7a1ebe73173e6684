"""When a backward pass may leave autograd out of adding up gradients, which it does with one launch for each."""

from collections.abc import Sequence

import torch
from torch import Tensor


def running_totals(parameters: Sequence[Tensor]) -> list[Tensor] | None:
    """Their `.grad`s, if nothing but an addition to those would come of returning gradients. Call it in backward."""
    if torch.is_grad_enabled() or not torch.autograd._is_checkpoint_valid():  # as under `autograd.grad`
        return None
    if torch.distributed.is_available() and torch.distributed.is_initialized():  # DDP's hooks cannot be seen
        return None
    trained = [p for p in parameters if p.is_leaf and p.requires_grad]  # one may have been frozen since forward
    totals = [p.grad for p in trained if not (p._backward_hooks or p._post_accumulate_grad_hooks)]
    found = {id(total): total for total in totals if type(total) is Tensor and not total.is_sparse}
    return list(found.values()) if len(found) == len(parameters) else None
