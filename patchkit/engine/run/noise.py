"""NEFTune's noise has the padded batch's shape, and a size that follows from it. So the embedding gets that shape."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from patchkit.engine.context import Function, around_call
from patchkit.engine.model.describe import Model
from patchkit.engine.model.rows import noisy_embedding
from patchkit.engine.swaps import Swap


@contextlib.contextmanager
def stocks_noise(model: Model, places: Tensor, shape: tuple[int, ...]) -> Iterator[None]:
    """Around a packed pass, whose tokens come from those flat `places` in a batch of that shape."""
    if (embedding := noisy_embedding(model)) is None:
        yield
        return
    with around_call(embedding, functools.partial(_as_padded, places, shape), Swap.NOISE):
        yield


def _as_padded(places: Tensor, shape: tuple[int, ...], call: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    spread = []

    def padded(ids: Tensor) -> Tensor:
        if ids.shape != (1, len(places)):
            return ids
        spread.append(ids.new_zeros(math.prod(shape)).index_copy_(0, places, ids[0]).view(shape))
        return spread[-1]

    args, kwargs = tree_map_only(Tensor, padded, (args, kwargs))
    embedded = call(*args, **kwargs)
    return embedded.flatten(0, 1).index_select(0, places)[None] if spread else embedded
