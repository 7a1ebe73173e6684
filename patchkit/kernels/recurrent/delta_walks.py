"""The order in which the delta rule's kernels go through a tree.

One program takes a walk, some segments one after the other. The walks of a stage run side by side in one launch, and
need only the states that earlier stages left.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from patchkit.kernels.attention.layout import Indices
from patchkit.kernels.recurrent.tree import Segments

MOST_LEVELS = 3  # from the roots, that may get a stage each
# Rough costs, in the time of a chunk.
LAUNCH_COST = 8
SEGMENT_COST = 2

Stage = list[list[int]]


class Walks(NamedTuple):
    """An entry of `segments` has:

    0 to 2: the first token, the number of tokens, and the first chunk;
    3 and 4: the end state that it starts from (or NOTHING, or a GIVEN state), and the one that it leaves (or -1);
    5 to 7: where it hands its first state's gradient (or -1), where its children's begin, and how many they are.
    """

    chunks: Indices  # the first token and the number of tokens of each
    segments: Indices  # walk by walk
    stages: list[Indices]  # where each of its walks begins and ends in `segments`
    ends: int  # the states that segments leave, of which the wanted ones come first
    handed: int  # the gradients that they hand to their parents


def plan(segments: Segments, chunk: int) -> Walks:
    bounds, parents, wanted = segments
    lengths, count = np.diff(bounds), len(parents)
    pieces = -(-lengths // chunk)
    first_chunks, owners = pieces.cumsum() - pieces, np.arange(count).repeat(pieces)
    starts = bounds[owners] + (np.arange(len(owners)) - first_chunks[owners]) * chunk
    chunks = np.stack([starts, np.minimum(bounds[owners + 1] - starts, chunk)], 1)

    children = np.flatnonzero(parents >= 0)
    families = np.bincount(parents[children], minlength=count)
    ending = np.concatenate([wanted, np.setdiff1d(parents[children], wanted)])
    ends, handed = np.full(count, -1), np.full(count, -1)
    ends[ending] = np.arange(len(ending))
    handed[children[np.argsort(parents[children], kind="stable")]] = np.arange(len(children))
    sources = np.where(parents < 0, parents, ends[np.maximum(parents, 0)])
    columns = bounds[:-1], lengths, first_chunks, sources, ends, handed, families.cumsum() - families, families

    stages = _stages(parents.tolist(), np.flatnonzero(families).tolist(), (pieces + SEGMENT_COST).tolist())
    walks = [walk for stage in stages for walk in stage]
    edges = np.cumsum([0, *map(len, walks)])
    spans = np.split(np.stack([edges[:-1], edges[1:]], 1), np.cumsum([len(stage) for stage in stages[:-1]], dtype=int))
    return Walks(chunks, np.stack(columns, 1)[np.concatenate(walks)], spans, len(ending), len(children))


def _stages(parents: list[int], inner: list[int], costs: list[int]) -> list[Stage]:
    """The leaves come last. Above them, a root gets a stage of its own if that lets long branches run side by side."""

    def cost(walk: list[int]) -> int:
        return sum(costs[segment] for segment in walk)

    choices, above = [], list[Stage]()
    leaves = [[leaf] for leaf in sorted(set(range(len(parents))).difference(inner))]
    for _ in range(MOST_LEVELS + 1):
        subtrees = _subtrees(parents, inner)
        choices.append([stage for stage in (*above, subtrees, leaves) if stage])
        above.append([walk[:1] for walk in subtrees])
        inner = [segment for walk in subtrees for segment in walk[1:]]
    best = min(choices, key=lambda stages: sum(LAUNCH_COST + max(map(cost, stage)) for stage in stages))
    return [sorted(stage, key=cost, reverse=True) for stage in best]  # so that a launch does not end on a long one


def _subtrees(parents: list[int], members: list[int]) -> Stage:
    tops: dict[int, int] = {}
    walks = defaultdict(list)
    for segment in members:
        tops[segment] = tops.get(parents[segment], segment)
        walks[tops[segment]].append(segment)
    return list(walks.values())
