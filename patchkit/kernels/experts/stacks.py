"""What describes a module's experts."""

from typing import NamedTuple

import torch
from torch import Tensor


class Activation(NamedTuple):
    """A gate and its values are the halves of the first product, or if `interleaved`, its even and odd columns.

    Kinds: those of the GLU kernel; "relu2", which has no gate; and gpt-oss's "clamped", which is
    g * sigmoid(alpha * g) * (v + 1), with g at most `limit` and v within it either way.
    """

    kind: str
    interleaved: bool = False
    alpha: float = 1.0
    limit: float = 0.0

    @property
    def is_gated(self) -> bool:
        return self.kind != "relu2"


class Stack(NamedTuple):
    """One linear map for each expert: x @ (weight + scale * b @ a).T + bias. Each tensor has any float dtype.

    Kernels find the weight at its `address`, and take only its shape, strides and dtype from `weight`, which may be
    on the meta device. So a CUDA graph serves every layer, and copies none of their weights.
    """

    weight: Tensor  # [experts, outputs, inputs]: contiguous, or the transpose of that in its last two dimensions
    address: Tensor  # one int64, on the device, and a multiple of 16
    bias: Tensor | None = None  # [experts, outputs]
    a: Tensor | None = None  # [experts, rank, inputs], contiguous
    b: Tensor | None = None  # [experts, outputs, rank], a view of PEFT's contiguous [outputs, rank, experts]
    scale: float = 1.0


class Trained(NamedTuple):
    """Which of a stack's tensors need a gradient."""

    weight: bool = False
    bias: bool = False
    adapter: bool = False


class Gradients(NamedTuple):
    """Each has its tensor's shape, strides and dtype."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None


def address_of(weight: Tensor) -> Tensor:
    return torch.full((1,), weight.data_ptr(), dtype=torch.int64, device=weight.device)
