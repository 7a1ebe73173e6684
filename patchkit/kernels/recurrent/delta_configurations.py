"""How the delta rule's kernels cut up their work on each kind of GPU."""

from typing import NamedTuple

import torch

from patchkit.kernels.card import Card


class Configuration(NamedTuple):
    """The tokens of a chunk, and each kernel's launch options. VALUES are the columns of a value taken at once."""

    chunk: int
    pairs: dict[str, int]
    scan: dict[str, int]
    scan_gradient: dict[str, int]
    query_gradient: dict[str, int]
    key_gradient: dict[str, int]


HOPPER = Configuration(
    64,
    {"num_warps": 4},
    {"VALUES": 128, "STAGES": 3, "num_warps": 8},
    {"VALUES": 128, "STAGES": 3, "num_warps": 8},
    {"VALUES": 64, "num_warps": 4, "num_stages": 2},
    {"VALUES": 64, "num_warps": 4, "num_stages": 2},
)
NARROW = Configuration(
    32,
    {"num_warps": 4},
    {"VALUES": 32, "STAGES": 3, "num_warps": 4},
    {"VALUES": 32, "STAGES": 3, "num_warps": 4},
    {"VALUES": 32, "num_warps": 4, "num_stages": 2},
    {"VALUES": 32, "num_warps": 4, "num_stages": 2},
)

LARGEST_KEY = 128


def configuration(card: Card, key_size: int, value_size: int, dtype: torch.dtype) -> Configuration:
    if card.is_cuda_from(9) and card.capability[0] == 9 and dtype.itemsize == 2 and min(key_size, value_size) > 64:
        return HOPPER
    return NARROW
