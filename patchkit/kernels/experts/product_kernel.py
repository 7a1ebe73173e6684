"""Each row times its expert's matrix, with a low-rank term, a bias, and the activation or its backward pass."""

import triton
import triton.language as tl

from patchkit.kernels.experts.activations import RELU2, activated, halves, pass_back
from patchkit.kernels.experts.order import own_tile
from patchkit.kernels.triton_math import dot


@triton.jit
def _add_product(
    total: tl.tensor,
    rows: tl.tensor,
    is_row: tl.tensor,
    matrix_ptr: tl.tensor,
    column: tl.tensor,
    is_column: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """`rows` point to their first inputs. The matrix is [OUTPUTS, INPUTS], or if TRANSPOSED, [INPUTS, OUTPUTS]."""
    step = tl.arange(0, DEPTH)
    left = rows + step[None, :]
    right = matrix_ptr + (step[:, None] * OUTPUTS + column if TRANSPOSED else step[:, None] + column * INPUTS)
    for done in range(0, INPUTS, DEPTH):
        if INPUTS % DEPTH == 0:
            x, matrix = tl.load(left, is_row, 0.0), tl.load(right, is_column, 0.0)
        else:
            is_step = step < INPUTS - done
            x, matrix = tl.load(left, is_row & is_step[None, :], 0.0), tl.load(right, is_column & is_step[:, None], 0.0)
        total = dot(x, matrix.to(x.dtype), total)
        left += DEPTH
        right += DEPTH * OUTPUTS if TRANSPOSED else DEPTH
    return total


@triton.jit
def _parts(tile: tl.tensor) -> tuple[tl.tensor, ...]:
    """A wide tile's quarters, to be worked on one after another, which spares registers."""
    if tile.shape[1] < 128:
        parts = (tile,)
    else:
        left, right = halves(tile, False)
        parts = halves(left, False) + halves(right, False)
    return parts


@triton.jit
def experts_product_kernel(
    order_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    low_ptr: tl.tensor,
    b_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: tl.tensor,
    first_ptr: tl.tensor,
    first_grad_ptr: tl.tensor,
    gains_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    SLOTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STORED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    RANK: tl.constexpr,
    RANK_DEPTH: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    GATHERS: tl.constexpr,
    SCATTERS: tl.constexpr,
    KIND: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    HEIGHTS: tl.constexpr,
) -> None:
    """If it GATHERS, x has a row for each token. If it SCATTERS, the result's rows are in the order of the pairs.

    With a KIND, `first_ptr` gets the product and `out_ptr` its activation. With `first_grad_ptr` too, the product
    is a gradient, for `pass_back`. With a STORED dtype, `weight_ptr` leads to the weight's address.
    """
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    across: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    gates: tl.constexpr = KIND is not None and first_grad_ptr is None and KIND != RELU2
    kept: tl.constexpr = COLUMNS // 2 if gates else COLUMNS  # of the result's `width` columns
    width: tl.constexpr = OUTPUTS // 2 if gates else OUTPUTS
    if STORED is not None:
        weight_ptr = tl.multiple_of(tl.load(weight_ptr).to(tl.pointer_type(STORED)), 16)
    expert, start, end, tile = own_tile(order_ptr, EXPERTS, BINS, ROWS, across)
    expert, lane = expert.to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    if gates and not INTERLEAVED:  # some gates, and beside them their values
        column = tile * kept + lane % kept + lane // kept * width
        is_column = tile * kept + lane % kept < width
    else:
        column = tile * COLUMNS + lane
        is_column = column < OUTPUTS
    height = tl.where(start < end, tl.where(end - start <= ROWS // 2, HEIGHTS - 1, 0), -1)
    for short in tl.static_range(HEIGHTS):
        if height == short:
            row = start + tl.arange(0, ROWS >> short)[:, None]
            is_row = row < end
            pair = tl.load(order_ptr + EXPERTS + 1 + row, is_row, 0)
            row, total = row.to(tl.int64), tl.zeros((ROWS >> short, COLUMNS), tl.float32)
            if bias_ptr is not None:
                total += tl.load(bias_ptr + expert * OUTPUTS + column, is_column, 0.0).to(tl.float32)
            if low_ptr is not None:
                low, b = low_ptr + row * RANK, b_ptr + expert * (OUTPUTS * RANK)
                total = _add_product(total, low, is_row, b, column, is_column, RANK, OUTPUTS, B_TRANSPOSED, RANK_DEPTH)
            x = x_ptr + ((pair // SLOTS).to(tl.int64) if GATHERS else row) * INPUTS
            weight = weight_ptr + expert * (OUTPUTS * INPUTS)
            total = _add_product(total, x, is_row, weight, column, is_column, INPUTS, OUTPUTS, TRANSPOSED, DEPTH)
            if scale is not None:
                total *= scale
            if first_grad_ptr is not None:
                gain = tl.load(gains_ptr + pair, is_row, 0.0).to(tl.float32)
                parts, share = _parts(total), tl.zeros(gain.shape, tl.float32)
                for i in tl.static_range(len(parts)):
                    share += pass_back(
                        parts[i],
                        gain,
                        row,
                        is_row,
                        tile * COLUMNS + i * (COLUMNS // len(parts)),
                        first_ptr,
                        first_grad_ptr,
                        out_ptr,
                        OUTPUTS,
                        KIND,
                        INTERLEAVED,
                        ALPHA,
                        LIMIT,
                    )
                tl.store(shares_ptr + pair.to(tl.int64) * across + tile, share, is_row)
            else:
                if first_ptr is not None:
                    tl.store(first_ptr + row * OUTPUTS + column, total.to(dtype), is_row & is_column)
                if out_ptr is not None:
                    if KIND is not None:  # of the rounded product, as the backward pass will have it
                        total = activated(total.to(dtype), KIND, INTERLEAVED, ALPHA, LIMIT)
                    place = tile * kept + tl.arange(0, kept)[None, :]
                    out = out_ptr + (pair.to(tl.int64) if SCATTERS else row) * width + place
                    tl.store(out, total.to(out_ptr.dtype.element_ty), is_row & (place < width))
