"""Decodes a batch's distinct images side by side. Every row still gets an image of its own, to edit as it likes."""

import contextlib
import copy
import io
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import datasets
import PIL.Image

from patchkit.engine.context import wrapped
from patchkit.replacements.images.copying import FILES, is_still

_THREADS = 8
Source = tuple[datasets.Image, dict[str, Any]]  # a column's feature, and a cell's bytes and path


class _Pending:
    """Stands for an image in the batch. `datasets` also decodes some only to see whether they change."""

    def __init__(self, source: Source) -> None:
        self.source = source


def _filled(value: Any, fill: Callable[[Source], Any]) -> Any:
    if isinstance(value, list):
        return [_filled(each, fill) for each in value]
    if isinstance(value, dict):
        return {key: _filled(each, fill) for key, each in value.items()}
    return fill(value.source) if isinstance(value, _Pending) else value


def _twin(image: Any) -> Any:
    """Its own `copy` would lose the class, the format and the file's name."""
    twin = object.__new__(type(image))
    for name, value in vars(image).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list) or name == "palette" else value
    twin.im, twin._exif = image.im.copy(), None  # which is parsed again from `info`
    return twin


class Decoder:
    """`decode_batch` wraps that of `datasets.Features`.

    With `defers`, an image that the last batch had too is only opened, and Pillow decodes it if anything reads it.
    """

    def __init__(self) -> None:
        self.defers = False
        self._sound: list[Source] = []  # of the last batch: those that decode, and need no more than opening

    def decode_batch(self, stock: Callable[..., Any], features: Any, *args: Any, **kwargs: Any) -> Any:
        def put_off(decode: Callable[..., Any], feature: Any, value: Any, *others: Any, **options: Any) -> Any:
            is_cell = type(feature) is datasets.Image and type(value) is dict
            is_local = is_cell and (value.get("bytes") is not None or os.path.isfile(value.get("path") or ""))
            return _Pending((feature, value)) if is_local else decode(feature, value, *others, **options)

        with wrapped(datasets.Image, "decode_example", put_off, None):
            batch = stock(features, *args, **kwargs)
        sources: list[Source] = []
        _filled(batch, sources.append)
        images = iter(self._images(sources))
        return _filled(batch, lambda _: next(images))

    def _images(self, sources: list[Source]) -> list[Any]:
        firsts = [sources.index(source) for source in sources]
        sound = {first for first in set(firsts) if self.defers and sources[first] in self._sound}
        rows = sorted(set(firsts) - sound)
        with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
            decoded = dict(zip(rows, pool.map(_decoded, (sources[row] for row in rows)), strict=True))
        images = []
        for row, (first, source) in enumerate(zip(firsts, sources, strict=True)):
            if first in sound:
                images.append(PIL.Image.open(io.BytesIO(source[1]["bytes"])))
            elif row == first:
                images.append(decoded[row])
            else:
                is_plain = is_still(decoded[first], PIL.Image.Image, *FILES)
                images.append(_twin(decoded[first]) if is_plain else _decoded(source))
        sound |= {row for row in rows if sources[row][1]["bytes"] is not None and is_still(decoded[row], *FILES)}
        self._sound = [sources[row] for row in sound] if self.defers else []
        return images


def _decoded(source: Source) -> Any:
    feature, cell = source
    with contextlib.suppress(PIL.UnidentifiedImageError):  # another thread may just have loaded its format's plugin
        return feature.decode_example(cell)
    return feature.decode_example(cell)
