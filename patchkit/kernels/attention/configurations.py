"""How `tiled` cuts up its work on each kind of GPU."""

from typing import NamedTuple

from patchkit.kernels.card import Card


class Configuration(NamedTuple):
    """Each kernel's launch options."""

    forward: dict[str, int]
    query_gradient: dict[str, int]
    key_gradient: dict[str, int]
    value_gradient: dict[str, int] | None = None  # None if the keys' launch makes it too
    waves: float = 0  # cut up sequences until the keys' launch has so many programs for each multiprocessor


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

# Beyond 128, a result of 128 x 256 or 64 x 512 takes half the registers of eight warps, so dk and dv go apart. Such
# models have one or two key heads, which leave most of a GPU idle unless sequences are cut up. These tiles were chosen
# from the compiled code; tools/bench_attention.py times them against others.
_EIGHT = {"num_warps": 8, "num_stages": 3}
_MASKED = _EIGHT | {"ALWAYS_MASKS": True}
HOPPER_BY_SIZE = {
    256: Configuration(
        _MASKED | {"ROWS": 128, "KEYS": 64},
        _MASKED | {"ROWS": 128, "KEYS": 32},
        _EIGHT | {"ROWS": 32, "KEYS": 128, "num_stages": 2},
        _EIGHT | {"ROWS": 64, "KEYS": 128, "num_stages": 2},
        waves=1,
    ),
    # Shared memory holds one factor of 128 x 512 for a whole program, but not the two that dq and dk need.
    512: Configuration(
        _MASKED | {"ROWS": 128, "KEYS": 32, "PARTS": 2},
        _MASKED | {"ROWS": 64, "KEYS": 64, "CHUNKS": 8, "num_stages": 4},
        _EIGHT | {"ROWS": 64, "KEYS": 64, "CHUNKS": 8, "num_stages": 4},
        _EIGHT | {"ROWS": 32, "KEYS": 128, "PARTS": 2, "num_stages": 2},
        waves=1,
    ),
}
# 99 KiB hold no factor whole. Chunks also keep Triton from seeing one product feed the next, so it spreads the scores
# over all the warps.
OTHERS_BY_SIZE = {
    size: Configuration(
        _MASKED | {"ROWS": 64, "KEYS": block, "CHUNKS": size // 64},
        _MASKED | {"ROWS": 64, "KEYS": block, "CHUNKS": size // 64},
        _EIGHT | {"ROWS": block, "KEYS": 64, "CHUNKS": size // 64},
        _EIGHT | {"ROWS": block, "KEYS": 64, "CHUNKS": size // 64},
        waves=1,
    )
    for size, block in ((256, 64), (512, 32))
}

HEAD_SIZES = 16, 32, 64, 128, 256, 512
FLASH_FIRST = {8: (256,), 9: (), 12: (256,)}  # by major capability: the head sizes that flash attention gets, if it can


def serves(card: Card) -> bool:
    """Below sm_80 Triton uses no matrix instructions. Those of sm_100 and of AMD's GPUs would need other tiles."""
    return card.platform == "cuda" and card.capability[0] in (8, 9, 12)


def configuration(card: Card, size: int) -> Configuration:
    if card.capability[0] == 9:
        return HOPPER_BY_SIZE.get(size, HOPPER)
    return OTHERS_BY_SIZE.get(size, WIDE_HEADS if size > 64 else NARROW_HEADS)


def prefers_flash(card: Card, size: int) -> bool:
    return size in FLASH_FIRST.get(card.capability[0], ())
