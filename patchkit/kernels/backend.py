"""Which implementation of a kernel runs on a device."""

import functools
import importlib
import importlib.util
import warnings
from typing import Literal

import torch

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

imported = functools.cache(importlib.import_module)  # for the modules that need Triton


@functools.cache
def backend_for(device_type: str) -> Literal["triton", "torch"]:
    """Triton on ROCm, on CUDA from sm_70, and on a CPU under Triton's interpreter. Torch everywhere else."""
    if importlib.util.find_spec("triton") is None:
        return "torch"
    if device_type == "cpu":
        import triton

        return "triton" if triton.knobs.runtime.interpret else "torch"
    if device_type != "cuda" or torch.cuda.get_device_capability() < (7, 0):
        return "torch"
    from patchkit.kernels import toolchain

    if tool := toolchain.missing_tool():
        warnings.warn(f"Triton cannot find {tool}, so patchkit's kernels run in plain torch.", stacklevel=1)
        return "torch"
    toolchain.ready_cache()
    return "triton"


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The dtype that autocast gives a matrix product on this device, or None when it is off."""
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None
