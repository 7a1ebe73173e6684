"""The usual balancing loss of a mixture of experts, as a function of sums over tokens.

    loss = experts * sum over experts of (the share of tokens that choose it) * (its mean probability)

Both are means over all layers and all of a batch's unmasked tokens. So a token that several rows share needs only a
weight, and the loss of any set of rows follows from each row's sums.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from patchkit.engine.model.probe import attempt
from patchkit.engine.provenance.origins import is_foreign

# As transformers' `load_balancing_loss_func`: takes each layer's logits, the experts, a token's choices and a mask.
Function = Callable[[tuple[Tensor, ...], int, int, Tensor | None], Tensor]


class Routing(NamedTuple):
    """What a batch's routers gave."""

    logits: Sequence[Tensor]  # by layer: [tokens, experts]
    mask: Tensor | None  # the padded batch's
    origins: Tensor | None = None  # if the tokens are packed: the one that stands for each position of the batch

    def padded(self) -> tuple[Tensor, ...]:
        """The logits as stock has them, in which a shared token counts once for each row."""
        if self.origins is None:
            return tuple(self.logits)
        return tuple(each.flatten(0, -2).index_select(0, self.origins.flatten()) for each in self.logits)

    def loss(self, function: Function, choices: int) -> Tensor:
        """`function` of the padded batch. The usual one gets the packed tokens as one layer, with weights as a mask."""
        first, origins = self.logits[0], self.origins
        if origins is None or any(each.shape != first.shape for each in self.logits) or not is_usual(function):
            return function(self.padded(), first.shape[-1], choices, self.mask)
        counted = torch.ones_like(origins) if self.mask is None else self.mask.to(origins.device)
        weights = first.new_zeros(first.shape[:-1].numel(), dtype=torch.float32)
        weights.index_add_(0, origins.flatten(), counted.flatten().float())
        joined = torch.stack([*self.logits]).flatten(0, -2).float()
        return function((joined,), first.shape[-1], choices, weights.repeat(1, len(self.logits)))

    @torch.no_grad()
    def row_sums(self, choices: int) -> Tensor:
        """[rows, 2, experts]: how often each is chosen, and the sum of its probabilities. It needs a mask."""
        assert self.mask is not None
        sums = self.logits[0].new_zeros(
            self.logits[0].shape[:-1].numel(), 2, self.logits[0].shape[-1], dtype=torch.float32
        )
        for logits in self.logits:
            probabilities = logits.flatten(0, -2).softmax(-1, dtype=torch.float32)
            chosen = probabilities.topk(choices).indices
            sums[:, 0].scatter_add_(1, chosen, sums.new_ones(()).expand(chosen.shape))
            sums[:, 1] += probabilities
        sums = sums.unflatten(0, self.mask.shape) if self.origins is None else sums[self.origins]
        return (sums * self.mask.to(sums.device)[..., None, None]).sum(1)


def loss_from(sums: Tensor) -> Tensor:
    """From [..., 2, experts]. A token's probabilities add up to one, so their total counts the tokens."""
    counts, probabilities = sums.unbind(-2)
    return sums.shape[-1] * (counts * probabilities).sum(-1) / probabilities.sum(-1) ** 2


def made_up(experts: int, device: torch.device) -> Routing:
    """Two layers that favour different experts, on two rows, of which one is padded."""
    noise = torch.randn(2, 8, experts, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    mask = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]], device=device)
    return Routing((noise + noise[:, :1]).to(device).unbind(), mask)


def is_loss_of(routing: Routing, choices: int, value: object) -> bool:
    usual = loss_from(routing.row_sums(choices).sum(0))
    return isinstance(value, Tensor) and value.numel() == 1 and bool((value - usual).abs() <= 1e-5 * usual)


@functools.cache
def is_usual(function: Function) -> bool:
    """Whether it is known code that computes this formula, and reads its mask as weights."""

    def agrees() -> bool:
        plain = made_up(5, torch.device("cpu"))
        weighted = Routing(plain.logits[:1], torch.tensor([[3.0, 0.0, 1.0, 2.0] * 2], device="cpu"))
        return all(is_loss_of(each, 2, function(each.padded(), 5, 2, each.mask)) for each in (plain, weighted))

    return not is_foreign(function) and attempt(agrees) is True
