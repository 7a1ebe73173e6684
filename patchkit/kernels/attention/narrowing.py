"""A layout with fewer queries, over the same keys."""

import numpy as np

from patchkit.kernels.attention.layout import Indices, Layout


def narrowed(layout: Layout, wanted: Indices) -> tuple[Layout, Indices]:
    """Each sequence keeps its queries from the first that is `wanted` to the last, which the fast kernels can take.

    `wanted` rises. The new layout numbers the kept queries first. The second result has, in the new order, the old
    numbers of all that were queries; the tokens after those keep theirs.
    """
    bounds = np.cumsum([0, *layout.query_counts])
    cuts = wanted.searchsorted(bounds)
    spans, keys = [], []
    for seen, start, stop in zip(layout.keys, cuts, cuts[1:], strict=False):
        if start < stop:
            spans.append(span := np.arange(wanted[start], wanted[stop - 1] + 1))
            keys.append(seen[layout.columns[seen] <= layout.columns[span].max()])
    is_later = np.ones(len(layout.columns), bool)
    is_later[np.concatenate(spans)] = False
    order = is_later.argsort(kind="stable")
    places = order.argsort()
    narrow = Layout([*map(len, spans)], [places[each] for each in keys], layout.columns[order], layout.device)
    return narrow, order[: bounds[-1]]
