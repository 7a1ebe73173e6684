"""What a kernel benchmark ran on."""

import importlib.metadata
import importlib.util
from typing import Any

import torch


def announce(*packages: str, **sizes: int) -> dict[str, Any]:
    """Print and return the GPU, the `sizes`, and the versions of torch, Triton, any Liger and the other `packages`."""
    names = filter(importlib.util.find_spec, ("torch", "triton", *packages, "liger_kernel"))
    setting = {"device": torch.cuda.get_device_name(), **sizes} | {n: importlib.metadata.version(n) for n in names}
    print(", ".join(f"{key} {value}" for key, value in setting.items()))
    return setting
