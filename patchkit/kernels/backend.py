"""Which implementation of a kernel runs on a device."""

import functools
import importlib
import os
from typing import Literal

import torch

from patchkit.kernels.reasons import KernelWhy
from patchkit.patcher.report import JOURNAL
from patchkit.patcher.wording import explained

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

imported = functools.cache(importlib.import_module)  # for the modules that need Triton


@functools.cache
def backend_for(device_type: str) -> Literal["triton", "torch"]:
    """Triton on a CUDA or ROCm device that it can run on, and on a CPU under its interpreter. Torch everywhere else."""
    if device_type != "cuda" and not (device_type == "cpu" and "TRITON_INTERPRET" in os.environ):
        return "torch"
    if not _has_triton():
        return "torch"
    from patchkit.kernels import toolchain

    if device_type == "cpu":
        return "triton" if toolchain.interprets() else "torch"
    if obstacle := toolchain.obstacle():
        _warn(obstacle)
    return "torch" if obstacle else "triton"


@functools.cache
def _has_triton() -> bool:
    """Each build of torch brings its own, under one of several names, so only the module can tell."""
    try:
        triton = importlib.import_module("triton")
    except ImportError as error:
        _warn(f"Triton cannot be imported ({error})")
        return False
    if not hasattr(triton, "knobs"):
        _warn(f"Triton {getattr(triton, '__version__', 'here')} is older than 3.4")
    return hasattr(triton, "knobs")


def _warn(obstacle: str) -> None:
    """Even under `strict`, it is only a warning."""
    JOURNAL.warn(
        explained("the kernels run in plain torch, with no fused layers", KernelWhy.NO_TRITON(obstacle=obstacle))
    )


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The dtype that autocast gives a matrix product on this device, or None when it is off."""
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
