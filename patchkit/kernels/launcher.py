"""The one way that a Triton kernel is launched."""

import functools
import os
from collections.abc import Callable

import triton

# Whether a product and a sum may round once. Triton's default is to change, and the kernels were measured with it on.
_FUSION = "TRITON_DEFAULT_FP_FUSION" not in os.environ or triton.knobs.language.default_fp_fusion


def launcher(kernel: triton.JITFunction, *grid: int) -> Callable[..., object]:
    """As `kernel[grid]`, with the options that all kernels share."""
    return functools.partial(kernel.run, grid=grid, warmup=False, enable_fp_fusion=_FUSION)


def ceil_div(length: int, size: int) -> int:
    """As `triton.cdiv`, which takes microseconds on the host."""
    return -(-length // size)
