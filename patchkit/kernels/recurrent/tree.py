"""Packed tokens as a recurrence sees them: each continues from one other, and several may continue from the same."""

import functools
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch

from patchkit.kernels.attention.layout import Indices, Layout

NOTHING = -1  # comes before a row's first token
GIVEN = -2  # `GIVEN - i` stands for state i of the pass before


class Segments(NamedTuple):
    """Runs of tokens with no branch inside. A parent comes before its children."""

    bounds: Indices  # segment i has the tokens from bounds[i] up to bounds[i + 1]
    parents: Indices  # the segment whose last state each starts from, NOTHING or a GIVEN state
    wanted: Indices  # those that the wanted tokens end


@dataclass(frozen=True, eq=False)
class Tree:
    previous: Indices  # for each token: an earlier one, NOTHING or a GIVEN state
    wanted: Indices  # the tokens after which the state is handed on, in rising order
    device: torch.device

    @classmethod
    def of(cls, layout: Layout, wanted: Indices) -> Self:
        """The given states are those after the tokens that `branches` finds, in that order."""
        previous, outside = _previous(layout), branches(layout)
        given = GIVEN - np.searchsorted(outside, previous)
        return cls(np.where(previous < len(previous), previous, given), wanted, layout.device)

    @functools.cached_property
    def segments(self) -> Segments:
        count = len(self.previous)
        jumps = np.flatnonzero((self.previous != np.arange(count) - 1) | (self.previous < 0))
        forks = self.previous[jumps]
        bounds = np.unique(np.concatenate([jumps, forks[forks >= 0] + 1, self.wanted + 1, [count]]))
        before = self.previous[bounds[:-1]]
        parents = np.where(before < 0, before, np.searchsorted(bounds, before, side="right") - 1)
        return Segments(bounds, parents, np.searchsorted(bounds, self.wanted, side="right") - 1)


def branches(layout: Layout) -> Indices:
    """The tokens of the pass before from which sequences go on, in rising order."""
    previous = _previous(layout)
    return np.unique(previous[previous >= len(previous)])


def _previous(layout: Layout) -> Indices:
    """A sequence's own tokens must be the last of its keys."""
    counts = np.array(layout.query_counts)
    previous = np.arange(counts.sum()) - 1
    firsts = [keys[-n - 1] if len(keys) > n else NOTHING for n, keys in zip(counts, layout.keys, strict=True)]
    previous[counts.cumsum() - counts] = firsts
    return previous
