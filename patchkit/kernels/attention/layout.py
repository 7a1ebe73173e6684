"""Which keys each packed query sees, and the same as the index tensors that each implementation needs."""

import enum
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]


def to_device(arrays: Sequence[Indices], device: torch.device, dtype: torch.dtype = torch.int64) -> list[Tensor]:
    """The arrays as tensors, in one copy that does not wait for the device."""
    joined = torch.from_numpy(np.concatenate([array.ravel() for array in arrays])).to(dtype)
    joined = joined.pin_memory() if device.type == "cuda" else joined  # or all but a small copy would wait
    pieces = joined.to(device, non_blocking=True).split([array.size for array in arrays])
    return [piece.view(array.shape) for piece, array in zip(pieces, arrays, strict=True)]


class TwoWay(enum.Enum):
    """Whether a layer lets a query see the later tokens of its block, and so what it does with the earlier ones."""

    NEVER = enum.auto()
    WITHIN_WINDOW = enum.auto()  # window and (causal or block)
    BEYOND_WINDOW = enum.auto()  # (window and causal) or block


class Varlen(NamedTuple):
    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int
    keys: Tensor | None  # every sequence's keys, end to end; None if the tokens already lie so


class Bucket(NamedTuple):
    """Sequences of like size, each filled out by repeating its last token."""

    queries: Tensor  # [sequences, queries]
    keys: Tensor  # [sequences, keys]
    query_columns: Tensor
    key_columns: Tensor  # a repeat's lies beyond every query
    firsts: Tensor  # a query sees from this column on, however narrow the window
    lasts: Tensor  # and up to this one
    host_columns: Sequence[Indices]  # those four
    is_triangle: bool  # each sequence's keys are its queries, and none sees a later one

    def runs(self, most: int, window: int | None) -> Iterator[tuple[slice, slice]]:
        """Even runs of at most that many queries, each with the run of keys that any of them sees.

        The last come first. They see most, so the others fit in the memory that they leave.
        """
        queries, keys, firsts, lasts = self.host_columns
        count = -(-queries.shape[1] // most)
        for index in reversed(range(count)):
            start, stop = index * queries.shape[1] // count, (index + 1) * queries.shape[1] // count
            lows = keys[:, 0] if window is None else np.minimum(queries[:, start] - window + 1, firsts[:, start])
            first, last = min(map(np.searchsorted, keys, lows)), max(map(np.searchsorted, keys, lasts[:, stop - 1] + 1))
            yield slice(start, stop), slice(int(first), int(last))


@dataclass(frozen=True, eq=False)
class Layout:
    """Sequence i owns the next `query_counts[i]` tokens, and looks at the tokens `keys[i]`, in the order of the text.

    A query sees those of its sequence's keys whose column is not beyond its own; there must be one. Windows are
    measured in columns too. Tokens after the last query serve as keys alone.

    With `blocks`, a query also sees the rest of its block. That has no gaps, and from the query on it lies among the
    sequence's own tokens.
    """

    query_counts: list[int]
    keys: list[Indices]
    columns: Indices  # for each token
    device: torch.device
    blocks: Indices | None = None  # [tokens, 2]: the first and last column of its image, or else its own column twice
    widens_windows: bool = False  # to the start of a query's block

    @functools.cached_property
    def is_two_way(self) -> bool:
        """Whether any query is in a block."""
        return self.blocks is not None and bool(np.diff(self.blocks[: sum(self.query_counts)]).any())

    def under(self, two_way: TwoWay) -> "Layout":
        """As a layer with such a mask attends."""
        return self._variants.get(two_way, self) if self.is_two_way else self

    @functools.cached_property
    def _variants(self) -> dict[TwoWay, "Layout"]:
        return {TwoWay.NEVER: replace(self, blocks=None), TwoWay.BEYOND_WINDOW: replace(self, widens_windows=True)}

    @functools.cached_property
    def margins(self) -> Indices:
        """[2, tokens]: how many tokens of its block lie before each, and how many after it."""
        return np.zeros((2, len(self.columns)), np.int64) if self.blocks is None else abs(self.blocks.T - self.columns)

    def overhangs(self, window: int | None) -> Indices:
        """As `margins`, but only those that a window would hide from the token, or hide it from, and does not."""
        return (self.margins + 1 - window).clip(min=0) if window and self.widens_windows else 0 * self.margins

    @functools.cached_property
    def _queries(self) -> list[Indices]:
        return np.split(np.arange(sum(self.query_counts)), np.cumsum(self.query_counts[:-1], dtype=np.int64))

    def goes_by_index(self, window: int | None) -> bool:
        """Whether a kernel can tell what a query sees without its column."""
        return self._queries_come_last and (window is None or self._gapless)

    @functools.cached_property
    def _queries_come_last(self) -> bool:
        last = [keys[-count:] for count, keys in zip(self.query_counts, self.keys, strict=True)]
        return np.array_equal(np.concatenate(last), np.arange(sum(self.query_counts)))

    @functools.cached_property
    def _gapless(self) -> bool:
        return all(self.columns[keys[-1]] - self.columns[keys[0]] == len(keys) - 1 for keys in self.keys)

    @functools.cached_property
    def longest_reach(self) -> int:
        """The most columns that lie between a query and the nearest key that it sees. 0 if each sees itself."""
        reach = 0
        for own, keys in zip(self._queries, self.keys, strict=True):
            queries, seen = self.columns[own], self.columns[keys]
            reach = max(reach, int((queries - seen[np.searchsorted(seen, queries, side="right") - 1]).max()))
        return reach

    @functools.cached_property
    def gathers(self) -> bool:
        """Whether the sequences' keys, end to end, are anything but the tokens as they lie."""
        return not np.array_equal(np.concatenate(self.keys), np.arange(len(self.columns)))

    @functools.cached_property
    def varlen(self) -> Varlen:
        key_counts, keys = [len(keys) for keys in self.keys], np.concatenate(self.keys)
        bounds = [np.cumsum([0, *counts]) for counts in (self.query_counts, key_counts)]
        query_bounds, key_bounds, index = to_device([*bounds, keys], self.device, torch.int32)
        return Varlen(
            query_bounds, key_bounds, max(self.query_counts), max(key_counts), index if self.gathers else None
        )

    @functools.cached_property
    def repeats(self) -> list[Tensor]:
        """The places among all the sequences' keys, token by token, and where each token's begin."""
        keys = np.concatenate(self.keys)
        bounds = np.append(0, np.bincount(keys, minlength=len(self.columns)).cumsum())
        return to_device([keys.argsort(kind="stable"), bounds], self.device)

    @functools.cached_property
    def buckets(self) -> tuple[list[Bucket], Tensor]:
        """Sequences whose sizes are within a factor of two, and where each token is among the buckets' queries."""
        classes = defaultdict(list)
        for own, keys in zip(self._queries, self.keys, strict=True):
            classes[len(own).bit_length(), len(keys).bit_length()].append((own, keys))
        arrays, on_host, places, start = [], [], np.empty(sum(self.query_counts), np.int64), 0
        for members in classes.values():
            (queries, real_queries), (keys, real_keys) = map(_stacked, zip(*members, strict=True))
            own, (before, after) = self.columns[queries], self.margins[:, queries]
            others = np.where(real_keys, self.columns[keys], self.columns.max() + 1)
            columns = own, others, own - before * self.widens_windows, own + after
            arrays += [queries, keys, *columns]
            on_host.append((columns, np.array_equal(queries, keys) and not after.any()))
            places[queries[real_queries]] = start + np.flatnonzero(real_queries)
            start += queries.size
        *tensors, order = to_device([*arrays, places], self.device)
        return [Bucket._make((*tensors[6 * i : 6 * i + 6], *rest)) for i, rest in enumerate(on_host)], order


def _stacked(rows: Sequence[Indices]) -> tuple[Indices, NDArray[np.bool_]]:
    """The rows at one length, and which entries are their own."""
    slots = np.arange(max(map(len, rows)))
    return np.stack([row.take(slots, mode="clip") for row in rows]), np.stack([slots < len(row) for row in rows])
