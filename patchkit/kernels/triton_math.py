"""Functions for Triton kernels."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
# False and True, for a tuple. Triton compiles these in, and hashes them faster than a `tl.constexpr`.
FLAGS = None, 1
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b, never in TF32. The interpreter would multiply bfloat16's bits as integers."""
    if _INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def either(condition: tl.tensor, pointers: tl.tensor, others: tl.tensor) -> tl.tensor:
    """`tl.where`, which Triton 3.6 cannot compile for pointers on ROCm."""
    if not _INTERPRETED and tl.target_info.is_hip():
        chosen = tl.where(condition, pointers.to(tl.int64), others.to(tl.int64)).to(pointers.dtype)
    else:
        chosen = tl.where(condition, pointers, others)
    return chosen


# tanh and log1p are written out because Triton's interpreter has no libdevice.
@triton.jit
def tanh(y: tl.tensor) -> tl.tensor:
    y2 = y * y
    series = y * (1.0 + y2 * (-1.0 / 3.0 + y2 * (2.0 / 15.0 + y2 * (-17.0 / 315.0 + y2 * (62.0 / 2835.0)))))
    decay = tl.exp2(tl.abs(y) * (-2.0 * LOG2_E))
    size = (1.0 - decay) / (1.0 + decay)
    return tl.where(y2 < 0.0625, series, tl.where(y < 0.0, -size, size))


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """For x > -1. The second term puts back what the addition rounded away."""
    total = 1.0 + x
    return tl.log(total) + tl.where(x < 1.0, x - (total - 1.0), 0.0)
