"""A batch's images one by one, as a processor has laid them out, and which of them are the same."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchkit.kernels.attention.layout import Indices

PIXELS, GRID = "pixel_values", "image_grid_thw"
_PATCH_PLACES = "image_position_ids", "pixel_position_ids"  # -1 for a patch that is padding
NAMES = PIXELS, GRID, *_PATCH_PLACES
_SAMPLES = 1024  # of an image's values, which tell most images apart


class Image(NamedTuple):
    inputs: dict[str, Tensor]  # as for a batch with just this one
    weight: int  # in most models, its tokens are in proportion to this


def split(inputs: Mapping[str, Any]) -> list[Image] | None:
    """None for a layout that is not known. Waits for the device."""
    given = {name: inputs[name] for name in NAMES if inputs.get(name) is not None}
    if not all(type(each) is Tensor and not each.requires_grad and each.numel() for each in given.values()):
        return None
    pixels = given.pop(PIXELS)
    match list(given.items()):
        case [(name, grid)] if name == GRID and pixels.ndim == 2 and grid.shape[1:] == (3,):
            lengths = weights = grid.prod(1).tolist()
        case [(name, places)] if name != GRID and pixels.ndim == 3 and places.shape == (*pixels.shape[:2], 2):
            lengths, weights = [1] * len(pixels), (places != -1).all(2).sum(1).tolist()
        case [] if pixels.ndim == 4:
            lengths = weights = [1] * len(pixels)
        case _:
            return None
    if sum(lengths) != len(pixels) or min(weights) < 1:
        return None
    return [
        Image({PIXELS: own} | {name: each[index : index + 1] for name, each in given.items()}, weights[index])
        for index, own in enumerate(pixels.split(lengths))
    ]


def joined(images: Sequence[Image]) -> dict[str, Tensor]:
    return {name: torch.cat([each.inputs[name] for each in images]) for name in images[0].inputs}


def firsts(items: Sequence[Sequence[Tensor]]) -> Indices:
    """For each, the index of the first whose tensors are equal to its own. Waits for the device."""
    samples = [[x.flatten()[:: x.numel() // _SAMPLES | 1].float() for x in item] for item in items]
    flat = torch.cat([x.to(item[0].device) for item in samples for x in item]).cpu().numpy()
    on_host = np.split(flat, np.cumsum([sum(map(len, item)) for item in samples]))
    found, alike = np.arange(len(items)), dict[Hashable, list[int]]()
    for index, item in enumerate(items):
        earlier = alike.setdefault((on_host[index].tobytes(), *(x.shape for x in item)), [])
        found[index] = next((other for other in earlier if all(map(torch.equal, item, items[other]))), index)
        if found[index] == index:
            earlier.append(index)
    return found
