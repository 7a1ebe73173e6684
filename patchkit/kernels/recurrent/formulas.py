"""What the recurrent kernels compute on one sequence, token by token. A module is held against these."""

import torch
from torch import Tensor
from torch.nn import functional

from patchkit.kernels.recurrent.convolution import Filter
from patchkit.kernels.recurrent.delta import Heads
from patchkit.kernels.recurrent.step import UNIT_EPS, Rule


def convolution(x: Tensor, conv: Filter) -> Tensor:
    """`x` is [tokens, channels], or if gated, three times as wide."""
    if conv.is_gated:
        b, c, x = x.chunk(3, 1)
        x = b * x
    taps = conv.weight.shape[2]
    windows = functional.pad(x, (0, 0, taps - 1, 0)).unfold(0, taps, 1)
    total = (windows * conv.weight[:, 0]).sum(2) + (0 if conv.bias is None else conv.bias)
    return c * total if conv.is_gated else functional.silu(total)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`x` is [tokens, heads, size], and the gate has those heads side by side."""
    return (x * (x.square().mean(2, keepdim=True) + eps).rsqrt() * weight).flatten(1) * functional.silu(gate)


def delta_net(qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, conv: Filter, rule: Rule, heads: Heads) -> Tensor:
    """The convolution, the gated delta rule and the gated norm."""
    keys, values, key_size, value_size = heads
    both, v = convolution(qkv, conv).split_with_sizes([2 * keys * key_size, values * value_size], 1)
    both, v = both.unflatten(1, (2 * keys, 1, key_size)), v.unflatten(1, (values, 1, value_size))
    both = both * (both.square().sum(3, keepdim=True) + UNIT_EPS).rsqrt()
    q, k = both.repeat_interleave(values // keys, 1).chunk(2, 1)
    decays = (-rule.log_rate.exp() * functional.softplus(a + rule.bias)).exp()[..., None, None]
    state, reads = qkv.new_zeros(values, key_size, value_size), []
    for query, key, value, decay, strength in zip(q, k, v, decays, b.sigmoid()[..., None, None], strict=True):
        state = state * decay
        state = torch.baddbmm(state, key.mT, strength * (value - key @ state))
        reads.append((query @ state)[:, 0] * key_size**-0.5)
    return gated_norm(torch.stack(reads), z, rule.norm_weight, rule.eps)
