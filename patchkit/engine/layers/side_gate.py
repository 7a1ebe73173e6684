"""out(activation(gate(x)) * side), where `side` is a second input that the model gives each layer."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from patchkit.engine.layers.mixer import Mixer, MixerForm
from patchkit.engine.layers.parts import DecodeFrame, Frame, Reader
from patchkit.engine.layers.projection import Projection
from patchkit.engine.layers.trace import Trace
from patchkit.kernels.decode.gate import gated
from patchkit.kernels.layers import glu
from patchkit.kernels.layers.tiles import as_rows
from patchkit.kernels.tape import pop


@dataclass(frozen=True)
class SideGate(Mixer):
    name = "gated second input"
    activation: str
    side: int

    @classmethod
    def recognise(cls, module: nn.Module, traced: Callable[[], Trace]) -> None:
        """It has no module of its own: the layer's forward spells it out."""

    @classmethod
    def behind(cls, trace: Trace, branch: Tensor) -> tuple[MixerForm, Tensor]:
        """In a layer's trace: the form that makes the `branch`, and the values that it starts from."""
        last, product = trace.projection_behind([branch])
        gate, side, activation = trace.gated(product)
        trace.made_by("second input", side)
        first, given = trace.projection_behind([gate])

        def read(reader: Reader) -> SideGate:
            reader.links.side = reader.open_slot()
            return cls(activation, reader.links.side)

        return MixerForm(cls, (first, read, last), 0), given

    def forward(self, x: Tensor, frame: Frame) -> Tensor:
        frame.tape.append(x)
        return glu.launch(x, as_rows(frame.tensors[self.side]), self.activation, x.new_empty(x.shape))

    def backward(self, grad: Tensor, frame: Frame) -> Tensor:
        x, side = pop(frame.tape), frame.tensors[self.side]
        side_grad = side.new_empty(side.shape)
        if self.side in frame.gradients:
            frame.gradients[self.side] = side_grad
        return glu.launch(x, as_rows(side), self.activation, x.new_empty(x.shape), grad, side_grad[0])

    def decodes(self, first: Projection) -> bool:
        return len(first.pieces) == 1

    def decode(self, first: Projection, x: Tensor, frame: DecodeFrame) -> Tensor:
        return gated(first.decode(x, frame), as_rows(frame.tensors[self.side]), self.activation, frame.dtype)
