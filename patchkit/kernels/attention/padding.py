"""Attention for a pass that also runs its padding. Those tokens come last, and are queries but never keys."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchkit.kernels.attention import flash, packed_attention
from patchkit.kernels.attention.gather import gather
from patchkit.kernels.attention.layout import Indices, Layout, to_device
from patchkit.kernels.backend import autocast_dtype


class _Seeing(NamedTuple):
    """The padding tokens that see any key."""

    places: Tensor  # among the padding
    layout: Layout  # of them, and after them the real tokens
    sees_whole_rows: bool


@dataclass(eq=False)
class Padding:
    """A padding token sees the real tokens before it in its row. If it sees none, its attention gives zeros."""

    real: Layout
    keys: Sequence[Indices]  # for each row: its real tokens
    columns: Sequence[Indices]  # for each row: those of its padding
    _by_window: dict[int | None, _Seeing | None] = field(default_factory=dict)

    @property
    def first(self) -> int:
        """Its first token."""
        return len(self.real.columns)

    def sees(self, window: int | None) -> list[Indices]:
        """For each row, which of its padding sees a key."""
        found = []
        for keys, own in zip(self.keys, self.columns, strict=True):
            seen = self.real.columns[keys]
            before = seen.searchsorted(own)
            found.append(np.flatnonzero(before > (seen.searchsorted(own - window, "right") if window else 0)))
        return found

    def _seeing(self, window: int | None) -> _Seeing | None:
        starts = np.cumsum([0, *map(len, self.columns)])
        rows = [(row, own) for row, own in enumerate(self.sees(window)) if len(own)]
        if not rows:
            return None
        (places,) = to_device([np.concatenate([starts[row] + own for row, own in rows])], self.real.device)
        keys, columns = [self.keys[row] for row, _ in rows], [self.columns[row][own] for row, own in rows]
        ends = [(self.real.columns[seen[[0, -1]]], own) for seen, own in zip(keys, columns, strict=True)]
        is_whole = all(last < own[0] and not (window and own[-1] - first >= window) for (first, last), own in ends)
        every_column = np.concatenate([*columns, self.real.columns])
        layout = Layout([*map(len, columns)], [each + len(places) for each in keys], every_column, self.real.device)
        return _Seeing(places, layout, is_whole)

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float | None,
        window: int | None,
        softcap: float | None,
        dropout: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """As `packed_attention`, for the padding's queries and the real tokens' keys and values."""
        if dtype := autocast_dtype(query.device.type):
            query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        if window not in self._by_window:
            self._by_window[window] = self._seeing(window)
        zeros = value.new_zeros(*query.shape[:2], value.shape[2])
        if (seeing := self._by_window[window]) is None:
            return zeros
        query, count = query.index_select(0, seeing.places), len(seeing.places)
        is_plain = seeing.sees_whole_rows and softcap is None and sinks is None
        if is_plain and flash.supports(query, key, value, self.real, None, dropout):
            query_bounds, key_bounds, most_queries, most_keys, keys = seeing.layout.varlen
            assert keys is not None
            key, value = (gather(x, keys - count) for x in (key, value))
            sizes = query_bounds, key_bounds, max(most_queries, 2), most_keys  # for one query, it regroups the heads
            mixed = torch.ops.aten._flash_attention_forward(
                query, key, value, *sizes, dropout, False, False, scale=scale
            )[0]
        else:
            key, value = (torch.cat([x.new_zeros(count, *x.shape[1:]), x]) for x in (key, value))
            mixed, _ = packed_attention(
                query,
                key,
                value,
                seeing.layout,
                scale=scale,
                window=window,
                softcap=softcap,
                dropout=dropout,
                sinks=sinks,
            )
        return zeros.index_copy_(0, seeing.places, mixed)
