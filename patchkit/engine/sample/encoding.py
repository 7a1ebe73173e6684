"""Later releases of `generate` encode every row's images before their loop. Put that off, for the prefill to do."""

import contextlib
from collections.abc import Callable
from typing import Any

from transformers import GenerationMixin

from patchkit.engine.context import Function, wrapped
from patchkit.engine.images.pixels import PIXELS
from patchkit.engine.swaps import Swap

PREPARE = "_maybe_prepare_encoder_kwargs_for_generation"


class Encoding:
    def __init__(self) -> None:
        self._put_off: Callable[[dict[str, Any]], dict[str, Any]] | None = None

    def put_off(self, options: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        """Around a call of `generate` with those."""
        if options.get(PIXELS) is None or options.get("assistant_model") or PREPARE not in vars(GenerationMixin):
            return contextlib.nullcontext()
        return wrapped(GenerationMixin, PREPARE, self._prepare, Swap.ENCODING)

    def _prepare(self, stock: Function, inner: Any, ids: Any, arguments: Any, name: Any, config: Any) -> Any:
        """`generate` can repeat a row's features for its beams or sequences, but not its pixels."""
        is_plain = config.get_generation_mode() in ("sample", "greedy_search") and config.num_return_sequences == 1
        if self._put_off or not is_plain or inner.config.is_encoder_decoder:
            return stock(inner, ids, arguments, name, config)
        self._put_off = lambda given: stock(inner, ids, given, name, config)
        return arguments

    def done(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments that stock's loop would have got."""
        return self._put_off(dict(arguments)) if self._put_off else arguments
