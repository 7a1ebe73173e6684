"""What a fused layer takes and leaves besides its hidden states: a second input, and keys and values.

Those lie where the model's own layers put them, so fused layers and others may follow each other in any order. For the
same reason every attention hands over a state, and takes one. A layer that reads another's keys hands over that layer's
very tensors, which costs nothing, and tells the sampler that the two have one cache.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from patchkit.engine.layers.calls import Given
from patchkit.engine.layers.parts import Links, Reading
from patchkit.engine.tokens import PackedTokens

T = TypeVar("T")


class Exchange:
    """For one pass. If it `is_steady`, no code but the model's own sees what passes between layers."""

    def __init__(self, tokens: PackedTokens, is_steady: bool) -> None:
        self._tokens, self._is_steady = tokens, is_steady
        self._made: dict[Hashable, tuple[Tensor, Any]] = {}

    def once(self, source: Tensor, purpose: Hashable, make: Callable[[], T]) -> T:
        """Something that is made of that tensor, for all the layers that get it."""
        if not (self._is_steady and self._tokens.is_running):
            return make()
        if (key := (id(source), purpose, torch.is_grad_enabled())) not in self._made:
            self._made[key] = source, make()
        return self._made[key][1]

    def finish(self) -> None:
        self._made.clear()

    def filled(
        self, reading: Reading, links: Links, given: Given, kept: Tensor | None = None, order: Tensor | None = None
    ) -> Reading:
        """The layer may run on just the `kept` tokens, and then has its keys in that `order`."""
        if not links.by_token:
            return reading
        tensors = reading.tensors.copy()
        if links.side is not None and given.side is not None:
            side = self._side(given.side)
            tensors[links.side] = side if kept is None else side.index_select(1, kept)
        if links.borrowed:
            for slot, each in zip(links.borrowed, self._borrow(links.borrows, given, order), strict=True):
                tensors[slot] = each
        return reading._replace(tensors=tensors)

    def _side(self, side: Tensor) -> Tensor:
        """If it is whole[:, :, i], its gradient would be spread over a tensor of zeros as large as the whole."""
        whole = side._base
        if not (self._is_steady and side.grad_fn and whole is not None and whole.ndim == 4 and whole.is_contiguous()):
            return side
        index, rest = divmod(int(side.storage_offset() - whole.storage_offset()), whole.shape[3])
        is_piece = side.shape == (*whole.shape[:2], whole.shape[3]) and side.stride()[1:] == (whole.stride(1), 1)
        if not is_piece or rest or not 0 <= index < whole.shape[2] or side.dtype != whole.dtype:
            return side
        return self.once(whole, "pieces", lambda: whole.unbind(2))[index]

    def _borrow(self, name: Hashable, given: Given, order: Tensor | None) -> Sequence[Tensor]:
        assert given.shared is not None
        tokens, pair = self._tokens, given.shared[name]
        found, wanted = [each.transpose(1, 2) for each in pair], tokens.handed_over
        if wanted is not None and tokens.is_running:
            self._hand_over(pair[0], given, lambda: tuple(x.detach()[0].index_select(0, wanted) for x in found))
        if order is not None:
            found = self.once(pair[0], "ordered", lambda: [each.index_select(1, order) for each in found])
        if prefix := tokens.take_prefix():
            found = [torch.cat([own, old[None].to(own.dtype)], 1) for own, old in zip(found, prefix, strict=True)]
        return found

    def _hand_over(self, keys: Tensor, given: Given, make: Callable[[], Sequence[Tensor]]) -> None:
        self._tokens.hand_over(self.once(keys, _state_under(given), make))

    def lend(self, links: Links, given: Given, lent: Sequence[Tensor]) -> None:
        """Just after the layer has run. Those are [1, tokens, heads, size]."""
        if not lent:
            return
        assert given.shared is not None
        pair = given.shared[links.lends] = tuple(each.transpose(1, 2) for each in lent)
        if self._tokens.handed_over is not None and self._tokens.is_running:
            self.once(pair[0], _state_under(given), lambda: self._tokens.states[-1])


def _state_under(given: Given) -> Hashable:
    """A cache forgets what has left its window."""
    return "state", given.mask and given.mask.window
