"""experts(x, router(x)) [+ shared(x) [* sigmoid(gate(x))]]"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from patchkit.engine.layers.channel_mixers import ChannelMixer
from patchkit.engine.layers.channel_mixers.gated_mlp import GatedMLP
from patchkit.engine.layers.experts import NAME, Experts, ExpertsOf, is_experts
from patchkit.engine.layers.mixer import MixerForm
from patchkit.engine.layers.parameter_lora import base_of
from patchkit.engine.layers.parts import DecodeFrame, Footprint, Frame, Part, Reader
from patchkit.engine.layers.projection import Projection, ProjectionOf, is_linear
from patchkit.engine.layers.router import Router
from patchkit.engine.layers.router_form import RouterOf
from patchkit.engine.layers.trace import Mismatch, Node, Trace
from patchkit.engine.tokens import PackedTokens
from patchkit.kernels.tape import pop


@dataclass(frozen=True)
class Routed(ChannelMixer):
    """It lends the router's outputs that have gradients, for a balancing loss."""

    name = NAME
    router: Router
    floats: tuple[int, ...]  # their places among its outputs
    routing: tuple[int, int]  # and those of the choices and the gains
    experts: Experts
    shared: tuple[Part, ...]
    gate: Projection | None

    @classmethod
    def recognise(cls, module: nn.Module, traced: Callable[[], Trace]) -> None:
        """Its children are recognised one by one: see `routed_form`."""

    @property
    def lent(self) -> int:  # type: ignore[override]
        return len(self.floats)

    @property
    def leaves(self) -> Sequence[Part]:
        return self, self.experts, *self.shared, *([self.gate] if self.gate else [])

    def prepare(self, tokens: PackedTokens, dtype: torch.dtype) -> Footprint:
        """Torch's deterministic scatter may wait for the device."""
        return Footprint(uncapturable=torch.are_deterministic_algorithms_enabled())

    def _route(self, x: Tensor, frame: Frame) -> tuple[Tensor, Tensor, Tensor]:
        outputs = self.router.forward(x.to(frame.stream_dtype), frame)
        frame.lent += (outputs[index].contiguous() for index in self.floats)
        frame.tape.append(x := x.to(frame.dtype))
        return x, outputs[self.routing[0]], outputs[self.routing[1]]

    def _shared(self, x: Tensor, frame: Frame) -> Tensor:
        out = functools.reduce(lambda y, part: part.forward(y, frame), self.shared, x)
        if self.gate is None:
            return out
        share = self.gate.forward(x, frame).float().sigmoid_()
        frame.tape += out, share
        return torch.mul(out, share, out=torch.empty_like(out))

    def forward(self, x: Tensor, frame: Frame) -> Tensor:
        x, chosen, gains = self._route(x, frame)
        out = self.experts.apply(x, chosen, gains, frame)
        return out.add_(self._shared(x, frame)) if self.shared else out

    def record(self, x: Tensor, frame: Frame) -> None:
        x, chosen, gains = self._route(x, frame)
        self.experts.keep(x, chosen, gains, frame)
        if self.gate:
            self._shared(x, frame)
        elif self.shared:
            self.shared[-1].record(functools.reduce(lambda y, part: part.forward(y, frame), self.shared[:-1], x), frame)

    def backward(self, grad: Tensor, frame: Frame) -> Tensor:
        others, branch = [], grad
        if self.gate:
            share, out = pop(frame.tape), pop(frame.tape)
            slope = (grad * out).sum(1, keepdim=True, dtype=torch.float32) * share * (1 - share)
            others.append(self.gate.backward(slope, frame))
            branch = torch.mul(grad, share, out=torch.empty_like(out))
        if self.shared:
            others.append(functools.reduce(lambda y, part: part.backward(y, frame), reversed(self.shared), branch))
        total, gains = self.experts.gradients(grad, frame)
        lent, frame.lent_gradients = frame.lent_gradients[-self.lent :], frame.lent_gradients[: -self.lent]
        grads = {index: each[0] for index, each in zip(self.floats, lent, strict=False)}
        grads[self.routing[1]] = gains + grads.get(self.routing[1], 0)
        others.append(self.router.backward(pop(frame.tape).to(frame.stream_dtype), grads, frame))
        return functools.reduce(Tensor.add_, others, total)

    def step(self, x: Tensor, frame: DecodeFrame, stream_dtype: torch.dtype) -> Tensor:
        """One of the sampler's: [splits, rows, width], to be added up."""
        if self not in frame.kept:
            frame.kept[self] = self.router.merged(frame.tensors)
        outputs, added = self.router(x.to(stream_dtype), frame.kept[self]), None
        if self.shared:
            first, mlp, last = cast(Any, self.shared)
            added = last.decode(mlp.decode(first, x, frame), frame)
        if self.gate and added is not None:
            added = added * self.gate.decode(x, frame).sum(0).sigmoid_()
        return self.experts.step(x, outputs[self.routing[0]], outputs[self.routing[1]], frame, added)


def routed_form(
    block: nn.Module,
    trace_with: Callable[[Mapping[nn.Module, Callable[..., Any]]], Trace],
    form_of: Callable[[nn.Module], MixerForm],
) -> MixerForm:
    """`trace_with` traces the block with those in place of its children, and `form_of` recognises a child."""

    def child(module: nn.Module, trace: Trace, /, x: Tensor, *routing: Tensor) -> Any:
        with trace.paused():
            if x.shape[-1] != trace.input.shape[-1] or not x.flatten().equal(trace.input.flatten()):
                raise Mismatch("it changes its input")
            if is_experts(module) and len(routing) == 2:
                return trace.note("experts", routing, ExpertsOf.recognise(module), x.shape)
            if is_linear(base_of(module)) and not routing:  # as wide as what it multiplies
                return trace.note("gate" if getattr(module, "out_features", 0) == 1 else "linear", (), module, x.shape)
            if sum(map(is_linear, base_of(module).children())) > 1 and not routing:
                return trace.note("shared", (), form_of(module), x.shape)
            buffers = [None if each is None else trace.buffer_behind(each) for each in routing]
            router, tokens = RouterOf.recognise(module, x.shape[-1], x.ndim == 2, buffers), x.shape[-2]
            return tuple(trace.note("router", (), (router, i), (tokens, n)) for i, n in enumerate(router.widths))

    def made(kind: str, values: Tensor) -> Node:
        """However the tokens are shaped."""
        whole = trace.source(values).output
        return trace.made_by(kind, values.reshape(whole.shape) if values.numel() == whole.numel() else values)

    def pair(kind: str, values: Tensor, first: str) -> Sequence[Tensor]:
        if len(terms := made(kind, values).inputs) != 2:
            raise Mismatch("it has a constant term or factor")
        return terms if trace.source(terms[0]).kind == first else terms[::-1]

    trace = trace_with({each: functools.partial(child, each) for each in block.children()})
    routed, shared, gate = trace.output, None, None
    if trace.source(routed).kind == "add":
        routed, other = pair("add", routed, "experts")
        if trace.source(other).kind == "mul":
            other, share = pair("mul", other, "shared")
            gate = ProjectionOf([made("gate", made("sigmoid", share).inputs[0]).detail])
        shared = made("shared", other).detail
    experts = made("experts", routed)
    (router, chosen), (same, gains) = (trace.made_by("router", each).detail for each in experts.inputs)
    is_routed_so = router is same and chosen not in router.floats and gains in router.floats
    if not is_routed_so or trace.output.shape != trace.input.shape or (shared and shared.kind is not GatedMLP):
        raise Mismatch("it is not one router with its experts, and perhaps a gated MLP")

    def read(reader: Reader) -> Routed:
        reader.links.router = router.heard(block)
        own = replace(experts.detail(reader), picks=router.widths[chosen])
        parts = tuple(recipe(reader) for recipe in shared.recipes) if shared else ()
        return Routed(router(reader), router.floats, (chosen, gains), own, parts, gate(reader) if gate else None)

    return MixerForm(Routed, (read,), trace.returns)
