"""What to run for a batch, as plain data."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

IGNORED = -100


def next_tokens(labels: Tensor) -> Tensor:
    """The target of each position: the label one to its right, and nothing for the last."""
    return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


@dataclass(frozen=True)
class Plan:
    """Scored token i is read from hidden state `sources[i]`, and its results belong at `destinations[i]`.

    Both index flattened positions: `sources` in the batch that the layers run, and `destinations` in the trainer's.
    """

    inputs: dict[str, Any]  # for the model's forward
    sources: Tensor
    targets: Tensor
    destinations: Tensor


def plan_batch(inputs: dict[str, Any], targets: Tensor, vocabulary: int) -> Plan:
    """Run the batch as it stands, and project only the positions that have a target. Waits for the device once."""
    flat = targets.flatten().cpu().long()
    positions = (flat != IGNORED).nonzero().squeeze(1)
    ids = flat[positions]
    if len(invalid := ids[(ids < 0) | (ids >= vocabulary)]):
        raise ValueError(
            f"labels must be in [0, {vocabulary}), the head's vocabulary, or {IGNORED}; one is {invalid[0]}"
        )
    positions, ids = torch.stack([positions, ids]).to(targets.device)
    return Plan(inputs, positions, ids, positions)
