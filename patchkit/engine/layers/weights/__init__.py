"""Weight formats, one to a file."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from patchkit.engine.layers.parts import DecodeFrame, Frame, Reader
from patchkit.kernels.decode.products import Linear


@dataclass(frozen=True)
class Weight(ABC):
    """One linear map, without its adapter. `blas` has the `mm` and `addmm` that are right for this many tokens."""

    lora_layer: ClassVar[str]  # the full name of the class in which PEFT wraps such a module for LoRA
    outputs: int
    inputs: int
    dtype: torch.dtype  # of its product, outside autocast
    bias: int | None  # its slot

    @classmethod
    @abstractmethod
    def read(cls, module: nn.Module, reader: Reader) -> Self | None:
        """None, with no slot taken, unless the module is in this format."""

    @abstractmethod
    def matrix(self, frame: Frame | DecodeFrame) -> Tensor:
        """[outputs, inputs], in the frame's dtype."""

    @property
    def scratch(self) -> int:
        """The elements that a product allocates, besides its result."""
        return 0

    @property
    def cast_slots(self) -> Sequence[int]:
        """Those that are only ever read in the frame's dtype, so that a graph may hold them in it."""
        return ()

    def forward(self, x: Tensor, out: Tensor, frame: Frame, blas: ModuleType) -> None:
        """Writes the product to `out`."""
        if self.bias is None:
            blas.mm(x, self.matrix(frame).T, out=out)
        else:
            blas.addmm(frame.tensors[self.bias].to(frame.dtype), x, self.matrix(frame).T, out=out)

    def own_gradients(self, grad: Tensor, x: Tensor, frame: Frame, blas: ModuleType) -> None:
        """Fills in those of its slots."""
        if self.bias in frame.gradients:
            frame.gradients[self.bias] = grad.sum(0)

    def backward(self, grad: Tensor, total: Tensor | None, frame: Frame, blas: ModuleType) -> Tensor:
        """The input's gradient, added into `total` if there is one."""
        matrix = self.matrix(frame)
        return blas.mm(grad, matrix) if total is None else blas.addmm(total, grad, matrix, out=total)

    def for_decoding(self, frame: DecodeFrame) -> Linear | None:
        """What the decode kernel reads. None sends the layer's steps through its own modules."""
        return None
