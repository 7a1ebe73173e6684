"""A training loop of your own, which knows nothing of patchkit."""

import torch
from torch import Tensor, nn


def sequence_loss(head: nn.Linear, hidden: Tensor, targets: Tensor) -> Tensor:
    logits = head(hidden)
    logprobs = torch.log_softmax(logits, dim=-1).gather(-1, targets[..., None]).squeeze(-1)
    return -logprobs.sum(dim=-1).mean()
