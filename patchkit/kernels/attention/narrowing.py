"""A layout with fewer queries, over the same keys."""

from dataclasses import replace

import numpy as np

from patchkit.kernels.attention.layout import Indices, Layout


def narrowed(layout: Layout, wanted: Indices) -> tuple[Layout, Indices]:
    """Each sequence keeps its queries from the first that is `wanted` to the last, which the fast kernels can take.

    If that last is in a block, it keeps the rest of the block too. `wanted` rises. The new layout numbers the kept
    queries first. The second result has, in the new order, the old numbers of all that were queries; the tokens after
    those keep theirs.
    """
    bounds = np.cumsum([0, *layout.query_counts])
    cuts = wanted.searchsorted(bounds)
    spans, keys = [], []
    for seen, start, stop in zip(layout.keys, cuts, cuts[1:], strict=False):
        if start < stop:
            last = wanted[stop - 1]
            spans.append(span := np.arange(wanted[start], last + layout.margins[1, last] + 1))
            keys.append(seen[layout.columns[seen] <= layout.columns[span].max()])
    is_later = np.ones(len(layout.columns), bool)
    is_later[np.concatenate(spans)] = False
    order = is_later.argsort(kind="stable")
    places = order.argsort()
    keys, blocks = [places[each] for each in keys], None if layout.blocks is None else layout.blocks[order]
    narrow = replace(layout, query_counts=[*map(len, spans)], keys=keys, columns=layout.columns[order], blocks=blocks)
    return narrow, order[: bounds[-1]]
