"""How the delta rule's kernels cut up their work on each kind of GPU."""

from typing import NamedTuple

import torch

from patchkit.kernels.card import Card


class Configuration(NamedTuple):
    """The tokens of a chunk, at most 64, and each kernel's launch options. VALUES are the columns taken at once."""

    chunk: int
    pairs: dict[str, int]
    scan: dict[str, int]
    scan_gradient: dict[str, int]
    query_gradient: dict[str, int]
    key_gradient: dict[str, int]


def _uniform(chunk: int, values: int, warps: int, scan_stages: int, stages: int) -> Configuration:
    scan = {"VALUES": values, "STAGES": scan_stages, "num_warps": warps}
    gradient = {"VALUES": values, "num_warps": warps, "num_stages": stages}
    return Configuration(chunk, {"num_warps": warps}, scan, scan, gradient, gradient)


# Only for heads of 128. With other tiles, the ptxas of Triton 3.6 may leave the address of a product's operand unset,
# so run tools/check_hopper.py after any change to these or to the kernels.
HOPPER = Configuration(
    64,
    {"num_warps": 4},
    {"VALUES": 128, "STAGES": 3, "num_warps": 8},
    {"VALUES": 128, "STAGES": 3, "num_warps": 8},
    {"VALUES": 64, "num_warps": 4, "num_stages": 2},
    {"VALUES": 64, "num_warps": 4, "num_stages": 2},
)
# No product has 64 rows, so each warp multiplies for itself on any card. Larger tiles would spill from the registers.
NARROW = _uniform(chunk=32, values=32, warps=4, scan_stages=3, stages=2)
# Without matrix instructions, a thread holds whole rows of both operands. This fits in 64 KiB.
SCALAR = _uniform(chunk=32, values=16, warps=8, scan_stages=1, stages=1)
INTERPRETED = _uniform(chunk=64, values=64, warps=1, scan_stages=1, stages=1)  # whose time goes by the number of tiles

LARGEST_KEY = 128


def configuration(card: Card, key_size: int, value_size: int, dtype: torch.dtype) -> Configuration:
    if card.platform == "none":
        return INTERPRETED
    if dtype.itemsize > 2 or not card.is_cuda_from(8):
        return SCALAR
    return HOPPER if card.capability[0] == 9 and key_size == value_size == 128 else NARROW
