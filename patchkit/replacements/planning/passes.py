"""What to run for a batch, as plain data, and the plan that leaves rows padded."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from patchkit.kernels.attention import Layout
from patchkit.kernels.attention.layout import Indices, to_device

IGNORED = -100
PER_TOKEN = ("input_ids", "attention_mask", "position_ids")


def next_tokens(labels: Tensor) -> Tensor:
    """The target of each position: the label one to its right, and nothing for the last."""
    return torch.nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


@dataclass(frozen=True)
class Batch:
    """The host's copy of a batch. The arrays are [rows, columns], but for `idle`."""

    targets: Indices
    idle: NDArray[np.bool_]  # for each row: it needs no backward pass
    device: torch.device
    input_ids: Indices | None = None
    attention_mask: Indices | None = None
    position_ids: Indices | None = None

    @classmethod
    def read(cls, inputs: dict[str, Any], targets: Tensor, idle: Tensor | None, vocabulary: int) -> "Batch":
        """Waits for the device, once. Of `inputs` it takes those of `PER_TOKEN`."""
        given = {name: inputs[name] for name in PER_TOKEN if inputs.get(name) is not None}
        marks = torch.zeros_like(targets[:, 0]) if idle is None else idle
        planes = [plane.to(targets.device).long().expand_as(targets) for plane in (marks[:, None], *given.values())]
        labels, marked, *rest = torch.stack([targets.long(), *planes]).cpu().numpy()
        if len(invalid := labels[(labels != IGNORED) & ((labels < 0) | (labels >= vocabulary))]):
            raise ValueError(
                f"labels must be in [0, {vocabulary}), the head's vocabulary, or {IGNORED}; one is {invalid[0]}"
            )
        return cls(labels, marked[:, 0] != 0, targets.device, **dict(zip(given, rest, strict=True)))


@dataclass(frozen=True)
class Pass:
    """One call of the model. Scored token i is read from hidden state `sources[i]`, and belongs at `destinations[i]`.

    Both index flattened positions: `sources` in what the layers run, and `destinations` in the trainer's batch.
    """

    inputs: dict[str, Any]  # for the model's forward
    tokens: int  # how many positions the layers run
    idle: bool  # no backward pass follows, even if gradients are on
    sources: Tensor
    targets: Tensor
    destinations: Tensor
    layout: Layout | None = None  # None while the rows are padded
    lent: Tensor | None = None  # the tokens whose keys and values the next pass also attends to
    origins: Tensor | None = None  # if asked for: the token that stands for each position of the trainer's batch

    def padded(self, states: Tensor, shape: torch.Size) -> Tensor:
        """The scored tokens' states, [tokens, size], in a batch of that shape, with zeros elsewhere."""
        zeros = states.new_zeros(shape.numel(), states.shape[1])
        return zeros.index_copy_(0, self.destinations, states).unflatten(0, shape)


def padded_passes(batch: Batch, inputs: dict[str, Any]) -> list[Pass]:
    """Run the rows as they stand, the idle ones apart, and project only the positions that have a target."""
    width, passes = batch.targets.shape[1], []
    for idle in False, True:
        if len(rows := np.flatnonzero(batch.idle == idle)):
            targets = batch.targets[rows].ravel()
            sources = np.flatnonzero(targets != IGNORED)
            destinations = rows[sources // width] * width + sources % width
            chosen, starts, ids, ends = to_device([rows, sources, targets[sources], destinations], batch.device)
            own = inputs if len(rows) == len(batch.idle) else _select_rows(inputs, chosen, len(batch.idle))
            passes.append(Pass(own, targets.size, idle, starts, ids, ends))
    return passes


def _select_rows(inputs: dict[str, Any], rows: Tensor, count: int) -> dict[str, Any]:
    given = {name: value for name in PER_TOKEN if (value := inputs.get(name)) is not None}
    return inputs | {name: value.expand(count, -1)[rows] for name, value in given.items()}
