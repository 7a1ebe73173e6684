"""Spare a pass's padding its backward pass, if it turns out to get no gradient.

No token attends to padding. So if the last states of all of it get zeros, so do its states in every layer, and each
layer can be recomputed and differentiated on the real tokens alone.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from patchkit.engine.layers.parts import Links, Reading
from patchkit.engine.layers.runner import Runner
from patchkit.engine.layers.work import Work
from patchkit.engine.reasons import Why
from patchkit.engine.request import Caller
from patchkit.engine.tokens import PackedTokens
from patchkit.kernels.second_order import first_order_only
from patchkit.patcher.report import JOURNAL


class SparingRunner(Runner):
    """For a pass whose layers get a gradient through the states that it watches, and in no other way."""

    def __init__(self, tokens: PackedTokens) -> None:
        super().__init__(tokens)
        self.first, self.is_spared = len(tokens.layout.columns), False  # the padding
        self._both = tokens, replace(tokens, padding=None, _prepared={})
        self._works: dict[Hashable, list[Work]] = {}  # for each kind of layer: on all the tokens, and on the real ones

    def __call__(
        self, reading: Reading, recompute: bool, x: Tensor, angles: Sequence[Tensor], links: Links
    ) -> list[Tensor]:
        (part, own, _), dtype = reading, reading.dtype or x.dtype
        has_backward = torch.is_grad_enabled() and (x.requires_grad or any(each.requires_grad for each in own))
        draws = any(each.draws for each in part.leaves)  # noise goes by the shape
        if not (recompute and has_backward) or draws or links.by_token or links.lends is not None:
            return super().__call__(reading, recompute, x, angles, links)
        angles = [each.contiguous() for each in angles]
        kind = part, dtype, len(angles), *[(each.shape, each.dtype, each.requires_grad) for each in own]
        with torch.cuda.device_of(x):
            if (works := self._works.get(kind)) is None:
                works = self._works[kind] = [Work(part, each, dtype, len(angles), own) for each in self._both]
                works[1].compile([*(each[:, : self.first] for each in (x, *angles)), *own], kind)
            return [_Layer.apply(x, self, works, angles, own, *[own[slot] for slot in works[0].trained])]

    def watch(self, states: Tensor, caller: Caller) -> None:
        """`states` are the backbone's last, [1, tokens, size]. Each backward pass waits for the device there, once."""

        def look(grad: Tensor | None) -> None:
            self.is_spared = grad is not None and not grad[:, self.first :].any()
            caller.record("skip-zero", "padding forward only" if self.is_spared else Why.PADDING_GRADIENT())
            JOURNAL.tokens.update(backward=self.is_spared * (self.first - count))

        if self._works:
            count = states.shape[1]
            states.register_hook(look)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, runner: Runner, works: list[Work], angles: Any, own: Any, *_: Tensor) -> Tensor:
        ctx.runner, ctx.works, ctx.angles, ctx.own = runner, works, angles, own
        ctx.save_for_backward(x)
        return works[0].forward([x, *angles, *own])[0]

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        is_spared, width = ctx.runner.is_spared, grad.shape[1]
        count = ctx.runner.first if is_spared else width
        given = [each[:, :count] for each in (grad, *ctx.saved_tensors, *ctx.angles)]
        grad, *found = ctx.works[is_spared].backward([*given, *ctx.own])
        return torch.nn.functional.pad(grad, (0, 0, 0, width - count)), None, None, None, None, *found
