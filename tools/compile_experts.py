"""The routed experts' launches, for compile_kernels.py."""

from collections import deque

import torch

from patchkit.kernels.experts import by_hand
from patchkit.kernels.experts.stacks import Activation, Stack, Trained
from patchkit.kernels.tape import Tape

# Experts, those of a token, the width, the inner width, the activation, and whether it has gpt-oss's layout and biases
Shape = tuple[int, int, int, int, Activation, bool]
SHAPES: dict[str, Shape] = {
    "qwen3-30b-a3b": (128, 8, 2048, 768, Activation("silu"), False),
    "gpt-oss-20b": (32, 4, 2880, 2880, Activation("clamped", True, 1.702, 7.0), True),
}


def launch_shape(shape: Shape, dtype: torch.dtype, stored: torch.dtype, rank: int, whole: bool = True) -> None:
    """Forward and backward, and if `whole`, the other two forward passes. Nothing runs, so the values mean nothing."""
    experts, slots, width, inner, activation, transposed = shape

    def stack(outputs: int, inputs: int) -> Stack:
        weight = torch.empty(experts, *((inputs, outputs) if transposed else (outputs, inputs)), dtype=stored)
        bias = torch.empty(experts, outputs, dtype=stored) if transposed else None
        plain = Stack(weight.mT if transposed else weight, torch.zeros(1, dtype=torch.int64), bias)
        a, b = torch.empty(experts, rank, inputs), torch.empty(outputs, rank, experts).permute(2, 0, 1)
        return plain._replace(a=a, b=b) if rank else plain

    described = stack(inner * (1 + activation.is_gated), width), stack(width, inner), activation
    x, chosen = torch.empty(5, width, dtype=dtype), torch.zeros(5, slots, dtype=torch.int64)
    tape: Tape = []
    by_hand.forward(x, chosen, gains := chosen.to(dtype), *described, tape)
    trained = Trained(adapter=True) if rank else Trained(True, transposed)
    by_hand.backward(x, *described, tape, (trained, trained), overwrites=True)
    if whole:
        by_hand.forward(x, chosen, gains, *described, deque(maxlen=0))
        by_hand.record(x, chosen, gains, *described, tape)


def launch_experts(dtype: torch.dtype, plain: bool) -> None:
    """A small shape, since these kernels are slow to compile. `launch_expert_forms` has the real ones."""
    if plain:
        launch_shape((8, 2, 64, 64, Activation("relu2"), False), dtype, dtype, 16, whole=False)


def launch_expert_forms(half: torch.dtype) -> None:
    """Both real shapes, with and without adapters, and then the largest needs of shared memory."""
    for shape in SHAPES.values():
        for rank in 0, 16:
            launch_shape(shape, half, half, rank)
    for dtype, stored in (half, half), (half, torch.float32), (torch.float32, torch.float32):
        launch_shape((512, 10, 1024, 512, Activation("gelu_tanh"), True), dtype, stored, 256, whole=False)
