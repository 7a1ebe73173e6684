"""The layer kernels in plain torch: for other devices, and for second derivatives."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}


def norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype, eps: float, offset: float, centred: bool
) -> Tensor:
    wide = x.float()
    wide = wide - wide.mean(-1, keepdim=True) if centred else wide
    out = wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    out = out if weight is None else out * (weight.float() + offset)
    return (out if bias is None else out + bias).to(dtype)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
    half = cos.shape[2] // 2
    low, high, rest = x.float().split([half, half, x.shape[3] - 2 * half], dim=3)
    turned = torch.cat([low, high], dim=3) * cos[:, None] + torch.cat([-high, low], dim=3) * sin[:, None]
    return torch.cat([turned, rest], dim=3).to(dtype)


def glu(gate: Tensor, up: Tensor | None, activation: str) -> Tensor:
    gate, up = gate.chunk(2, dim=-1) if up is None else (gate, up)
    return (ACTIVATIONS[activation](gate.float()) * up).to(torch.promote_types(gate.dtype, up.dtype))


def dynamic_tanh(x: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = weight * (alpha.reshape(()).float() * x.float()).tanh()
    return (out if bias is None else out + bias).to(x.dtype)
