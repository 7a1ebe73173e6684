"""The keys and values of rows that decode in step. A group's prompt is stored once, and own tokens a page at a time."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from patchkit.kernels.attention.layout import Indices, to_device

PAGE = 64  # steps


@dataclass(eq=False)
class LayerCache:
    keys: Tensor  # the prompts', [tokens, heads, size]
    values: Tensor
    addresses: Tensor  # of its pages
    pages: dict[int, Tensor] = field(default_factory=dict)  # [slots, heads, steps, key size + value size]
    window: int | None = None  # as of its last use

    def first_page(self, step: int) -> int:
        return 0 if self.window is None else max(step + 1 - self.window, 0) // PAGE


class Ends(tuple[Tensor, ...]):
    """A recurrent layer's state after some tokens. Each tensor's first dimension counts those."""


class RowStates:
    """A recurrent layer's `tensors`, which each step changes in place. A row's place in them is in `Cache.homes`."""

    def __init__(self, ends: Ends, groups: Tensor) -> None:
        self._ends, self._groups = ends, groups
        self.reset()

    def reset(self) -> None:
        """Each row gets its own copy of its prompt's."""
        self.tensors: Sequence[Tensor] = ()  # freed first
        self.tensors = [each.index_select(0, self._groups) for each in self._ends]


class Cache:
    """`states` are each layer's keys and values, and `prompts` each group's tokens among those.

    A recurrent layer has its `Ends` there, for each group. `live` are the rows that will take steps.
    `groups` has each row's. A row is left out from when its entry of `ends`, on the device, is not 0.
    """

    def __init__(
        self,
        states: Sequence[Sequence[Tensor]],
        prompts: Sequence[Indices],
        groups: Indices,
        ends: Tensor,
        steps: int,
        live: Indices | None = None,
    ) -> None:
        live, homes = np.arange(len(groups)) if live is None else live, np.zeros_like(groups)
        homes[live] = np.arange(len(live))
        self.homes, origins = (to_device([each], ends.device)[0] for each in (homes, groups[live]))
        self.recurrent = [RowStates(each, origins) for each in states if isinstance(each, Ends)]
        states = [each for each in states if not isinstance(each, Ends)]
        self.prompts, self.groups, self.ends, self.device = prompts, groups, ends, ends.device
        self.bounds = np.cumsum([0, *map(len, prompts)])
        (self.tokens,) = to_device([np.concatenate(prompts)], self.device, torch.int32)
        self.step, self.capacity, pages = -1, min(steps, PAGE), -(-steps // PAGE)
        self.slots = torch.zeros(pages, len(groups), dtype=torch.int32, device=self.device)  # each row's, by page
        self._addresses = torch.zeros(len(states), pages, dtype=torch.int64, device=self.device)
        pairs = zip(states, self._addresses, strict=True)
        self.layers = [LayerCache(k.to(v.dtype).contiguous(), v.contiguous(), own) for (k, v), own in pairs]

    def advance(self, live: Indices) -> None:
        """Start the next step. Only the `live` rows get room for it, and what has left a layer's window is freed."""
        self.step += 1
        page, place = divmod(self.step, PAGE)
        if place:
            return
        for layer in self.layers:
            first, (_, heads, size) = layer.first_page(self.step), layer.keys.shape
            layer.pages = {number: kept for number, kept in layer.pages.items() if number >= first}
            layer.pages[page] = layer.keys.new_empty(len(live), heads, self.capacity, size + layer.values.shape[2])
        slots = np.zeros_like(self.groups)
        slots[live] = np.arange(len(live))
        addresses = np.array([layer.pages[page].data_ptr() for layer in self.layers], np.int64)
        self.slots[page], self._addresses[:, page] = to_device([slots, addresses], self.device)


class Rows:
    """Those that a step runs, with a group's side by side. A CUDA graph holds for as long as they stay the same.

    `positions` are those of their `latest` tokens. `tick` must run once in each step, before anything reads them.
    """

    def __init__(self, cache: Cache, numbers: Indices, latest: Tensor, positions: Indices) -> None:
        self.cache, self.numbers, self.latest = cache, numbers, latest
        groups = cache.groups[numbers]
        self._groups, self._firsts, self._counts = np.unique(groups, return_index=True, return_counts=True)
        starts, lengths = cache.bounds[self._groups], np.diff(cache.bounds)[self._groups]
        self.largest_group, self.longest_prompt = int(self._counts.max()), int(lengths.max())
        # For each group: its first row here, how many it has, and the same of its prompt's tokens.
        self.groups, self.rows, self._counters = (
            to_device([each], cache.device)[0]
            for each in (
                np.column_stack([self._firsts, self._counts, starts, lengths]),
                numbers,
                np.append(cache.step, positions - 1),
            )
        )
        self.step, self.positions = self._counters[:1], self._counters[1:]

    def __len__(self) -> int:
        return len(self.numbers)

    def tick(self) -> None:
        self._counters += 1

    @property
    def has_attended_in_torch(self) -> bool:
        """That path alone pads them. It takes the step's number from the host, and so cannot be replayed."""
        return "padded" in vars(self)

    @functools.cached_property
    def padded(self) -> list[Tensor]:
        """With the groups at one size: each row's place, each prompt's tokens, and how far back each of those lies.

        Prompts end in the last column, and filler is at a distance of 0.
        """
        places = np.arange(len(self)) + np.repeat(np.arange(len(self._groups)) * self.largest_group, self._counts)
        prompts, back = [self.cache.prompts[group] for group in self._groups], np.arange(self.longest_prompt, 0, -1)
        tokens = np.stack([prompt.take(len(prompt) - back, mode="clip") for prompt in prompts])
        distances = np.stack([back * (back <= len(prompt)) for prompt in prompts])
        return to_device([places - np.repeat(self._firsts, self._counts), tokens, distances], self.cache.device)
