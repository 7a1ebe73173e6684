"""The row operations in Triton: the head's arithmetic, on rows that have no padding and may be skipped."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.head import layout
from patchkit.kernels.head.triton_tiles import Reading, differentiate_block, reading_of, summarise_row
from patchkit.kernels.launcher import ceil_div, launcher
from patchkit.kernels.losses.rows import Scoring, Upstream

_SCORED = tl.constexpr(layout.SCORED)
_COLUMNS = tl.constexpr(layout.COLUMNS)
_COLUMN_SLOTS = tl.constexpr(triton.next_power_of_2(layout.COLUMNS))

SUMMARISE_LAUNCH = {"LANES": 256, "num_warps": 4}
DIFFERENTIATE_LAUNCH = {"BLOCK": 2048, "num_warps": 4}
UNALIGNED_DIFFERENTIATE_LAUNCH = {"BLOCK": 2048, "num_warps": 8}


@triton.jit(do_not_specialize=["length"], do_not_specialize_on_alignment=["targets_ptr", "mask_ptr"])
def summarise_logits_kernel(
    logits_ptr: tl.tensor,
    batch_stride: tl.tensor,
    position_stride: tl.tensor,
    length: tl.tensor,
    targets_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    reading: Reading,
    WANTED: tl.constexpr,
    IGNORE_INDEX: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program a target."""
    token = tl.program_id(0)
    summary_ptr += token.to(tl.int64) * _COLUMNS
    target = tl.load(targets_ptr + token)
    scored = token >= 0
    if mask_ptr is not None:
        scored &= tl.load(mask_ptr + token) != 0
    if IGNORE_INDEX is not None:
        scored &= target != IGNORE_INDEX
    if scored & (target >= 0) & (target < WIDTH):
        sequence, position = (token // length).to(tl.int64), (token % length).to(tl.int64)
        row_ptr = logits_ptr + sequence * batch_stride + position * position_stride
        summarise_row(row_ptr, target.to(tl.int32), summary_ptr, None, reading, WANTED, WIDTH, WIDTH, ALIGNED, LANES)
    else:
        slots = tl.arange(0, _COLUMN_SLOTS)
        tl.store(summary_ptr + slots, tl.where(scored, float("nan"), 0.0), mask=(slots < _COLUMNS) & (slots != _SCORED))
    tl.store(summary_ptr + _SCORED, scored.to(tl.float32))


@triton.jit(
    do_not_specialize=["positions", "length"],
    do_not_specialize_on_alignment=["targets_ptr", "logprob_grad_ptr", "entropy_grad_ptr", "factor_ptr"],
)
def differentiate_logits_kernel(
    logits_ptr: tl.tensor,
    batch_stride: tl.tensor,
    position_stride: tl.tensor,
    out_ptr: tl.tensor,
    out_batch_stride: tl.tensor,
    out_position_stride: tl.tensor,
    positions: tl.tensor,
    length: tl.tensor,
    targets_ptr: tl.tensor,
    summary_ptr: tl.tensor,
    logprob_grad_ptr: tl.tensor,
    entropy_grad_ptr: tl.tensor,
    factor_ptr: tl.tensor,
    slope: tl.float32,
    reading: Reading,
    OBJECTIVE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program a block of a row."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = tl.program_id(0) // blocks
    sequence, position = (row // positions).to(tl.int64), (row % positions).to(tl.int64)
    token = sequence * length + position
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    summary_ptr += token * _COLUMNS
    grad = tl.zeros([BLOCK], tl.float32)
    if tl.load(summary_ptr + _SCORED, mask=position < length, other=0.0) != 0:
        product = tl.load(logits_ptr + sequence * batch_stride + position * position_stride + columns, columns < WIDTH)
        logprob_grad = slope
        if logprob_grad_ptr is not None:
            logprob_grad *= tl.load(logprob_grad_ptr + token)
        if factor_ptr is not None:
            logprob_grad *= tl.load(factor_ptr)
        target = tl.load(targets_ptr + token).to(tl.int32)
        entropy_grad = None if entropy_grad_ptr is None else tl.load(entropy_grad_ptr + token) * slope
        grad = differentiate_block(
            product, columns, WIDTH, target, summary_ptr, logprob_grad, entropy_grad, reading, OBJECTIVE
        )
    out_ptr += sequence * out_batch_stride + position * out_position_stride
    tl.store(out_ptr + columns, grad.to(out_ptr.dtype.element_ty), mask=columns < WIDTH)


def _aligned(rows: Tensor) -> bool:
    """Whether Triton can tell that wide accesses are safe."""
    return (rows.data_ptr() | rows.stride(0) | rows.stride(1)) % 16 == 0 and rows.shape[2] % 8 == 0


def summarise(logits: Tensor, targets: Tensor, mask: Tensor | None, scoring: Scoring) -> Tensor:
    """An id outside the vocabulary gets a summary of NaN."""
    summary = logits.new_empty((*targets.shape, layout.COLUMNS), dtype=torch.float32)
    with torch.cuda.device_of(logits):
        launcher(summarise_logits_kernel, targets.numel())(
            logits,
            *logits.stride()[:2],
            targets.shape[1],
            targets,
            mask,
            summary,
            reading_of(scoring.transform, None, scoring.objective),
            scoring.wanted,
            scoring.ignore_index,
            logits.shape[2],
            _aligned(logits),
            **SUMMARISE_LAUNCH,
        )
    return summary


def differentiate(
    logits: Tensor, targets: Tensor, summary: Tensor, scoring: Scoring, upstream: Upstream, out: Tensor
) -> None:
    """Write the gradient to `out`, which may be `logits`."""
    batch, positions, width = logits.shape
    launch = DIFFERENTIATE_LAUNCH if _aligned(logits) else UNALIGNED_DIFFERENTIATE_LAUNCH
    with torch.cuda.device_of(logits):
        launcher(differentiate_logits_kernel, batch * positions * ceil_div(width, launch["BLOCK"]))(
            logits,
            *logits.stride()[:2],
            out,
            *out.stride()[:2],
            positions,
            targets.shape[1],
            targets,
            summary,
            *[None if grad is None else grad.contiguous() for grad in upstream],
            scoring.transform.slope,
            reading_of(scoring.transform, None, scoring.objective),
            scoring.objective is not None,
            width,
            **launch,
        )
