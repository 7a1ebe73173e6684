"""How the experts' products cut up their work on each kind of GPU."""

import functools
from typing import NamedTuple

import torch

from patchkit.kernels import card

MOST_SHALLOW = 1024  # inputs


class Tile(NamedTuple):
    """A program's share of a result, and how many terms of its sums it takes at once."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    heights: int = 1  # with 2, an expert's last rows get a tile half as high if they fit in one
    registers: int | None = None  # the most of a thread, so that two programs fit on a multiprocessor


class Configuration(NamedTuple):
    first: Tile  # with the activation
    shallow: Tile  # the second product or the input's gradient, with few inputs: its start and end count most
    deep: Tile  # either of those, with more
    first_gradient: Tile  # back through the second product and the activation
    weight_gradient: Tile
    low_rank: Tile  # into an adapter's rank
    adapter_gradient: Tile


def _uniform(wide: Tile, narrow: Tile) -> Configuration:
    return Configuration(wide, wide, wide, wide, wide, narrow, narrow)


# Run tools/check_hopper.py --heads --parts experts under Triton 3.6 after any change to these or to the kernels.
HOPPER = Configuration(
    first=Tile(128, 256, 64, 8, 4, heights=2),
    shallow=Tile(128, 128, 64, 4, 3, heights=2),
    deep=Tile(128, 256, 64, 8, 4, heights=2),
    first_gradient=Tile(128, 128, 64, 8, 3, registers=128),
    weight_gradient=Tile(128, 128, 32, 4, 5),
    low_rank=Tile(64, 64, 128, 4, 3),
    adapter_gradient=Tile(128, 64, 64, 4, 5),
)
# A weight that is cast as it is read goes through registers, and one program's product waits while another's runs.
HOPPER_CASTING = _uniform(Tile(128, 128, 32, 8, 4, registers=128), HOPPER.low_rank)
# These fit in 99 KiB.
AMPERE = _uniform(Tile(128, 128, 32, 8, 3), Tile(64, 64, 64, 4, 3))
# Without matrix instructions, a thread holds whole rows of both operands. This fits in 64 KiB.
SCALAR = _uniform(Tile(64, 64, 16, 4, 2), Tile(64, 32, 16, 4, 2))
INTERPRETED = _uniform(*[Tile(128, 256, 128, 1, 1)] * 2)  # whose time goes by the number of tiles


def configuration(device: torch.device, dtype: torch.dtype, stored: torch.dtype) -> Configuration:
    """For products in `dtype`, of a matrix that is `stored` in that or another."""
    found = card.describe(device)
    if found.platform == "none":
        return INTERPRETED
    if dtype.itemsize > 2 or (found.platform == "cuda" and not found.is_cuda_from(8)):
        return SCALAR
    if found.platform == "cuda" and found.capability[0] == 9:
        return HOPPER if stored == dtype else HOPPER_CASTING
    return AMPERE


def covering(size: int, most: int) -> int:
    """A tile's side: no longer than `size` needs, and no shorter than a product takes."""
    return min(max(1 << (size - 1).bit_length(), 16), most)


@functools.cache
def options(tile: Tile) -> dict[str, int]:
    return {"num_warps": tile.warps, "num_stages": tile.stages} | (
        {"maxnreg": tile.registers} if tile.registers else {}
    )
