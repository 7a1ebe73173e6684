"""A plain `nn.Linear`, cast under autocast."""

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
    bias: int | None

    @classmethod
    def read(cls, module: Any, reader: Reader) -> Self | None:
        weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
        if type(module) is not nn.Linear or not reader.is_whole(weight) or weight.ndim != 2:
            return None
        outputs, inputs = weight.shape
        return cls(outputs, inputs, weight.dtype, reader.slot(weight), None if bias is None else reader.slot(bias))

    def forward(self, x: Tensor, out: Tensor, frame: Frame, blas: ModuleType) -> None:
        weight = frame.tensors[self.weight].to(frame.dtype)
        if self.bias is None:
            blas.mm(x, weight.T, out=out)
        else:
            blas.addmm(frame.tensors[self.bias].to(frame.dtype), x, weight.T, out=out)

    def backward(self, grad: Tensor, x: Tensor, total: Tensor | None, frame: Frame, blas: ModuleType) -> Tensor:
        weight = frame.tensors[self.weight].to(frame.dtype)
        total = blas.mm(grad, weight) if total is None else blas.addmm(total, grad, weight, out=total)
        if self.weight in frame.gradients:
            frame.gradients[self.weight] = blas.mm(grad.T, x)
        if self.bias in frame.gradients:
            frame.gradients[self.bias] = grad.sum(0)
        return total

    def for_decoding(self, frame: DecodeFrame) -> Linear:
        return Linear(frame.tensors[self.weight], None if self.bias is None else frame.tensors[self.bias])
