"""activation(gate) * values, where a thin product has left the gate in splits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.decode.overlap import admit_next, overlapping, wait
from patchkit.kernels.decode.products import add_up
from patchkit.kernels.launcher import ceil_div
from patchkit.kernels.layers.glu import ACTIVATIONS, activate

BLOCK = 256


@triton.jit
def split_gate_kernel(
    gate_ptr: tl.tensor,
    values_ptr: tl.tensor,
    values_stride: tl.tensor,
    out_ptr: tl.tensor,
    KIND: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    admit_next(OVERLAPS)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own, inside = row * WIDTH + column, column < WIDTH
    wait(OVERLAPS)
    values = tl.load(values_ptr + row * values_stride + column, inside, 0.0).to(tl.float32)
    gate, _ = activate(add_up(gate_ptr + own, tl.num_programs(0).to(tl.int64) * WIDTH, inside, SPLITS), KIND)
    tl.store(out_ptr + own, (gate * values).to(out_ptr.dtype.element_ty), inside)


def gated(gate: Tensor, values: Tensor, activation: str, dtype: torch.dtype) -> Tensor:
    """`gate` is [splits, rows, width], to be added up. Each row of the `values` is contiguous."""
    (splits, rows, width), out = gate.shape, gate.new_empty(values.shape, dtype=dtype)
    overlapping(split_gate_kernel, rows, ceil_div(width, BLOCK))(
        gate, values, values.stride(0), out, ACTIVATIONS[activation], splits, width, BLOCK, num_warps=2
    )
    return out
