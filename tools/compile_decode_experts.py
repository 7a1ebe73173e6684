"""The launches of the routed experts' decode step, for compile_kernels.py. The weights are never touched."""

import numpy as np
import torch

from patchkit.kernels.decode.cache import Cache, Rows
from patchkit.kernels.decode.experts import MOST_RANK, ExpertStep
from patchkit.kernels.experts.stacks import Activation, Stack, address_of


def live_rows(count: int, live: int, device: torch.device) -> Rows:
    """The first ones are live."""
    numbers, ends = np.arange(count), (torch.arange(count, device=device) >= live).long()
    return Rows(Cache([], [np.arange(1)], numbers * 0, ends, 1), numbers, ends, numbers)


def _stack(shape: tuple[int, int, int], dtype: torch.dtype, rank: int, transposed: bool, bias: bool = False) -> Stack:
    experts, outputs, inputs = shape
    weight = torch.empty(experts, inputs, outputs, dtype=dtype).mT if transposed else torch.empty(shape, dtype=dtype)
    adapter = (torch.empty(experts, rank, inputs), torch.empty(experts, outputs, rank)) if rank else ()
    return Stack(weight, address_of(weight), weight.new_empty(experts, outputs) if bias else None, *adapter)


def _launch(up: Stack, down: Stack, activation: Activation, dtype: torch.dtype, slots: int, adds: bool) -> None:
    x, chosen = torch.zeros(2, up.weight.shape[2], dtype=dtype), torch.zeros(2, slots).long()
    added = torch.zeros(3, *x.shape) if adds else None
    ExpertStep(up, down, activation, dtype)(x, chosen, chosen.to(dtype), live_rows(2, 2, x.device), added)


def launch_decode_experts(dtype: torch.dtype, plain: bool) -> None:
    """Qwen3-30B-A3B's; or gpt-oss-20b's, with adapters and a shared expert's result."""
    if plain:
        up, down = (_stack(shape, dtype, 0, False) for shape in ((128, 1536, 2048), (128, 2048, 768)))
        _launch(up, down, Activation("silu"), dtype, 8, False)
    else:
        up, down = (_stack((32, outputs, 2880), dtype, 16, True, True) for outputs in (5760, 2880))
        _launch(up, down, Activation("clamped", True, 1.702, 7.0), dtype, 4, True)


def launch_largest_expert_tiles(dtype: torch.dtype) -> None:
    """The largest rank that a tile makes, and one beyond. Also float32 weights, and the other activations."""
    for stored, transposed, kind in (dtype, True, "gelu"), (torch.float32, False, "relu2"):
        up = _stack((3, 1024, 1024), stored, MOST_RANK, transposed)
        down = _stack((3, 1024, 1024 if kind == "relu2" else 512), stored, MOST_RANK + 1, transposed)
        _launch(up, down, Activation(kind), dtype, 2, False)
