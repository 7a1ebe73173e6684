"""How `tiled` cuts up its work on each kind of GPU."""

from typing import NamedTuple

from patchkit.kernels.card import Card


class Configuration(NamedTuple):
    """Each kernel's launch options. The first two share their tiles, and so their ROWS."""

    forward: dict[str, int]
    query_gradient: dict[str, int]
    key_gradient: dict[str, int]


# The fastest of some fifty on an H100, for heads of 128.
HOPPER = Configuration(
    {"ROWS": 64, "KEYS": 64, "ALWAYS_MASKS": False, "num_warps": 4, "num_stages": 3},
    {"ROWS": 64, "KEYS": 32, "ALWAYS_MASKS": False, "num_warps": 4, "num_stages": 4},
    {"ROWS": 64, "KEYS": 64, "num_warps": 4, "num_stages": 2},
)

# On sm_8x and sm_12x each warp multiplies for itself. It keeps its own 16 lines of scores in registers only if Triton
# sees one product feed the next, with no branch between, and if the result is at least as tall as a head is wide.
# Registers then limit a tile, so an A100's larger shared memory buys nothing: these all fit in 99 KiB. Five stages
# leave two for the keys, after the loads that find them.
NARROW_HEADS = Configuration(
    {"ROWS": 64, "KEYS": 64, "ALWAYS_MASKS": True, "num_warps": 4, "num_stages": 5},
    {"ROWS": 64, "KEYS": 64, "ALWAYS_MASKS": True, "num_warps": 4, "num_stages": 5},
    {"ROWS": 32, "KEYS": 64, "num_warps": 4, "num_stages": 3},
)
WIDE_HEADS = Configuration(
    {"ROWS": 128, "KEYS": 64, "ALWAYS_MASKS": True, "num_warps": 8, "num_stages": 5},
    {"ROWS": 128, "KEYS": 32, "ALWAYS_MASKS": True, "num_warps": 8, "num_stages": 5},
    {"ROWS": 32, "KEYS": 128, "num_warps": 8, "num_stages": 2},
)

HEAD_SIZES = 16, 32, 64, 128


def serves(card: Card) -> bool:
    """Below sm_80 Triton uses no matrix instructions. Those of sm_100 and of AMD's GPUs would need other tiles."""
    return card.platform == "cuda" and card.capability[0] in (8, 9, 12)


def configuration(card: Card, size: int) -> Configuration:
    if card.capability[0] == 9:
        return HOPPER
    return WIDE_HEADS if size > 64 else NARROW_HEADS
