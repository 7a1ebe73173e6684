"""Which earlier inputs a short convolution reads at each packed token, and the same the other way round."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchkit.kernels.attention.layout import to_device
from patchkit.kernels.recurrent.tree import GIVEN, NOTHING, Tree


class Reach(NamedTuple):
    """An input is a token, NOTHING, or `GIVEN - i` for line i of the given states, laid end to end.

    A token is far from one that it reads if others lie between them in the pass. The one that is read is then a fork.
    """

    sources: Tensor  # [tokens, taps - 1]: the inputs before each token, oldest first
    ends: Tensor  # [wanted, taps - 1]: the last inputs up to each wanted token
    forks: Tensor  # each token's number as a fork, or NOTHING
    bounds: Tensor  # fork i has the readers from bounds[i] up to bounds[i + 1]
    readers: Tensor  # each is a place in `sources`, as if that were flat


def reach_of(tree: Tree, taps: int) -> Reach:
    tokens, back = np.arange(len(tree.previous)), taps - 1
    last = np.where(tree.previous <= GIVEN, GIVEN - (GIVEN - tree.previous + 1) * back + 1, tree.previous)
    columns = [last]
    while len(columns) < back:
        later = columns[0]
        columns.insert(0, np.where(later >= 0, last[later.clip(0)], np.minimum(later + 1, NOTHING)))
    sources = np.column_stack(columns)
    readers = np.flatnonzero((sources >= 0) & (sources != tokens[:, None] - np.arange(back, 0, -1)))
    readers = readers[np.argsort(sources.ravel()[readers], kind="stable")]
    read, starts = np.unique(sources.ravel()[readers], return_index=True)
    forks = np.full_like(tokens, NOTHING)
    forks[read] = np.arange(len(read))
    ends = np.column_stack([sources[tree.wanted, 1:], tree.wanted])
    return Reach(*to_device([sources, ends, forks, np.append(starts, len(readers)), readers], tree.device, torch.int32))
