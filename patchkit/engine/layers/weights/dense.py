"""A plain `nn.Linear`, cast under autocast."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

from torch import Tensor, nn

from patchkit.engine.layers.parts import DecodeFrame, Frame, Reader
from patchkit.engine.layers.weights import Weight
from patchkit.kernels.decode.products import Linear


@dataclass(frozen=True)
class Dense(Weight):
    lora_layer = "peft.tuners.lora.layer.Linear"
    weight: int

    @classmethod
    def read(cls, module: Any, reader: Reader) -> Self | None:
        weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
        if type(module) is not nn.Linear or not reader.is_whole(weight) or weight.ndim != 2:
            return None
        outputs, inputs = weight.shape
        return cls(outputs, inputs, weight.dtype, None if bias is None else reader.slot(bias), reader.slot(weight))

    @property
    def cast_slots(self) -> Sequence[int]:
        return (self.weight,)

    def matrix(self, frame: Frame | DecodeFrame) -> Tensor:
        return frame.tensors[self.weight].to(frame.dtype)

    def own_gradients(self, grad: Tensor, x: Tensor, frame: Frame, blas: ModuleType) -> None:
        if self.weight in frame.gradients:
            frame.gradients[self.weight] = blas.mm(grad.T, x)
        super().own_gradients(grad, x, frame, blas)

    def for_decoding(self, frame: DecodeFrame) -> Linear:
        return Linear(frame.tensors[self.weight], None if self.bias is None else frame.tensors[self.bias])
