"""The activation and its backward pass, on a tile of a product that is still in registers."""

import triton
import triton.language as tl

from patchkit.kernels.layers import glu
from patchkit.kernels.layers.glu import activate

KINDS = glu.ACTIVATIONS | {"clamped": 3, "relu2": 4}
CLAMPED, RELU2 = tl.constexpr(KINDS["clamped"]), tl.constexpr(KINDS["relu2"])


@triton.jit
def halves(tile: tl.tensor, INTERLEAVED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The even and odd columns, or the left and right ones."""
    if INTERLEAVED:
        paired = tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2))
    else:
        paired = tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1))
    return tl.split(paired)


@triton.jit
def _gated(
    gate: tl.tensor, values: tl.tensor, KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The result, and its slopes in the gate and in the values. A NaN passes the clamps."""
    gate, values = gate.to(tl.float32), values.to(tl.float32)
    if KIND == CLAMPED:
        is_high, is_far = gate > LIMIT, tl.abs(values) > LIMIT
        gate = tl.where(is_high, LIMIT, gate)
        values = tl.where(is_far, tl.where(values < 0.0, -LIMIT, LIMIT), values) + 1.0
        share = tl.sigmoid(ALPHA * gate)
        opened = gate * share
        gate_slope = tl.where(is_high, 0.0, (share + ALPHA * opened * (1.0 - share)) * values)
        values_slope = tl.where(is_far, 0.0, opened)
    else:
        opened, slope = activate(gate, KIND)
        gate_slope, values_slope = slope * values, opened
    return opened * values, gate_slope, values_slope


@triton.jit
def _rectified(first: tl.tensor) -> tl.tensor:
    return tl.where(first.to(tl.float32) < 0.0, 0.0, first.to(tl.float32))


@triton.jit
def activated(
    first: tl.tensor, KIND: tl.constexpr, INTERLEAVED: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    if KIND == RELU2:
        hidden = _rectified(first) * _rectified(first)
    else:
        gate, values = halves(first, INTERLEAVED)
        hidden, _, _ = _gated(gate, values, KIND, ALPHA, LIMIT)
    return hidden


@triton.jit
def pass_back(
    grad: tl.tensor,
    gain: tl.tensor,
    row: tl.tensor,
    is_row: tl.tensor,
    start: tl.tensor,
    first_ptr: tl.tensor,
    first_grad_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    INNER: tl.constexpr,
    KIND: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> tl.tensor:
    """Stores the first product's gradient, perhaps over that product, and returns these columns' share of the gain's.

    `grad` starts at column `start`, and lacks the gain. `hidden_ptr`, if given, gets the activation times the gain.
    """
    dtype: tl.constexpr = first_ptr.dtype.element_ty
    column = start + tl.arange(0, grad.shape[1])[None, :]
    inside = is_row & (column < INNER)
    if KIND == RELU2:
        root = _rectified(tl.load(first_ptr + row * INNER + column, inside, 0.0))
        hidden = root * root
        tl.store(first_grad_ptr + row * INNER + column, (2.0 * root * gain * grad).to(dtype), inside)
    elif INTERLEAVED:
        both = 2 * start + tl.arange(0, 2 * grad.shape[1])[None, :]
        place, is_place = row * (2 * INNER) + both, is_row & (both < 2 * INNER)
        gate, values = halves(tl.load(first_ptr + place, is_place, 0.0), True)
        hidden, gate_slope, values_slope = _gated(gate, values, KIND, ALPHA, LIMIT)
        paired = tl.join((gain * grad * gate_slope).to(dtype), (gain * grad * values_slope).to(dtype))
        tl.store(first_grad_ptr + place, tl.reshape(paired, place.shape), is_place)
    else:
        place = row * (2 * INNER) + column
        gate, values = tl.load(first_ptr + place, inside, 0.0), tl.load(first_ptr + place + INNER, inside, 0.0)
        hidden, gate_slope, values_slope = _gated(gate, values, KIND, ALPHA, LIMIT)
        tl.store(first_grad_ptr + place, (gain * grad * gate_slope).to(dtype), inside)
        tl.store(first_grad_ptr + place + INNER, (gain * grad * values_slope).to(dtype), inside)
    if hidden_ptr is not None:
        tl.store(hidden_ptr + row * INNER + column, (gain * hidden).to(dtype), inside)
    return tl.sum(grad * hidden, 1, keep_dims=True)
