"""RMSNorm as a part: in the glue between mixers, and inside them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from patchkit.engine.layers.parts import Frame, Part, Reader, Unfused
from patchkit.engine.reasons import Why
from patchkit.kernels.layers import norm
from patchkit.kernels.tape import pop


@dataclass(frozen=True)
class RMSNorm(Part):
    """Over the last dimension of [tokens, width] or [tokens, groups, width]."""

    weight: int
    width: int
    eps: float
    offset: float

    def _settings(self, frame: Frame) -> norm.Norm:
        return norm.Norm(frame.tensors[self.weight].contiguous(), None, self.eps, self.offset)

    def of_sum(
        self, x: Tensor, frame: Frame, dtype: torch.dtype, stream: Tensor | None = None, gain: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """The result, and what was normalised: x, or stream + gain * x."""
        out, total = norm.forward(x, self._settings(frame), dtype, stream, gain)
        frame.tape.append(total)
        return out, total

    def forward(self, x: Tensor, frame: Frame) -> Tensor:
        return self.of_sum(x, frame, frame.stream_dtype)[0]

    def record(self, x: Tensor, frame: Frame) -> None:
        frame.tape.append(x)

    def backward(self, grad: Tensor, frame: Frame, added: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        trained = self.weight in frame.gradients
        out, sums = norm.backward(grad, pop(frame.tape), self._settings(frame), trained, added, out)
        if trained:
            frame.gradients[self.weight] = sums[0]
        return out


@dataclass(frozen=True)
class NormOf:
    """The recipe, for the module that holds the weight under that name."""

    module: nn.Module
    name: str
    width: int
    eps: float
    offset: float

    def __call__(self, reader: Reader) -> RMSNorm:
        weight = self.module._parameters.get(self.name)
        if weight is None or not (reader.is_whole(weight) and weight.shape == (self.width,)):
            raise Unfused(Why.UNFUSED_WEIGHT(module=type(self.module).__name__))
        return RMSNorm(reader.slot(weight), self.width, self.eps, self.offset)
