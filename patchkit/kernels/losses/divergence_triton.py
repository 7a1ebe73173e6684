"""`divergence` in Triton, on the tiles of `paired`.

Each tile is read three times: for its normalisers, for the sums that need them, and for the gradient that needs the
sums, which overwrites the student's tile. A hard term at another temperature or width reads the student's once more.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.head import layout
from patchkit.kernels.head.layout import Transform
from patchkit.kernels.launcher import ceil_div, launcher
from patchkit.kernels.losses import divergence
from patchkit.kernels.losses.divergence import Mixture
from patchkit.kernels.losses.paired import row_units
from patchkit.kernels.losses.projection import Projection
from patchkit.kernels.triton_math import FLAGS, LOG2_E, log1p, tanh

_DIVERGENCE = tl.constexpr(divergence.DIVERGENCE)
_CROSS_ENTROPY = tl.constexpr(divergence.CROSS_ENTROPY)
_ENTROPY = tl.constexpr(divergence.ENTROPY)
_LARGEST_LOG_RATIO = tl.constexpr(divergence.LARGEST_LOG_RATIO)
_ROW_ALIGNMENT = tl.constexpr(layout.ROW_ALIGNMENT)
_FLOOR = tl.constexpr(layout.FLOOR)

NORMALISE_LAUNCH = {"BLOCK": 2048, "num_warps": 8}
DIVERGENCE_LAUNCH = {"BLOCK": 1024, "num_warps": 4}
GRADIENT_LAUNCH = {"BLOCK": 2048, "num_warps": 4}


class _Side(NamedTuple):
    """The student's tile or the teacher's, and what makes logits of it."""

    tile_ptr: tl.tensor
    stride: tl.tensor
    bias_ptr: tl.tensor
    inner: tl.float32
    outer: tl.float32
    CAPPED: tl.constexpr


@triton.jit
def _read(row_ptr: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Reads into the row's padding, which keeps the loads wide."""
    return tl.load(row_ptr + columns, mask=columns < (WIDTH + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT * _ROW_ALIGNMENT)


@triton.jit
def _logits(product: tl.tensor, columns: tl.tensor, side: _Side, WIDTH: tl.constexpr) -> tl.tensor:
    """Before the temperature, and at the floor from WIDTH on."""
    z = product.to(tl.float32)
    if side.bias_ptr is not None:
        z += tl.load(side.bias_ptr + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    z *= side.inner
    if side.CAPPED:
        z = side.outer * tanh(z)
    return tl.where(columns < WIDTH, tl.maximum(z, _FLOOR, propagate_nan=tl.PropagateNan.ALL), _FLOOR)


@triton.jit
def _log_probs(z: tl.tensor, normaliser_ptr: tl.tensor, coldness: tl.float32) -> tl.tensor:
    return (z - tl.load(normaliser_ptr)) * coldness - tl.load(normaliser_ptr + 1)


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)


@triton.jit
def _small_expm1(x: tl.tensor) -> tl.tensor:
    """For |x| < 1/4."""
    return x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))))


@triton.jit
def _expm1(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < 0.25, _small_expm1(tl.clamp(x, -0.25, 0.25)), _exp(x) - 1.0)


@triton.jit
def _excess(minor: tl.tensor, major: tl.tensor, t: tl.tensor) -> tl.tensor:
    """minor - major."""
    return tl.where(tl.abs(t) < 0.25, major * _small_expm1(tl.clamp(t, -0.25, 0.25)), minor - major)


@triton.jit
def normalise_kernel(
    side: _Side, normalisers_ptr: tl.tensor, coldness: tl.float32, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """One program a row: its peak, and log(sum(exp((z - peak) * coldness))).

    Each column of the block keeps its own peak, and the mass of the rest beside it, at one exponential an element.
    """
    row = tl.program_id(0).to(tl.int64)
    tile_ptr = side.tile_ptr + row * side.stride
    offsets = tl.arange(0, BLOCK)
    peaks, rests = tl.full([BLOCK], _FLOOR, tl.float32), tl.zeros([BLOCK], tl.float32)
    product = _read(tile_ptr, offsets, WIDTH)
    for start in range(0, WIDTH, BLOCK):
        z = _logits(product, start + offsets, side, WIDTH)
        product = _read(tile_ptr, start + BLOCK + offsets, WIDTH)  # one block ahead
        lesser = tl.exp2(tl.abs(z - peaks) * (-coldness * LOG2_E))
        rests = tl.where(z > peaks, rests * lesser, rests) + lesser
        peaks = tl.maximum(peaks, z)
    peak = tl.max(peaks, axis=0)
    ties = tl.sum((peaks == peak).to(tl.float32), axis=0) - 1.0
    rest = tl.sum(tl.where(peaks == peak, rests, (rests + 1.0) * _exp((peaks - peak) * coldness)), axis=0)
    tl.store(normalisers_ptr + 2 * row, peak)
    tl.store(normalisers_ptr + 2 * row + 1, log1p(rest + ties))


@triton.jit(do_not_specialize_on_alignment=["targets_ptr", "terms_ptr"])
def divergence_kernel(
    student: _Side,
    teacher: _Side,
    student_normalisers_ptr: tl.tensor,
    teacher_normalisers_ptr: tl.tensor,
    hard_normalisers_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    centres_ptr: tl.tensor,
    coldness: tl.float32,
    share: tl.float32,
    MIXED: tl.constexpr,
    STUDENT_IS_MAJOR: tl.constexpr,
    SHARED: tl.constexpr,
    WIDTH: tl.constexpr,
    terms_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program a row: its terms, and its centre sum(q h), where h lacks the factor 1 - beta."""
    row = tl.program_id(0).to(tl.int64)
    tile_ptr = student.tile_ptr + row * student.stride
    teacher_ptr = teacher.tile_ptr + row * teacher.stride
    offsets = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    total = tl.zeros([BLOCK // 8], tl.float32)
    centre, entropy = total, total
    product, teacher_product = _read(tile_ptr, offsets, SHARED), _read(teacher_ptr, offsets, SHARED)
    for start in range(0, SHARED, BLOCK):
        columns = start + offsets
        z = _logits(product, columns, student, SHARED)
        y = _logits(teacher_product, columns, teacher, SHARED)
        product, teacher_product = _read(tile_ptr, columns + BLOCK, SHARED), _read(teacher_ptr, columns + BLOCK, SHARED)
        log_q = _log_probs(z, student_normalisers_ptr + 2 * row, coldness)
        log_p = _log_probs(y, teacher_normalisers_ptr + 2 * row, coldness)
        q, p = _exp(log_q), _exp(log_p)
        if STUDENT_IS_MAJOR:
            major, minor, t = q, p, log_p - log_q
        else:
            major, minor, t = p, q, log_q - log_p
        if MIXED:
            t = tl.minimum(t, _LARGEST_LOG_RATIO)
            lift = log1p(share * _expm1(t))
            total += tl.sum(share * minor * t - (major + share * (minor - major)) * lift, axis=1)
            centre += tl.sum(q * (-lift if STUDENT_IS_MAJOR else t - lift), axis=1)
        else:
            total += tl.sum(minor * t - _excess(minor, major, t), axis=1)
            if not STUDENT_IS_MAJOR:
                centre += tl.sum(q * t, axis=1)
        entropy -= tl.sum(q * log_q, axis=1)

    cross_entropy = 0.0
    if hard_normalisers_ptr is not None:
        target = tl.load(targets_ptr + row)
        own = _logits(tl.load(tile_ptr + target), target, student, WIDTH)
        cross_entropy = -_log_probs(own, hard_normalisers_ptr + 2 * row, 1.0)
    tl.store(terms_ptr + 3 * row + _DIVERGENCE, tl.sum(total, axis=0))
    tl.store(terms_ptr + 3 * row + _CROSS_ENTROPY, cross_entropy)
    tl.store(terms_ptr + 3 * row + _ENTROPY, tl.sum(entropy, axis=0))
    tl.store(centres_ptr + row, tl.sum(centre, axis=0))


@triton.jit(do_not_specialize_on_alignment=["targets_ptr"])
def divergence_gradient_kernel(
    student: _Side,
    teacher: _Side,
    student_normalisers_ptr: tl.tensor,
    teacher_normalisers_ptr: tl.tensor,
    hard_normalisers_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    centres_ptr: tl.tensor,
    coldness: tl.float32,
    share: tl.float32,
    MIXED: tl.constexpr,
    STUDENT_IS_MAJOR: tl.constexpr,
    SHARED: tl.constexpr,
    WIDTH: tl.constexpr,
    soft_factor: tl.float32,
    hard_factor: tl.float32,
    units_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program a block of a row. The row's padding is overwritten too."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    tile_ptr = student.tile_ptr + row * student.stride
    z = _logits(_read(tile_ptr, columns, WIDTH), columns, student, WIDTH)
    teacher_product = _read(teacher.tile_ptr + row * teacher.stride, columns, SHARED)
    y = _logits(teacher_product, columns, teacher, SHARED)
    shared = z if SHARED == WIDTH else tl.where(columns < SHARED, z, _FLOOR)
    log_q = _log_probs(shared, student_normalisers_ptr + 2 * row, coldness)
    log_p = _log_probs(y, teacher_normalisers_ptr + 2 * row, coldness)
    q, t = _exp(log_q), log_p - log_q if STUDENT_IS_MAJOR else log_q - log_p
    if MIXED:
        t = tl.minimum(t, _LARGEST_LOG_RATIO)
        lift = log1p(share * _expm1(t))
        grad = q * ((-lift if STUDENT_IS_MAJOR else t - lift) - tl.load(centres_ptr + row))
    elif STUDENT_IS_MAJOR:
        grad = -_excess(_exp(log_p), q, t)
    else:
        grad = q * (t - tl.load(centres_ptr + row))
    grad *= soft_factor

    if hard_normalisers_ptr is not None:
        target = tl.load(targets_ptr + row).to(tl.int32)
        log_hard = _log_probs(z, hard_normalisers_ptr + 2 * row, 1.0)
        hard = _exp(log_hard)
        if target // BLOCK == tl.program_id(0) % blocks:
            hard = tl.where(columns == target, _expm1(log_hard), hard)
        grad += hard_factor * hard
    if student.CAPPED:
        grad *= 1.0 - (z / student.outer) * tl.where(columns < WIDTH, z / student.outer, 0.0)
    if units_ptr is not None:
        grad *= 1.0 / tl.load(units_ptr + row)
    inside = columns < (WIDTH + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT * _ROW_ALIGNMENT
    tl.store(tile_ptr + columns, grad.to(tile_ptr.dtype.element_ty), mask=inside)


def _side(tile: Tensor, model: Projection) -> _Side:
    inner, outer, capped = Transform.of(model.logit_scale, model.softcap, 1.0)
    return _Side(tile, tile.stride(0), model.bias, inner, outer, FLAGS[capped])


def _normalisers(tile: Tensor, model: Projection, temperature: float, width: int) -> Tensor:
    found = tile.new_empty(len(tile), 2, dtype=torch.float32)
    launcher(normalise_kernel, len(tile))(_side(tile, model), found, 1 / temperature, width, **NORMALISE_LAUNCH)
    return found


def compare(
    tile: Tensor,
    teacher_tile: Tensor,
    student: Projection,
    teacher: Projection,
    targets: Tensor,
    mixture: Mixture,
    terms: Tensor,
    training: bool,
) -> Tensor | None:
    """Fill `terms`. In `training`, go on as a `paired.Comparison` does, and return its units."""
    (rows, width), shared = tile.shape, teacher_tile.shape[1]
    with torch.cuda.device_of(tile):
        soft, hard = _normalisers(tile, student, mixture.temperature, shared), None
        if mixture.hard_weight:
            hard = soft if (mixture.temperature, shared) == (1, width) else _normalisers(tile, student, 1.0, width)
        centres = terms.new_empty(rows)
        arguments = (
            _side(tile, student),
            _side(teacher_tile, teacher),
            *(soft, _normalisers(teacher_tile, teacher, mixture.temperature, shared), hard, targets, centres),
            *(1 / mixture.temperature, mixture.minor_share, mixture.minor_share > 0, mixture.student_is_major),
            *(shared, width),
        )
        launcher(divergence_kernel, rows)(*arguments, terms, **DIVERGENCE_LAUNCH)
        if not training:
            return None

        soft_factor = student.logit_scale * mixture.soft_weight / mixture.temperature * (1 - mixture.beta or 1)
        hard_factor, units = student.logit_scale * mixture.hard_weight, None
        if tile.dtype == torch.float16:  # no |q (h - centre)| exceeds 1 + centre
            units = row_units(abs(soft_factor) * (1 + centres.abs()) + abs(hard_factor))
        programs = rows * ceil_div(width, GRADIENT_LAUNCH["BLOCK"])
        launcher(divergence_gradient_kernel, programs)(*arguments, soft_factor, hard_factor, units, **GRADIENT_LAUNCH)
        return units
