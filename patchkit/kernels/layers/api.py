"""The layer kernels' public functions: argument checks, and the choice between Triton and torch."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from patchkit.kernels.backend import FLOAT_DTYPES, backend_for
from patchkit.kernels.checks import check_shape, check_tensor
from patchkit.kernels.layers import formulas

WIDEST_NORM = 16384  # a row must fit in one program's registers


@functools.cache
def _triton(kernel: str) -> Callable[..., Any]:
    return importlib.import_module(f"patchkit.kernels.layers.{kernel}").Function.apply


def _on_triton(x: Tensor) -> bool:
    return x.numel() > 0 and not torch.compiler.is_compiling() and backend_for(x.device.type) == "triton"


def _check(**tensors: tuple[Tensor | None, Sequence[int] | None]) -> None:
    """Each argument is a tensor, if given, and the shape that it must have, if any."""
    first: Any = next((name, tensor) for name, (tensor, _) in tensors.items())
    for name, (tensor, shape) in tensors.items():
        if tensor is not None or name not in ("bias", "residual", "up"):
            check_tensor(name, tensor, FLOAT_DTYPES, first)
        if tensor is not None and shape is not None:
            check_shape(name, tensor, tuple(shape))


def _last(x: object) -> Sequence[int] | None:
    return (x.shape[-1:] or (1,)) if isinstance(x, Tensor) else None


def _norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype | None,
    eps: float,
    offset: float,
    centred: bool,
) -> tuple[Tensor, Tensor]:
    _check(
        x=(x, None), residual=(residual, getattr(x, "shape", None)), weight=(weight, _last(x)), bias=(bias, _last(x))
    )
    dtype = dtype or (x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype))
    if _on_triton(x) and x.shape[-1] <= WIDEST_NORM:
        bias = None if bias is None else bias.contiguous()
        return _triton("norm")(x, residual, dtype, weight.contiguous(), bias, float(eps), float(offset), centred)
    total = x if residual is None else x + residual
    return formulas.norm(total, weight, bias, dtype, eps, offset, centred), total


def rms_norm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, *, offset: float = 0.0, dtype: torch.dtype | None = None
) -> Tensor:
    """x / sqrt(mean(x ** 2) + eps) * (offset + weight), over the last dimension, which may be one head.

    `offset` is 0 for Llama and OLMo and 1 for Gemma. The result has `dtype`, by default x's.
    """
    return _norm(x, None, weight, None, dtype, eps, offset, centred=False)[0]


def unweighted_rms_norm(x: Tensor, eps: float) -> Tensor:
    """For a caller that has checked that `x` suits the kernel."""
    return _triton("norm")(x, None, x.dtype, None, None, float(eps), 0.0, False)[0]


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    offset: float = 0.0,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual, ...)`, and that sum."""
    return _norm(x, residual, weight, None, dtype, eps, offset, centred=False)


def layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-5, *, dtype: torch.dtype | None = None
) -> Tensor:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias, over the last dimension. `dtype` is by default x's."""
    return _norm(x, None, weight, bias, dtype, eps, 0.0, centred=True)[0]


def rope_mismatch(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    """What is wrong with these shapes for `rope`, if anything."""
    if q.ndim != 4 or k.ndim != 4 or (q.shape[0], *q.shape[2:]) != (k.shape[0], *k.shape[2:]):
        return f"q and k must be [batch, heads, tokens, size] and differ only in heads, not {q.shape} and {k.shape}"
    batch, _, tokens, size = q.shape
    if cos.shape != sin.shape or cos.shape[:-1] not in ((batch, tokens), (1, tokens)):
        return f"cos and sin must be [{batch} or 1, {tokens}, rotated size], not {cos.shape} and {sin.shape}"
    if cos.shape[2] % 2 or not 0 < cos.shape[2] <= size:
        return f"the rotated size must be even and at most the head's {size}, not {cos.shape[2]}"
    return None


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    sections: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Rotate queries and keys, pairing each element of a head's first half with the same one of its second.

    Args:
        q: [batch, heads, tokens, size], in any layout.
        k: The same, perhaps with fewer heads.
        cos: [batch or 1, tokens, rotated size]. Elements of a head beyond the rotated size pass through.
        sin: As `cos`.
        sections: For Qwen2-VL's form, in which `cos` and `sin` have a first dimension of axes (time, height, width):
            how many frequencies each axis takes in turn.
        dtype: Of the results. By default each keeps its own.
    """
    _check(q=(q, None), k=(k, None), cos=(cos, None), sin=(sin, None))
    if sections is not None:
        if cos.ndim != 4 or 2 * sum(sections) != cos.shape[3]:
            raise ValueError(f"with these sections, cos must be [axes, batch, tokens, {2 * sum(sections)}]")
        cos, sin = (_by_axis(angles, sections) for angles in (cos, sin))
    if mismatch := rope_mismatch(q, k, cos, sin):
        raise ValueError(mismatch)
    if _on_triton(q) and not (cos.requires_grad or sin.requires_grad):
        return _triton("rope")(q, k, cos, sin, (dtype or q.dtype, dtype or k.dtype))
    return formulas.rotated(q, cos, sin, dtype or q.dtype), formulas.rotated(k, cos, sin, dtype or k.dtype)


def rope_of_one(x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
    """For a caller that has checked that `x` suits the kernel, as `rope`'s queries."""
    return _triton("rope")(x, x.new_empty(len(x), 0, *x.shape[2:]), cos, sin, (dtype, dtype))[0]


def _by_axis(angles: Tensor, sections: Sequence[int]) -> Tensor:
    pieces = angles.split([*sections, *sections], dim=3)
    return torch.cat([piece[index % len(angles)] for index, piece in enumerate(pieces)], dim=2)


def glu(gate: Tensor, up: Tensor | None = None, activation: str = "silu") -> Tensor:
    """activation(gate) * up: SwiGLU with `silu`, and GeGLU with `gelu` or its approximation `gelu_tanh`.

    Without `up`, the last dimension of `gate` holds the gate and then up.
    """
    _check(gate=(gate, None), up=(up, getattr(gate, "shape", None)))
    if activation not in formulas.ACTIVATIONS:
        raise ValueError(f"activation must be one of {', '.join(formulas.ACTIVATIONS)}, not {activation!r}")
    if up is None and (gate.ndim == 0 or gate.shape[-1] % 2):
        raise ValueError(f"without up, gate's last dimension must be even, but its shape is {list(gate.shape)}")
    if _on_triton(gate) and gate.ndim and (up is None or up.dtype == gate.dtype):
        return _triton("glu")(gate, up, activation)
    return formulas.glu(gate, up, activation)


def dynamic_tanh(x: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """weight * tanh(alpha * x) + bias, in x's dtype. `alpha` has one element; the others span the last dimension."""
    _check(x=(x, None), alpha=(alpha, None), weight=(weight, _last(x)), bias=(bias, _last(x)))
    if alpha.numel() != 1:
        raise ValueError(f"alpha must have one element, but has shape {list(alpha.shape)}")
    if _on_triton(x):
        return _triton("dyt")(x, alpha, weight.contiguous(), None if bias is None else bias.contiguous())
    return formulas.dynamic_tanh(x, alpha, weight, bias)


class DynamicTanh(nn.Module):
    """`dynamic_tanh` with trained parameters, to stand where a norm would (Zhu et al., 2025)."""

    def __init__(
        self,
        size: int,
        alpha: float = 0.5,
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.full((1,), float(alpha), device=device, dtype=dtype))
        self.weight = nn.Parameter(torch.ones(size, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros(size, device=device, dtype=dtype)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return dynamic_tanh(x, self.alpha, self.weight, self.bias)
