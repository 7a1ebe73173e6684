"""Pillow's deep copy of an image goes through its bytes, which takes many times as long as its own `copy`."""

import copy
from collections.abc import Iterator
from typing import Any

import PIL.Image
import PIL.JpegImagePlugin
import PIL.PngImagePlugin

FILES = PIL.JpegImagePlugin.JpegImageFile, PIL.PngImagePlugin.PngImageFile


def is_still(image: Any, *kinds: type) -> bool:
    """Whether it is of those kinds, and has no further frames to read from its file."""
    return type(image) in kinds and not getattr(image, "is_animated", False)


def _images_in(value: Any) -> Iterator[Any]:
    if type(value) in (list, dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _images_in(each)
    elif is_still(value, PIL.Image.Image, *FILES) and value.mode == "RGB":
        yield value


def deep_copy(messages: Any) -> Any:
    """As `copy.deepcopy`. That copies each image with one pixel, and the real ones are put in afterwards."""
    made: dict[int, Any] = {}
    for key, image in {id(each): each for each in _images_in(messages)}.items():
        pixels, small = image.copy(), object.__new__(type(image))  # which loads it first
        vars(small).update(vars(image), _size=(1, 1))
        small.im = PIL.Image.new("RGB", (1, 1)).im
        made[key] = copy.deepcopy(small)
        made[key].im, made[key]._size = pixels.im, pixels.size
    return copy.deepcopy(messages, made)
