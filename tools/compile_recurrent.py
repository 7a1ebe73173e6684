"""The launches of the recurrent mixers' convolutions, gated norm and decode steps, for compile_kernels.py."""

import numpy as np
import torch
from torch import Tensor

from patchkit.kernels.decode.cache import Cache, Ends, Rows
from patchkit.kernels.recurrent import convolution, gated_norm, step
from patchkit.kernels.recurrent.reach import reach_of
from patchkit.kernels.recurrent.tree import NOTHING, Tree


def launch_recurrent(dtype: torch.dtype, plain: bool) -> None:
    """Frozen, at usual sizes; or trained, in float32, with biases, given states and three values to a key."""

    def new(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=dtype)

    def parameter(*shape: int) -> Tensor:
        return new(*shape) if plain else torch.zeros(shape)

    tree = Tree(np.array([NOTHING, 0, 1, 1, 3]), np.array([1]), torch.device("cpu"))
    heads, size, numbers = 16 if plain else 48, 128, np.arange(2)
    channels, values = (32 + heads) * size, heads * size
    for width, taps, stride, is_gated in (2048, 3, 6144, True), (channels, 4, channels + values + 2 * heads, False):
        conv = convolution.Filter(parameter(width, 1, taps), None if plain else parameter(width), is_gated)
        x, reach, history = new(5, stride), reach_of(tree, taps), new(2, taps - 1, width)
        out = convolution.forward(x, conv, reach, None if plain else history)
        convolution.last_inputs(x, conv, reach, None if plain else history)
        convolution.backward(out, x, conv, reach, x, not plain)
        rows = Rows(Cache([Ends([history])], [numbers], numbers * 0, torch.zeros(2).long(), 9), numbers, x, numbers)
        if is_gated:
            step.convolution_step(torch.zeros(2, 2, stride), conv, history, rows, dtype)
    rule = step.Rule(parameter(heads), parameter(heads), parameter(size), 1e-6)
    read, gate = new(5, heads, size), x[:, channels : channels + values]
    out = gated_norm.forward(read, gate, rule.norm_weight, rule.eps)
    gated_norm.backward(out, read, gate, rule.norm_weight, rule.eps, gate, not plain)
    joined, gates = torch.zeros(2, 2, channels + values), torch.zeros(8, 2, 2 * heads)
    step.delta_step(joined, gates, conv, rule, history, torch.zeros(2, heads, size, size), rows, dtype)
