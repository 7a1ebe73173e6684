"""`AttentionKernels` for a pass that also runs its padding."""

import functools
from typing import Any

import torch
from torch import Tensor

from patchkit.kernels.attention.by_hand import AttentionKernels, Sinks
from patchkit.kernels.attention.padding import Padding
from patchkit.kernels.second_order import own_graph
from patchkit.kernels.tape import Tape, pop


class PaddedKernels(AttentionKernels):
    """The padding's share goes through autograd, and so cannot be captured."""

    def __init__(self, padding: Padding, *settings: Any) -> None:
        super().__init__(padding.real, *settings)
        self._first = padding.first
        self._attend = functools.partial(padding.attend, scale=self.scale, window=self.window, softcap=self.softcap)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, tape: Tape, sinks: Sinks | None = None) -> Tensor:
        first = self._first
        key, value = key[:first], value[:first]
        real = super().forward(query[:first], key, value, tape, sinks)
        tape += value, key, query[first:]
        return torch.cat([real, self._attend(query[first:], key, value, sinks=sinks.scores if sinks else None)])

    def backward(
        self, grad: Tensor, tape: Tape, value_out: Tensor, sinks: Sinks | None = None
    ) -> tuple[Tensor, Tensor]:
        first, inputs = self._first, [pop(tape).detach().requires_grad_() for _ in range(3)]
        query, key = super().backward(grad[:first], tape, value_out[:first], sinks)
        scores = [sinks.scores.detach().float().requires_grad_()] if sinks else []
        with own_graph():
            mixed = self._attend(*inputs, sinks=scores[0] if scores else None)
        own_query = torch.zeros_like(mixed)
        if mixed.requires_grad:
            own_query, to_key, to_value, *to_sinks = torch.autograd.grad(mixed, inputs + scores, grad[first:])
            if sinks and sinks.grad is not None:
                sinks.grad.add_(to_sinks[0])
            key = key + to_key
            value_out[:first] += to_value
        value_out[first:] = 0
        return torch.cat([query, own_query]), torch.cat([key, key.new_zeros(len(own_query), *key.shape[1:])])
