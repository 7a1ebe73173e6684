"""out(c * conv(b * x)), where one projection gives b, c and x; and the convolution that other mixers begin with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from patchkit.engine.layers.mixer import MixerForm
from patchkit.engine.layers.parts import DecodeFrame, Footprint, Frame, Reader, Unfused
from patchkit.engine.layers.projection import ProjectionOf
from patchkit.engine.layers.rehearsal import confirm, outputs_of
from patchkit.engine.layers.token_mixers import Recurrent
from patchkit.engine.layers.trace import Mismatch, Trace
from patchkit.engine.reasons import Why
from patchkit.engine.tokens import PackedTokens
from patchkit.kernels.recurrent import convolution, formulas
from patchkit.kernels.recurrent.convolution import MOST_TAPS, Filter
from patchkit.kernels.recurrent.reach import Reach, reach_of
from patchkit.kernels.recurrent.step import convolution_step
from patchkit.kernels.tape import pop


def slot_of(module: nn.Module, name: str, shape: Sequence[int], reader: Reader) -> int:
    parameter = module._parameters.get(name)
    if parameter is None or not (reader.is_whole(parameter) and parameter.shape == shape):
        raise Unfused(Why.UNFUSED_WEIGHT(module=type(module).__name__))
    return reader.slot(parameter)


def shapes_of(module: Any, name: str) -> dict[str, torch.Size]:
    """Those of the parameters of its convolution of that name. Raises a Mismatch if the kernels do not cover that."""
    conv = module._modules[name]
    if type(conv) is not nn.Conv1d or not conv.groups == conv.in_channels == conv.out_channels:
        raise Mismatch("its convolution is adapted, or mixes channels")
    if not 2 <= conv.kernel_size[0] <= MOST_TAPS:
        raise Mismatch(f"its convolution does not span 2 to {MOST_TAPS} tokens")
    shapes = {f"{name}.weight": torch.Size([conv.groups, 1, conv.kernel_size[0]])}
    return shapes if conv.bias is None else shapes | {f"{name}.bias": torch.Size([conv.groups])}


@dataclass(frozen=True)
class Convolution:
    """On the first columns of its input. Its state is its last inputs."""

    weight: int
    bias: int | None
    channels: int
    taps: int
    is_gated: bool

    @classmethod
    def read(cls, conv: Any, is_gated: bool, reader: Reader) -> Self:
        channels, (taps,) = conv.groups, conv.kernel_size
        bias = None if conv.bias is None else slot_of(conv, "bias", (channels,), reader)
        return cls(slot_of(conv, "weight", (channels, 1, taps), reader), bias, channels, taps, is_gated)

    def settings(self, frame: Frame | DecodeFrame) -> Filter:
        bias = None if self.bias is None else frame.tensors[self.bias].contiguous()
        return Filter(frame.tensors[self.weight].contiguous(), bias, self.is_gated)

    def reach(self, tokens: PackedTokens) -> Reach:
        return tokens.once((Reach, self.taps), lambda: reach_of(tokens.tree, self.taps))

    def made(self, tokens: PackedTokens, dtype: torch.dtype) -> int:
        """The elements that backward allocates."""
        count, forks = len(tokens.tree.previous), len(self.reach(tokens).bounds)
        floats = forks + convolution.summers(count, self.channels) * (self.taps + 1)
        return (count * self.is_gated + floats * 4 // dtype.itemsize) * self.channels

    def forward(self, x: Tensor, frame: Frame) -> Tensor:
        arguments = x, self.settings(frame), self.reach(frame.tokens), frame.prefix[0] if frame.prefix else None
        if frame.handed_over is not None and len(frame.tokens.tree.wanted):
            frame.handed_over.append(convolution.last_inputs(*arguments))
        return convolution.forward(*arguments)

    def backward(self, grad: Tensor, x: Tensor, out: Tensor, frame: Frame) -> None:
        slots = [slot for slot in (self.weight, self.bias) if slot is not None]
        trained = any(slot in frame.gradients for slot in slots)
        found = convolution.backward(grad, x, self.settings(frame), self.reach(frame.tokens), out, trained)
        frame.gradients |= {slot: each for slot, each in zip(slots, found, strict=False) if slot in frame.gradients}


@dataclass(frozen=True)
class ShortConvolution(Recurrent):
    """Takes b, c and x side by side."""

    name = "short convolution"
    conv: Convolution

    @classmethod
    def recognise(cls, module: Any, traced: Callable[[], Trace]) -> MixerForm | None:
        if module._modules.keys() != {"in_proj", "conv", "out_proj"} or module._parameters:
            return None
        shapes, first, last = shapes_of(module, "conv"), module.in_proj, module.out_proj
        if outputs_of(first) != 3 * module.conv.groups:
            raise Mismatch("its projection does not give two gates and the convolution's input")

        def formula(named: Mapping[str, Tensor]) -> Tensor:
            return formulas.convolution(named["in_proj"], Filter(named["conv.weight"], named.get("conv.bias"), True))

        def read(reader: Reader) -> ShortConvolution:
            return cls(Convolution.read(module.conv, True, reader))

        confirm(module, ["in_proj"], "out_proj", shapes, formula)
        return MixerForm(cls, (ProjectionOf([first]), read, ProjectionOf([last])), 0)

    def prepare(self, tokens: PackedTokens, dtype: torch.dtype) -> Footprint:
        kept = len(tokens.tree.previous) + len(tokens.tree.wanted) * (self.conv.taps - 1)
        return Footprint(kept=kept * self.conv.channels, made=self.conv.made(tokens, dtype))

    def forward(self, x: Tensor, frame: Frame) -> Tensor:
        frame.tape.append(x)
        return self.conv.forward(x, frame)

    def backward(self, grad: Tensor, frame: Frame) -> Tensor:
        x = pop(frame.tape)
        out = x if frame.overwrites else torch.empty_like(x)
        self.conv.backward(grad, x, out, frame)
        return out

    def step(self, pieces: Sequence[Tensor], frame: DecodeFrame) -> Tensor:
        (history,) = frame.tokens.take_recurrent().tensors
        return convolution_step(pieces[0], self.conv.settings(frame), history, frame.tokens.rows, frame.dtype)
