"""The gated delta rule after two projections, whose outputs go by key head: q, k, v and z in one, and b and a."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from patchkit.engine.layers.parts import DecodeFrame, Footprint, Frame
from patchkit.engine.layers.token_mixers.delta_net import DeltaNet, widths_of
from patchkit.engine.tokens import PackedTokens
from patchkit.kernels.recurrent.delta import Heads


def _pairs(interleaved: Tensor, arranged: Tensor, heads: Heads) -> Iterator[tuple[Tensor, Tensor]]:
    """Each of the six, as [..., key heads, its width for one], in the two."""
    group = heads.values // heads.keys
    sizes = [heads.key_size] * 2 + [group * heads.value_size] * 2 + [group] * 2
    halves = interleaved.split_with_sizes([heads.keys * sum(sizes[:4]), heads.keys * sum(sizes[4:])], -1)
    wide, narrow = (each.unflatten(-1, (heads.keys, -1)) for each in halves)
    own = *wide.split_with_sizes(sizes[:4], -1), *narrow.split_with_sizes(sizes[4:], -1)
    whole = arranged.split_with_sizes([heads.keys * size for size in sizes], -1)
    return zip(own, (each.unflatten(-1, (heads.keys, -1)) for each in whole), strict=True)


@dataclass(frozen=True)
class InterleavedDeltaNet(DeltaNet):
    """It copies its input into the other order, and its gradient back."""

    projections: ClassVar[Sequence[str]] = "in_proj_qkvz", "in_proj_ba"

    @staticmethod
    def arranged(x: Tensor, heads: Heads) -> Tensor:
        for source, target in _pairs(x, out := torch.empty_like(x), heads):
            target.copy_(source)
        return out

    def prepare(self, tokens: PackedTokens, dtype: torch.dtype) -> Footprint:
        needs, copy = super().prepare(tokens, dtype), len(tokens.tree.previous) * sum(widths_of(self.heads))
        return needs._replace(kept=needs.kept + copy)

    def forward(self, x: Tensor, frame: Frame) -> Tensor:
        return super().forward(self.arranged(x, self.heads), frame)

    def backward(self, grad: Tensor, frame: Frame) -> Tensor:
        grad = super().backward(grad, frame)
        for target, source in _pairs(out := torch.empty_like(grad), grad, self.heads):
            target.copy_(source)
        return out

    def step(self, pieces: Sequence[Tensor], frame: DecodeFrame) -> Tensor:
        x, gates = self.arranged(pieces[0], self.heads), 2 * self.heads.values
        return super().step([x[..., :-gates].contiguous(), x[..., -gates:].contiguous()], frame)
