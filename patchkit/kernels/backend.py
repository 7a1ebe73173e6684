"""Which implementation of a kernel runs on a device."""

import functools
import importlib.util
from typing import Literal

import torch

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@functools.cache
def backend_for(device_type: str) -> Literal["triton", "torch"]:
    """Triton on CUDA and ROCm, and on a CPU under Triton's interpreter. Torch everywhere else."""
    if importlib.util.find_spec("triton") is None:
        return "torch"
    if device_type == "cpu":
        import triton

        return "triton" if triton.knobs.runtime.interpret else "torch"
    return "triton" if device_type == "cuda" else "torch"


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The dtype that autocast gives a matrix product on this device, or None when it is off."""
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
