"""Lay a batch's tokens end to end: no padding, and rows that begin alike share those tokens.

A token keeps the column and the position that it had in the padded batch, so windows, RoPE and learned positions all
see what they would have seen. Nothing here looks at what a token is, only at the mask and the targets.
"""

import itertools
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from patchkit.engine.model.decoder import Decoder
from patchkit.engine.plan.passes import Batch, Limits, PackedPass
from patchkit.engine.request import IGNORED
from patchkit.kernels.attention import Layout
from patchkit.kernels.attention.layout import Indices
from patchkit.kernels.recurrent.tree import branches

_ABSENT = -1


@dataclass(frozen=True)
class _Sequence:
    own: Indices  # the flat places, in the batch, of the tokens that it adds
    keys: Indices  # the numbers of the tokens that it attends to
    idle: bool


def positions_of(batch: Batch, decoder: Decoder) -> Indices:
    if batch.position_ids is not None:
        return batch.position_ids
    if decoder.counted_positions and batch.attention_mask is not None:
        return ((batch.attention_mask != 0).cumsum(1) - 1).clip(min=0)
    return np.broadcast_to(np.arange(batch.targets.shape[1]), batch.targets.shape)


class Packing:
    """Numbers every token that must run: first those of rows that need a backward pass, then the rest."""

    def __init__(self, batch: Batch, limits: Limits, decoder: Decoder) -> None:
        assert batch.input_ids is not None
        self._batch, self._limits, self._decoder, self._ids = batch, limits, decoder, batch.input_ids
        self._attended = np.ones(self._ids.shape, bool) if batch.attention_mask is None else batch.attention_mask != 0
        self._scored = batch.targets != IGNORED
        self._positions = positions_of(batch, decoder)
        self._images, self._blocks = limits.images, limits.images.blocks if limits.images else None
        self._restarts = np.diff(self._positions) != 1 if batch.position_ids is not None else self._scored[:, :0]
        self._numbers = np.full(self._ids.shape, _ABSENT)
        self._sequences: list[_Sequence] = []
        self.shared = 0  # how many tokens sharing saves
        self._lay_out()

    @property
    def has_restarts(self) -> bool:
        """Whether the positions that came with the batch jump, as those of packed input do."""
        return bool(self._restarts.any())

    @property
    def scores_masked_positions(self) -> bool:
        return bool((self._scored & ~self._attended).any())

    @property
    def scores_before_any_token(self) -> bool:
        """Such a position attends to nothing, and each attention back end makes something else of that."""
        return bool((self._scored & (self._attended.cumsum(1) == 0)).any())

    @property
    def has_holes(self) -> bool:
        runs = (np.diff(self._attended.astype(np.int8), prepend=0) == 1).sum(1)
        return bool((runs > 1).any())

    @property
    def has_left_padding(self) -> bool:
        return bool((self._scored.any(1) & ~self._attended[:, 0]).any())

    def tokens_of(self, row: int) -> Indices:
        """The numbers of those that it attends to, if the last is scored."""
        return self._numbers[row, self._attended[row]]

    def _lay_out(self) -> None:
        width, count = self._ids.shape[1], 0
        prefixes = self._prefixes() if self._limits.shares is True and not self.has_restarts else None
        by_prefix = np.full(0 if prefixes is None else prefixes.size, _ABSENT)  # the number of its last token
        for row in np.argsort(self._batch.idle, kind="stable"):
            numbers = self._numbers[row]
            if prefixes is not None:
                numbers[:] = by_prefix[prefixes[row]]
            for start, needed in self._spans(row):
                columns = start + np.flatnonzero(needed)
                own = columns[numbers[columns] == _ABSENT]
                numbers[own] = np.arange(count, count + len(own))
                count, self.shared = count + len(own), self.shared + len(columns) - len(own)
                if len(own):
                    keys = numbers[columns[self._attended[row, columns]]]
                    self._sequences.append(_Sequence(row * width + own, keys, bool(self._batch.idle[row])))
            if prefixes is not None:
                by_prefix[prefixes[row]] = numbers

    def _spans(self, row: int) -> list[tuple[int, NDArray[np.bool_]]]:
        """The row's sequences: where each starts, and which of its columns must run."""
        # As in transformers, a jump in the positions starts a new sequence only if there is no mask.
        cuts = (np.flatnonzero(self._restarts[row]) + 1).tolist() if self._batch.attention_mask is None else []
        spans = []
        for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
            attended, scored = self._attended[row, start:stop], self._scored[row, start:stop]
            matters = self._limits.routes | np.logical_or.accumulate(scored[::-1])[::-1]
            if self._blocks is not None:  # such a row is one sequence
                matters = matters[self._blocks[row, :, 0]]
            spans.append((start, scored | (attended & matters)))
        return spans

    def _prefixes(self) -> Indices:
        """For each place, one flat place that stands for all whose rows are alike up to and including that column."""
        # Without restarts, a row's positions follow from its first and from its mask.
        planes = 2 * self._ids + self._attended, *(self._images.planes if self._images else ())
        texts = np.column_stack([self._positions[:, :1], np.stack(planes, 2).reshape(len(self._ids), -1)])
        prefixes = np.arange(self._ids.size).reshape(self._ids.shape)
        order = sorted(range(len(texts)), key=lambda row: texts[row].tobytes())  # rows that begin alike are neighbours
        for before, row in itertools.pairwise(order):
            differs = texts[before] != texts[row]
            alike = max(differs.argmax() - 1, 0) // len(planes) if differs.any() else None
            if alike is not None and self._blocks is not None:  # a token there depends on its whole block
                alike = self._blocks[[before, row], alike, 0].min()
            prefixes[row, :alike] = prefixes[before, :alike]
        return prefixes

    def passes(self) -> list[PackedPass]:
        """One pass, or two if only some tokens need a backward pass."""
        places = np.concatenate([np.empty(0, np.int64), *(sequence.own for sequence in self._sequences)])
        live = [sequence for sequence in self._sequences if not sequence.idle]
        idle = [sequence for sequence in self._sequences if sequence.idle]
        first_idle = sum(len(sequence.own) for sequence in live)
        prefixes = np.unique(np.concatenate([places[:0], *(s.keys[s.keys < first_idle] for s in idle)]))
        passes = [self._pass(live, 0, places, prefixes, idle=False)] if live else []
        if idle or not live:
            passes.append(self._pass(idle, first_idle, places, prefixes, idle=True))
        if self._limits.routes:
            numbers = self._numbers.clip(min=0)
            origins = np.where(numbers < first_idle, numbers, numbers + (passes[0].tokens - first_idle) * bool(live))
            passes = [replace(each, origins=origins) for each in passes]
        if len(prefixes):
            passes[0] = replace(passes[0], branches=prefixes[branches(passes[1].layout) - passes[1].tokens])
        return passes

    def _pass(
        self, sequences: list[_Sequence], first: int, places: Indices, prefixes: Indices, idle: bool
    ) -> PackedPass:
        """The tokens numbered from `first` on. `prefixes` are those of the live pass that the idle one attends to."""
        counts = [len(sequence.own) for sequence in sequences]
        own = places[first : first + sum(counts)]
        numbers = self._numbers.ravel() - first
        destinations = np.flatnonzero(self._scored.ravel() & (numbers >= 0) & (numbers < len(own)))
        keys = [sequence.keys - first for sequence in sequences]
        # A token by itself at the batch's last position, if RoPE's scaling goes by that, or there is nothing to run.
        if self._decoder.length_dependent or not sequences:
            counts, keys = [*counts, 1], [*keys, np.array([len(own)])]
            axes = self._images.axes if self._images else None
            own = np.append(own, (self._positions if axes is None else axes.max(0)).argmax())
        columns = own % self._ids.shape[1]
        if idle:
            keys = [np.where(k < 0, len(own) + np.searchsorted(prefixes, k + first), k) for k in keys]
            columns = np.append(columns, places[prefixes] % self._ids.shape[1])
        blocks = None
        if self._blocks is not None:
            blocks, laid_out = np.column_stack([columns, columns]), sum(len(each.own) for each in sequences)
            blocks[:laid_out] = self._blocks.reshape(-1, 2)[own[:laid_out]]
        return PackedPass(
            tokens=len(own),
            idle=idle,
            sources=numbers[destinations],
            targets=self._batch.targets.take(destinations),
            destinations=destinations,
            input_ids=self._ids.take(own),
            position_ids=self._positions.take(own),
            layout=Layout(counts, keys, columns, self._batch.device, blocks),
            handed_over=own[:0] if idle else prefixes,
            origins=own[:0],
            places=own,
            branches=own[:0],
        )
