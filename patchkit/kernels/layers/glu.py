"""activation(gate) * up, for SwiGLU and GeGLU. Gate and up may be the halves of one buffer."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.launcher import ceil_div, launcher
from patchkit.kernels.layers import formulas
from patchkit.kernels.layers.tiles import as_rows, row_tile
from patchkit.kernels.second_order import by_formula

TILE = {"elements": 2048, "per_thread": 8, "widest": 1024}
ACTIVATIONS = {"silu": 0, "gelu_tanh": 1, "gelu": 2}


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The value and the slope. Each activation is x times a share between 0 and 1."""
    if KIND == 2:
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        rise = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif KIND == 1:  # (1 + tanh(z)) / 2 is sigmoid(2 z)
        share = tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
        rise = share * (1.0 - share) * (1.5957691216057308 + 0.21406444881780073 * x * x)
    else:
        share = tl.sigmoid(x)
        rise = share * (1.0 - share)
    return x * share, share + x * rise


@triton.jit(do_not_specialize=["rows"])
def glu_kernel(
    gate_ptr: tl.tensor,
    gate_stride: tl.tensor,
    up_ptr: tl.tensor,
    up_stride: tl.tensor,
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    up_out_ptr: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Without `grad_ptr`, the product. With it, the gradients of the gate and of up."""
    across: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, target = (row < rows) & (column < WIDTH), row * out_stride + column
    gate = tl.load(gate_ptr + row * gate_stride + column, inside, 0.0).to(tl.float32)
    up = tl.load(up_ptr + row * up_stride + column, inside, 0.0).to(tl.float32)
    if grad_ptr is None:
        value, _ = activate(gate, KIND)
        tl.store(out_ptr + target, (value * up).to(out_ptr.dtype.element_ty), inside)
    else:
        grad = tl.load(grad_ptr + row * WIDTH + column, inside, 0.0).to(tl.float32)
        value, slope = activate(gate, KIND)
        tl.store(out_ptr + target, (grad * up * slope).to(out_ptr.dtype.element_ty), inside)
        tl.store(up_out_ptr + target, (grad * value).to(up_out_ptr.dtype.element_ty), inside)


def launch(
    gate: Tensor, up: Tensor, activation: str, out: Tensor, grad: Tensor | None = None, up_out: Tensor | None = None
) -> Tensor:
    """All are [rows, width]. `grad` is contiguous, and `out` and `up_out` have one stride."""
    rows, width = gate.shape
    tile = row_tile(width, **TILE)
    pointers = gate, gate.stride(0), up, up.stride(0), grad, out, up_out, out.stride(0)
    programs = ceil_div(rows, tile["ROWS"]) * ceil_div(width, tile["BLOCK"])
    launcher(glu_kernel, programs)(*pointers, rows, width, ACTIVATIONS[activation], **tile)
    return out


class Function(torch.autograd.Function):
    """If `up` is None, the last dimension of `gate` holds the gate and then up."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        gates, ups = _halves(gate, up)
        out = gate.new_empty(*gate.shape[:-1], gates.shape[1])
        with torch.cuda.device_of(gate):
            launch(gates, ups, activation, as_rows(out))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *by_formula(functools.partial(formulas.glu, activation=ctx.activation), (gate, up), [grad]), None
        grads = gate.new_empty(gate.shape), None if up is None else up.new_empty(up.shape)
        (gates, ups), (gate_out, up_out) = _halves(gate, up), _halves(*grads)
        with torch.cuda.device_of(gate):
            launch(gates, ups, ctx.activation, gate_out, grad.contiguous(), up_out)
        return *grads, None


def _halves(gate: Tensor, up: Tensor | None) -> tuple[Tensor, ...]:
    return as_rows(gate).chunk(2, dim=1) if up is None else (as_rows(gate), as_rows(up))
