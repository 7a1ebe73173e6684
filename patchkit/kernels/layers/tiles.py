"""What the launchers share."""

import functools

import torch
import triton
from torch import Tensor


def ceil_div(length: int, size: int) -> int:
    return -(-length // size)


@functools.cache
def row_tile(width: int, elements: int, per_thread: int, widest: int = 2**30) -> dict[str, int]:
    """Launch options for a tile of about that many `elements`, which spans a row or `widest` of its columns."""
    block = min(triton.next_power_of_2(width), widest)
    rows = max(1, elements // block)
    return {"ROWS": rows, "BLOCK": block, "num_warps": min(max(rows * block // (32 * per_thread), 1), 16)}


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def as_rows(tensor: Tensor) -> Tensor:
    """[rows, last dimension], with each row's elements adjacent. Copies only if it must."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()
