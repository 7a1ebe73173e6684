"""The GPU that a job is explained for. As a program, this prints this machine's first, as JSON."""

import json
import math
import re
import subprocess
import sys
from typing import NamedTuple

import torch

from patchkit.cli.explanation.job import InputError
from patchkit.kernels import card

_KIB = 2**10
ARCHITECTURES = {  # a common card of each
    "sm_70": card.Card("cuda", (7, 0), 96 * _KIB, 80),  # V100
    "sm_75": card.Card("cuda", (7, 5), 64 * _KIB, 40),  # T4
    "sm_80": card.Card("cuda", (8, 0), 163 * _KIB, 108),  # A100
    "sm_86": card.Card("cuda", (8, 6), 99 * _KIB, 82),  # RTX 3090
    "sm_89": card.Card("cuda", (8, 9), 99 * _KIB, 128),  # RTX 4090
    "sm_90": card.Card("cuda", (9, 0), 227 * _KIB, 132),  # H100
    "sm_100": card.Card("cuda", (10, 0), 227 * _KIB, 148),  # B200
    "sm_120": card.Card("cuda", (12, 0), 99 * _KIB, 170),  # RTX 5090
    "gfx942": card.Card("rocm", (9, 4), 64 * _KIB, 304),  # MI300X
}
USUAL = ARCHITECTURES["sm_90"]
_KNOWN = {  # with their GiB, rounded down
    "sm_70": {"V100": 16},
    "sm_75": {"T4": 15},
    "sm_80": {"A100": 79},
    "sm_86": {"A10": 22, "A10G": 22, "A40": 44, "A6000": 47, "3090": 23},
    "sm_89": {"L4": 22, "L40": 44, "L40S": 44, "4090": 23},
    "sm_90": {"H100": 79, "H200": 139},
    "sm_100": {"B200": 178},
    "sm_120": {"5090": 31},
    "gfx942": {"MI300X": 191},
}


class Gpu(NamedTuple):
    name: str
    gib: float
    kind: card.Card | None  # None if the name does not tell


def named(name: str, gib: float | None) -> Gpu:
    """The name may be as a driver or a shop gives it, such as "NVIDIA A100-SXM4-40GB"."""
    words = re.findall(r"[A-Z\d]+", name.upper().replace("RTX", " "))
    stated = re.search(r"(\d+) ?GI?B", name.upper())
    gib = gib or (float(stated[1]) if stated else None)
    for architecture, cards in _KNOWN.items():
        for known in cards.keys() & words:
            return Gpu(name, gib or cards[known], ARCHITECTURES[architecture])
    if gib is None:
        choices = ", ".join(each for cards in _KNOWN.values() for each in cards)
        raise InputError(f"Unknown GPU {name!r}. Give its size with --gpu-memory, or choose from {choices}.")
    return Gpu(name, gib, None)


def local(environment: dict[str, str]) -> Gpu | None:
    """Another process asks, so that this one never sees a GPU and puts nothing on it."""
    if not (torch.version.cuda or torch.version.hip):
        return None
    asked = subprocess.run([sys.executable, "-m", __name__], env=environment, capture_output=True, text=True)
    if asked.returncode:
        return None
    name, gib, (platform, capability, *sizes) = json.loads(asked.stdout.splitlines()[-1])
    return Gpu(name, gib, card.Card(platform, tuple(capability), *sizes))


def chosen(name: str | None, gib: float | None, environment: dict[str, str]) -> Gpu | None:
    if gib is not None and not math.isfinite(gib):
        raise InputError(f"--gpu-memory must be a number of GiB, not {gib}.")
    if name is not None:
        return named(name, gib)
    own = local(environment)
    if gib is None:
        return own
    return own._replace(gib=gib) if own else Gpu("a GPU such as an H100", gib, USUAL)


if __name__ == "__main__":
    _device = torch.device("cuda", 0)
    print(json.dumps([torch.cuda.get_device_name(_device), card.total_memory(_device) / 2**30, card.describe(_device)]))
