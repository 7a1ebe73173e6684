"""The tile operations in Triton. `torch_tiles` states the same maths.

`summarise` reads the tile once, and `differentiate` reads and writes it once. For a frozen head `summarise` does both
jobs in one pass. Logits become float32 in registers only.
No kernel specialises on the number of rows, so a new batch length never compiles anything.

Beside cuBLAS the GPU lowers its clock, and `summarise` then keeps up with memory only at about ten instructions an
element. So the kernels work on a *level* y, where z = scale * y and scale > 0: for most models y is x itself.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.head import layout
from patchkit.kernels.head.layout import Transform, Wanted
from patchkit.kernels.head.objective import Objective
from patchkit.kernels.launcher import ceil_div, launcher
from patchkit.kernels.triton_math import FLAGS, LOG2_E, log1p, tanh

_LOGPROB = tl.constexpr(layout.LOGPROB)
_ENTROPY = tl.constexpr(layout.ENTROPY)
_MEAN_LOGIT = tl.constexpr(layout.MEAN_LOGIT)
_IS_TOP1 = tl.constexpr(layout.IS_TOP1)
_LOG_SUM_SQ = tl.constexpr(layout.LOG_SUM_SQ)
_PEAK = tl.constexpr(layout.PEAK)
_LOG_TOTAL = tl.constexpr(layout.LOG_TOTAL)
_MISS = tl.constexpr(layout.MISS)
_LOG_NORM = tl.constexpr(layout.LOG_NORM)
_SPREAD = tl.constexpr(layout.SPREAD)
_OWN = tl.constexpr(layout.OWN)
_SHIFT = tl.constexpr(layout.SHIFT)
_EVEN = tl.constexpr(layout.EVEN)
_COLUMNS = tl.constexpr(layout.COLUMNS)
_ROW_ALIGNMENT = tl.constexpr(layout.ROW_ALIGNMENT)
_FLOOR = tl.constexpr(layout.FLOOR)
_MOST_LEAD = tl.constexpr(64.0)  # log2 of the largest p / p(target) that `summarise_row` writes to a tile

SUMMARISE_LAUNCH = {"LANES": 256, "num_warps": 4}
DIFFERENTIATE_LAUNCH = {"BLOCK": 2048, "num_warps": 4}
RESCALE_LAUNCH = {"ROWS": 64, "BLOCK": 128, "num_warps": 8}


class Reading(NamedTuple):
    """How a kernel reads a row. It is compiled for the flags, and for which pointers are None."""

    bias_ptr: tl.tensor
    class_weight_ptr: tl.tensor
    inner: tl.float32
    scale: tl.float32
    MULTIPLIED: tl.constexpr
    CAPPED: tl.constexpr
    SMOOTHED: tl.constexpr


def reading_of(transform: Transform, bias: Tensor | None, objective: Objective | None, first_id: int = 0) -> Reading:
    smoothed = bool(objective and objective.smoothing)
    weights = objective.class_weight if objective and smoothed else None
    if first_id and weights is not None:
        weights = weights[first_id:]
    multiplied = transform.capped or transform.inner <= 0
    inner, scale = (transform.inner, transform.outer) if multiplied else (1.0, transform.inner)
    return Reading(bias, weights, inner, scale, FLAGS[multiplied], FLAGS[transform.capped], FLAGS[smoothed])


@triton.jit
def _level(product: tl.tensor, columns: tl.tensor, width: tl.tensor, reading: Reading) -> tl.tensor:
    y = product.to(tl.float32)
    if reading.bias_ptr is not None:
        y += tl.load(reading.bias_ptr + columns, mask=columns < width, other=0.0).to(tl.float32)
    if reading.MULTIPLIED:
        y *= reading.inner
    if reading.CAPPED:
        y = tanh(y)
    return y


@triton.jit
def _class_weights(class_weight_ptr: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    return 1.0 if class_weight_ptr is None else tl.load(class_weight_ptr + columns, mask=columns < width, other=0.0)


@triton.jit
def _floored(y: tl.tensor) -> tl.tensor:
    return tl.maximum(y, _FLOOR, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def summarise_row(
    tile_ptr: tl.tensor,
    target: tl.tensor,
    summary_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    reading: Reading,
    WANTED: tl.constexpr,
    WIDTH: tl.constexpr,
    READABLE: tl.constexpr,
    ALIGNED: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """An online softmax, with a second sum that leaves the target out.

    Each lane of 8 columns keeps its own running maximum, so threads do not wait for one another inside the loop.

    Given `upstream_ptr`, it overwrites the row with the gradient for an upstream of 1 / p(target). That needs no
    normaliser: it is -exp(z - z_target), but at the target. A lane stops writing where this would grow too large, and
    a second pass then finishes the row for a smaller upstream.
    """
    if ALIGNED:
        offsets = tl.arange(0, LANES)[:, None] * 8 + tl.arange(0, 8)[None, :]
    else:  # loads are one element wide, and a lane must still belong to one thread
        offsets = tl.arange(0, LANES)[:, None] + tl.arange(0, 8)[None, :] * LANES
    scale = reading.scale
    rate = scale * LOG2_E

    # With d = y - lane_peak and e = exp(scale * d). The peak starts above the floor, so floored columns have no mass.
    lane_peak = tl.full([LANES], _FLOOR / 2, tl.float32)
    mass = tl.zeros([LANES], tl.float32)  # sum of e
    other_mass = tl.zeros([LANES], tl.float32)  # sum of e, but for the target
    moment = tl.zeros([LANES], tl.float32)  # sum of d * e
    squares = tl.zeros([LANES], tl.float32)  # sum of e * e
    level_sum = tl.zeros([LANES], tl.float32)
    own_level = tl.full([LANES], float("-inf"), tl.float32)  # set in the target's lane
    earlier_peak = lane_peak  # before the target: argmax gives a tie to the earlier token
    if reading.SMOOTHED:
        spread = tl.zeros([LANES], tl.float32)
    if reading.SMOOTHED or upstream_ptr is not None:
        origin = _level(tl.load(tile_ptr + target), target, WIDTH, reading)
    if upstream_ptr is not None:
        written = tl.zeros([LANES], tl.int32)  # columns before this, in each lane
        tl.debug_barrier()  # every thread has read the target's logit
    product = tl.load(tile_ptr + offsets, mask=offsets < READABLE)
    for start in range(0, WIDTH, LANES * 8):
        columns = start + offsets
        y = _level(product, columns, WIDTH, reading)
        product = tl.load(tile_ptr + columns + LANES * 8, mask=columns < READABLE - LANES * 8)  # one block ahead
        if reading.SMOOTHED:
            gaps = (y - origin) * _class_weights(reading.class_weight_ptr, columns, WIDTH)
            spread += tl.sum(tl.where(columns < WIDTH, gaps, 0.0), axis=1)
        # The branches keep the masks out of all but two blocks of a row.
        holds_target = (start <= target) & (target < start + LANES * 8)
        if holds_target:
            own_level = tl.max(tl.where(columns == target, y, float("-inf")), axis=1)
            if WANTED.is_top1:
                earlier_peak = tl.maximum(lane_peak, tl.max(tl.where(columns < target, y, _FLOOR), axis=1))
        if start + LANES * 8 > WIDTH:
            if WANTED.mean_logits:
                level_sum += tl.sum(tl.where(columns < WIDTH, y, 0.0), axis=1)
            y = tl.where(columns < WIDTH, y, _FLOOR)
        elif WANTED.mean_logits:
            level_sum += tl.sum(y, axis=1)
        if WANTED.entropy:
            y = _floored(y)
        new_peak = tl.maximum(lane_peak, tl.max(y, axis=1))
        drop = lane_peak - new_peak
        decay = tl.exp2(drop * rate)
        d = y - new_peak[:, None]
        e = tl.exp2(d * rate)
        if upstream_ptr is not None:
            leads = (new_peak - origin) * rate
            written = tl.where(leads <= _MOST_LEAD, start + LANES * 8, written)
            ratios = (e * -tl.exp2(leads)[:, None]).to(tile_ptr.dtype.element_ty)
            tl.store(tile_ptr + columns, ratios, mask=(leads <= _MOST_LEAD)[:, None] & (columns < READABLE))
        if WANTED.entropy:
            moment = (moment + drop * mass) * decay + tl.sum(d * e, axis=1)
        if WANTED.log_sum_sq_probs:
            squares = squares * decay * decay + tl.sum(e * e, axis=1)
        block_mass = tl.sum(e, axis=1)
        mass = mass * decay + block_mass
        if holds_target:
            block_mass = tl.sum(tl.where(columns == target, 0.0, e), axis=1)
        other_mass = other_mass * decay + block_mass
        lane_peak = new_peak

    peak = tl.max(lane_peak, axis=0)
    own = tl.max(own_level, axis=0)
    drop = lane_peak - peak
    decay = tl.exp2(drop * rate)
    total = tl.sum(mass * decay, axis=0)
    others = tl.sum(other_mass * decay, axis=0)
    log_total = tl.where(own == peak, log1p(others), tl.log(total))

    if upstream_ptr is not None:
        lead = (peak - origin) * rate
        tl.debug_barrier()
        if lead > _MOST_LEAD:
            for start in range(0, WIDTH, LANES * 8):
                columns = start + offsets
                held = tl.load(tile_ptr + columns, mask=columns < READABLE)
                y = _level(held, columns, WIDTH, reading)
                grad = tl.where(start < written[:, None], held * tl.exp2(-lead), -tl.exp2((y - peak) * rate))
                tl.store(tile_ptr + columns, grad.to(tile_ptr.dtype.element_ty), mask=columns < READABLE)
            tl.debug_barrier()
        lift = tl.exp2(tl.where(lead > _MOST_LEAD, 0.0, lead))
        tl.store(tile_ptr + target, (others * lift).to(tile_ptr.dtype.element_ty))
        tl.store(upstream_ptr, total * lift)

    tl.store(summary_ptr + _LOGPROB, (own - peak) * scale - log_total)
    tl.store(summary_ptr + _PEAK, peak)
    tl.store(summary_ptr + _LOG_TOTAL, log_total)
    tl.store(summary_ptr + _MISS, others / total)
    tl.store(summary_ptr + _LOG_NORM, peak * scale + log_total)
    if reading.SMOOTHED:
        tl.store(summary_ptr + _SPREAD, tl.sum(spread, axis=0) * scale / WIDTH)
    if WANTED.entropy:
        tl.store(summary_ptr + _ENTROPY, tl.log(total) - tl.sum((moment + drop * mass) * decay, axis=0) * scale / total)
    if WANTED.mean_logits:
        tl.store(summary_ptr + _MEAN_LOGIT, tl.sum(level_sum, axis=0) * scale / WIDTH)
    if WANTED.is_top1:
        tl.store(summary_ptr + _IS_TOP1, ((own == peak) & (own > tl.max(earlier_peak, axis=0))).to(tl.float32))
    if WANTED.log_sum_sq_probs:
        tl.store(summary_ptr + _LOG_SUM_SQ, tl.log(tl.sum(squares * decay * decay, axis=0)) - 2.0 * log_total)


@triton.jit(do_not_specialize_on_alignment=["targets_ptr", "upstream_ptr"])
def summarise_kernel(
    tile_ptr: tl.tensor,
    tile_stride: tl.tensor,
    targets_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    reading: Reading,
    WANTED: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program a row."""
    row = tl.program_id(0).to(tl.int64)
    tile_ptr += row * tile_stride
    target = tl.load(targets_ptr + row).to(tl.int32)
    summary_ptr += row * _COLUMNS
    if upstream_ptr is not None:
        upstream_ptr += row
    padded: tl.constexpr = (WIDTH + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT * _ROW_ALIGNMENT
    summarise_row(tile_ptr, target, summary_ptr, upstream_ptr, reading, WANTED, WIDTH, padded, True, LANES)


@triton.jit
def differentiate_block(
    product: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    target: tl.tensor,
    summary_ptr: tl.tensor,
    logprob_grad: tl.tensor,
    entropy_grad: tl.tensor,
    reading: Reading,
    OBJECTIVE: tl.constexpr,
) -> tl.tensor:
    y = _level(product, columns, width, reading)
    log_p = (y - tl.load(summary_ptr + _PEAK)) * reading.scale - tl.load(summary_ptr + _LOG_TOTAL)
    p = tl.exp2(log_p * LOG2_E)
    grad = tl.where(columns == target, tl.load(summary_ptr + _MISS), -p)
    if OBJECTIVE:
        grad = grad * tl.load(summary_ptr + _OWN) + p * tl.load(summary_ptr + _SHIFT)
    if reading.SMOOTHED:
        grad += tl.load(summary_ptr + _EVEN) * _class_weights(reading.class_weight_ptr, columns, width)
    grad *= logprob_grad
    if entropy_grad is not None:
        grad -= p * (_floored(log_p) + tl.load(summary_ptr + _ENTROPY)) * entropy_grad
    if reading.CAPPED:
        grad *= 1.0 - y * y
    return grad


@triton.jit(
    do_not_specialize=["first_id"],
    do_not_specialize_on_alignment=["targets_ptr", "logprob_grad_ptr", "entropy_grad_ptr"],
)
def differentiate_kernel(
    tile_ptr: tl.tensor,
    tile_stride: tl.tensor,
    width: tl.tensor,
    first_id: tl.tensor,
    targets_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    logprob_grad_ptr: tl.tensor,
    entropy_grad_ptr: tl.tensor,
    reading: Reading,
    OBJECTIVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program a block of a row. The row's padding is overwritten too, which keeps every access wide."""
    blocks = (width + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < (width + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT * _ROW_ALIGNMENT
    pointers = tile_ptr + row * tile_stride + columns
    product = tl.load(pointers, mask=inside)
    target = (tl.load(targets_ptr + row) - first_id).to(tl.int32)
    summary_ptr += row * _COLUMNS
    logprob_grad = tl.load(logprob_grad_ptr + row)
    entropy_grad = None if entropy_grad_ptr is None else tl.load(entropy_grad_ptr + row)
    grad = differentiate_block(
        product, columns, width, target, summary_ptr, logprob_grad, entropy_grad, reading, OBJECTIVE
    )
    tl.store(pointers, grad.to(tile_ptr.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["rows", "factor_stride"], do_not_specialize_on_alignment=["factor_ptr"])
def rescale_kernel(
    total_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    factor_ptr: tl.tensor,
    factor_stride: tl.tensor,
    out_ptr: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program a block of several rows. Torch's own multiply-and-cast is far from the memory bandwidth."""
    blocks = (width + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (columns < width)
    total = tl.load(total_ptr + row * width + columns, mask=inside)
    scaled = total * tl.load(factor_ptr + row * factor_stride, mask=row < rows)
    tl.store(out_ptr + row * width + columns, scaled.to(out_ptr.dtype.element_ty), mask=inside)


def summarise(
    tile: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    summary: Tensor,
    transform: Transform,
    wanted: Wanted,
    objective: Objective | None = None,
    upstream: Tensor | None = None,
) -> None:
    """Fill `summary` from a tile that spans the whole vocabulary. See `torch_tiles.summarise` for `upstream`."""
    (rows, width), reading = tile.shape, reading_of(transform, bias, objective)
    with torch.cuda.device_of(tile):
        launcher(summarise_kernel, rows)(
            tile, tile.stride(0), targets, summary, upstream, reading, wanted, width, **SUMMARISE_LAUNCH
        )


def differentiate(
    tile: Tensor,
    bias: Tensor | None,
    first_id: int,
    targets: Tensor,
    summary: Tensor,
    transform: Transform,
    logprob_grad: Tensor,
    entropy_grad: Tensor | None,
    objective: Objective | None = None,
) -> None:
    """Overwrite a tile, whose first column is token `first_id`, with its gradient divided by `transform.slope`."""
    (rows, width), reading = tile.shape, reading_of(transform, bias, objective, first_id)
    arguments = tile, tile.stride(0), width, first_id, targets, summary, logprob_grad, entropy_grad
    programs = rows * ceil_div(width, DIFFERENTIATE_LAUNCH["BLOCK"])
    with torch.cuda.device_of(tile):
        launcher(differentiate_kernel, programs)(*arguments, reading, objective is not None, **DIFFERENTIATE_LAUNCH)


def rescale(total: Tensor, factor: Tensor, out: Tensor) -> None:
    """Write each row of a contiguous float32 matrix, times its factor, to `out`."""
    rows, width = total.shape
    programs = ceil_div(rows, RESCALE_LAUNCH["ROWS"]) * ceil_div(width, RESCALE_LAUNCH["BLOCK"])
    with torch.cuda.device_of(total):
        launcher(rescale_kernel, programs)(total, rows, width, factor, factor.stride(0), out, **RESCALE_LAUNCH)
