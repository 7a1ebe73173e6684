"""The glue that makes mixers a decoder layer. For each block in turn: stream += gain * [norm] mixer([norm] stream)."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from patchkit.engine.layers.norm import NormOf, RMSNorm
from patchkit.engine.layers.parts import Frame, Part, Reader, Recipe


class Block(NamedTuple):
    before: RMSNorm | None  # its kernel also makes the sum that the block before ends with
    parts: tuple[Part, ...]  # the mixer's, and then any norm
    gain: float


@dataclass(frozen=True)
class Layer(Part):
    blocks: tuple[Block, ...]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.blocks)

    @functools.cached_property
    def leaves(self) -> Sequence[Part]:
        return [part for block in self.blocks for part in block.parts]

    def forward(self, x: Tensor, frame: Frame) -> Tensor:
        stream, branch = self._up_to_the_last_part(x, frame)
        return torch.add(stream, self.leaves[-1].forward(branch, frame), alpha=self.blocks[-1].gain)

    def record(self, x: Tensor, frame: Frame) -> None:
        self.leaves[-1].record(self._up_to_the_last_part(x, frame)[1], frame)

    def _up_to_the_last_part(self, x: Tensor, frame: Frame) -> tuple[Tensor, Tensor]:
        stream, gain = None, 1.0
        for block in self.blocks:
            if block.before:
                x, stream = block.before.of_sum(x, frame, frame.dtype, stream, gain)
            else:
                x = stream = x if stream is None else torch.add(stream, x, alpha=gain)
            for part in block.parts[:-1] if block is self.blocks[-1] else block.parts:
                x = part.forward(x, frame)
            gain = block.gain
        assert stream is not None
        return stream, x

    def backward(self, grad: Tensor, frame: Frame) -> Tensor:
        for block in reversed(self.blocks):
            branch = grad if block.gain == 1 else grad * block.gain
            for part in reversed(block.parts):
                branch = part.backward(branch, frame)
            grad = block.before.backward(branch, frame, added=grad) if block.before else grad + branch
        return grad


@dataclass(frozen=True)
class LayerOf:
    """The recipe."""

    blocks: Sequence[tuple[NormOf | None, Sequence[Recipe], float]]

    def __call__(self, reader: Reader) -> Layer:
        def block(before: NormOf | None, recipes: Sequence[Recipe], gain: float) -> Block:
            return Block(before(reader) if before else None, tuple(recipe(reader) for recipe in recipes), gain)

        return Layer(tuple(block(*each) for each in self.blocks))
