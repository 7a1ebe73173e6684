"""A float32 model samples in the precision of its update. PEFT's `generate` goes round accelerate's autocast."""

import contextlib
from typing import Any

import torch
from accelerate.state import AcceleratorState, is_initialized

from patchkit.kernels.backend import autocast_dtype, backend_for

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def update_autocast(model: Any) -> contextlib.AbstractContextManager[Any]:
    """Only where Triton runs. Elsewhere it would gain nothing, and cost stock's tokens."""
    dtype = _DTYPES.get(AcceleratorState().mixed_precision) if is_initialized() else None
    if dtype and model.dtype == torch.float32 and backend_for(kind := model.device.type) == "triton":
        return torch.autocast(kind, autocast_dtype(kind) or dtype)
    return contextlib.nullcontext()
