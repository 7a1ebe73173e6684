"""The experts in plain torch, one after another: the reference for the kernels."""

import torch
from torch import Tensor

from patchkit.kernels.experts.stacks import Activation, Stack
from patchkit.kernels.layers.formulas import ACTIVATIONS


def activated(x: Tensor, activation: Activation) -> Tensor:
    if not activation.is_gated:
        return x.relu().square()
    gate, values = (x[..., ::2], x[..., 1::2]) if activation.interleaved else x.chunk(2, -1)
    if activation.kind != "clamped":
        return ACTIVATIONS[activation.kind](gate) * values
    gate, values = gate.clamp(max=activation.limit), values.clamp(-activation.limit, activation.limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (values + 1)


def _mapped(x: Tensor, stack: Stack, expert: int) -> Tensor:
    out = x @ stack.weight[expert].to(x.dtype).T
    if stack.a is not None and stack.b is not None:
        out = out + stack.scale * x @ stack.a[expert].to(x.dtype).T @ stack.b[expert].to(x.dtype).T
    return out if stack.bias is None else out + stack.bias[expert].to(x.dtype)


def routed(x: Tensor, chosen: Tensor, gains: Tensor, up: Stack, down: Stack, activation: Activation) -> Tensor:
    """In the dtype of x, [tokens, width]. `chosen` and `gains` are [tokens, experts a token]."""
    total = torch.zeros_like(x)
    for expert in range(len(up.weight)):
        tokens, slots = torch.where(chosen == expert)
        out = _mapped(activated(_mapped(x[tokens], up, expert), activation), down, expert)
        total = total.index_add(0, tokens, out * gains[tokens, slots, None].to(x.dtype))
    return total
