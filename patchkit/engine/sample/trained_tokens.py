"""Put trained tokens into a copy of their weight once for a call of the sampler, where PEFT would at every step."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from patchkit.engine.context import Function, wrapped
from patchkit.engine.model.describe import Model
from patchkit.engine.model.head_parts import token_layers
from patchkit.engine.swaps import Swap


@contextlib.contextmanager
def merged_once(model: Model) -> Iterator[None]:
    """A tied head shares the embedding's copy. A hook of the user's might change the weights meanwhile."""
    copies: dict[tuple[object, ...], Tensor] = {}

    def merged(layer: Any, merge: Function, names: list[str]) -> Tensor:
        key = id(layer.base_layer.weight), id(layer.trainable_tokens_delta), *names
        if key not in copies:
            copies[key] = merge(names)
        return copies[key]

    with contextlib.ExitStack() as stack:
        for layer in () if model.has_foreign_code else token_layers(model.description.modules):
            stack.enter_context(wrapped(layer, "get_merged_weights", functools.partial(merged, layer), Swap.TOKENS))
        yield
