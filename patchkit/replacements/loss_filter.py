"""transformers' filter of a loss that is not finite, without its wait for the device."""

import torch
from torch import Tensor


def finite_or(loss: Tensor, other: Tensor) -> Tensor:
    """Chosen on the device, so that the host goes on to the next micro-batch while this one's backward pass runs."""
    return torch.where(loss.isfinite(), loss, other)
