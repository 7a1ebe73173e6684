"""transformers' experts module as a part: stacked weights, each with any LoRA of PEFT's `target_parameters`."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from patchkit.engine import context
from patchkit.engine.layers.parameter_lora import base_of, read_factors
from patchkit.engine.layers.parts import DecodeFrame, Footprint, Frame, Part, Reader, Unfused
from patchkit.engine.layers.trace import Mismatch
from patchkit.engine.model.probe import attempt
from patchkit.engine.model.twin import twins_of
from patchkit.engine.reasons import Why
from patchkit.engine.tokens import PackedTokens
from patchkit.kernels.decode.experts import ExpertStep
from patchkit.kernels.experts import by_hand, formulas
from patchkit.kernels.experts.stacks import Activation, Gradients, Stack, Trained, address_of
from patchkit.kernels.layers.glu import ACTIVATIONS

NAME = "routed experts"


def is_experts(module: nn.Module) -> bool:
    """Bare or adapted."""
    return {"is_transposed", "has_bias"} <= vars(base_of(module)).keys()


def experts_in(module: nn.Module) -> list[nn.Module]:
    return [module] if is_experts(module) else [x for child in module.children() for x in experts_in(child)]


def routing_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Tensor, Tensor] | None:
    """The choices and gains in a call of the module, if it is the usual one, with [tokens, width] first."""
    if kwargs or len(args) != 3 or not all(type(each) is Tensor and each.ndim == 2 for each in args):
        return None
    x, chosen, gains = args
    is_usual = chosen.dtype == torch.int64 and chosen.shape == gains.shape and 0 < len(x) == len(chosen)
    return (chosen, gains) if is_usual else None


class Slots(NamedTuple):
    """Of one stack."""

    shape: torch.Size  # of the parameter
    dtype: torch.dtype
    is_transposed: bool
    weight: int  # in a graph, that slot has the weight's address
    bias: int | None
    a: int | None = None
    b: int | None = None
    scale: float = 1.0

    def stack(self, frame: Frame | DecodeFrame) -> Stack:
        weight = address = frame.tensors[self.weight]
        if weight.is_floating_point():
            address = address_of(weight := aligned(weight.detach()))
        else:
            weight = torch.empty(self.shape, dtype=self.dtype, device="meta")
        bias, a, b = (
            None if x is None else frame.tensors[x].detach().contiguous() for x in (self.bias, self.a, self.b)
        )
        if a is not None and b is not None:
            a, b = a.unflatten(0, (len(weight), -1)), b.unflatten(1, (-1, len(weight))).permute(2, 0, 1)
        return Stack(weight.mT if self.is_transposed else weight, address, bias, a, b, self.scale)

    def trained(self, frame: Frame) -> Trained:
        wanted = frame.gradients
        return Trained(self.weight in wanted, self.bias in wanted, self.a in wanted or self.b in wanted)

    def collect(self, found: Gradients, frame: Frame) -> None:
        weight = found.weight.mT if found.weight is not None and self.is_transposed else found.weight
        a = None if found.a is None else found.a.flatten(0, 1)
        b = None if found.b is None else found.b.permute(1, 2, 0).flatten(1)
        for slot, gradient in (self.weight, weight), (self.bias, found.bias), (self.a, a), (self.b, b):
            if slot is not None and slot in frame.gradients:
                frame.gradients[slot] = gradient


def aligned(weight: Tensor) -> Tensor:
    """As the kernels need it. Only a view of a flat buffer may be otherwise."""
    is_so = weight.is_contiguous() and weight.data_ptr() % 16 == 0
    return weight if is_so else weight.clone(memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class Experts(Part):
    """By itself, it has each token's choices and their gains in the slots of its `routing`."""

    up: Slots
    down: Slots
    activation: Activation
    routing: tuple[int, ...] = ()
    picks: int = 1  # experts a token

    @property
    def addressed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.up.weight, self.down.weight

    def prepare(self, tokens: PackedTokens, dtype: torch.dtype) -> Footprint:
        shapes = self.up.shape[1:], self.down.shape[1:]
        outputs = sum(shape[self.up.is_transposed] for shape in shapes)
        return Footprint.of_experts(self.picks, sum(map(torch.Size.numel, shapes)), outputs)

    def _described(self, frame: Frame | DecodeFrame) -> tuple[Stack, Stack, Activation]:
        return self.up.stack(frame), self.down.stack(frame), self.activation

    def apply(self, x: Tensor, chosen: Tensor, gains: Tensor, frame: Frame) -> Tensor:
        return by_hand.forward(x, chosen.contiguous(), gains.contiguous(), *self._described(frame), frame.tape)

    def keep(self, x: Tensor, chosen: Tensor, gains: Tensor, frame: Frame) -> None:
        """`apply` for the tape alone."""
        by_hand.record(x, chosen.contiguous(), gains.contiguous(), *self._described(frame), frame.tape)

    def gradients(self, grad: Tensor, frame: Frame) -> tuple[Tensor, Tensor]:
        """Of the input and of the gains."""
        trained, grad = (self.up.trained(frame), self.down.trained(frame)), grad.to(frame.dtype).contiguous()
        x, gains, up, down = by_hand.backward(grad, *self._described(frame), frame.tape, trained, frame.overwrites)
        self.up.collect(up, frame)
        self.down.collect(down, frame)
        return x, gains

    def forward(self, x: Tensor, frame: Frame) -> Tensor:
        chosen, gains = (frame.tensors[slot][0].detach() for slot in self.routing)
        return self.apply(x, chosen, gains, frame)

    def backward(self, grad: Tensor, frame: Frame) -> Tensor:
        grad, gains = self.gradients(grad, frame)
        if self.routing[1] in frame.gradients:
            frame.gradients[self.routing[1]] = gains[None]
        return grad

    def step(self, x: Tensor, chosen: Tensor, gains: Tensor, frame: DecodeFrame, added: Tensor | None = None) -> Tensor:
        """One of the sampler's: [splits, rows, width], to be added up, as is `added`."""
        if self not in frame.kept:
            frame.kept[self] = ExpertStep(*self._described(frame), frame.dtype)
        x = x.to(frame.dtype).contiguous()
        return frame.kept[self](x, chosen.contiguous(), gains.contiguous(), frame.tokens.rows, added)


@dataclass(frozen=True)
class ExpertsOf:
    """The recipe."""

    module: nn.Module
    activation: Activation

    @classmethod
    def recognise(cls, module: nn.Module) -> "ExpertsOf":
        """Raises a Mismatch."""
        base = base_of(module)
        if getattr(base, "has_post_expert_norm", False) or getattr(base, "_is_expert_parallel", False):
            raise Mismatch("it normalises each expert's output, or has only some of the experts")
        found = attempt(lambda: _rehearsed(base))
        if not isinstance(found, Activation):
            raise Mismatch("its experts compute something that patchkit's kernels do not")
        return cls(module, found)

    def __call__(self, reader: Reader) -> Experts:
        names, stacks = _names(base := base_of(self.module)), []
        adapters = read_factors(self.module, names, reader)
        for name in names:
            weight, bias = base._parameters.get(name), base._parameters.get(f"{name}_bias") if base.has_bias else None
            if not reader.is_whole(weight) or (base.has_bias and not reader.is_whole(bias)):
                raise Unfused(Why.UNFUSED_WEIGHT(module=type(base).__name__))
            slots = reader.slot(weight), None if bias is None else reader.slot(bias)
            stacks.append(Slots(weight.shape, weight.dtype, base.is_transposed, *slots, *adapters.get(name, ())))
        reader.dtype = reader.dtype or stacks[0].dtype
        return Experts(stacks[0], stacks[1], self.activation)

    def alone(self, reader: Reader) -> Experts:
        reader.links.routing = routing = reader.open_slot(), reader.open_slot()
        return replace(self(reader), routing=routing)


def _names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def _activations(module: Any) -> list[Activation]:
    if _names(module)[0] == "up_proj":
        return [Activation("relu2")]
    kinds = [Activation(kind) for kind in ACTIVATIONS]
    alpha, limit = (getattr(module, name, getattr(module, f"swiglu_{name}", None)) for name in ("alpha", "limit"))
    if isinstance(alpha, Real) and isinstance(limit, Real):
        kinds.append(Activation("clamped", alpha=float(alpha), limit=float(limit)))
    return [kind._replace(interleaved=interleaved) for kind in kinds for interleaved in (False, True)]


def _rehearsed(module: Any) -> Activation | None:
    """With which its own loop and transformers' grouped products both equal the formula, on a few narrow experts."""
    generator, names, width = torch.Generator("cpu").manual_seed(0), _names(module), 4

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")

    def is_close(found: Tensor, expected: Tensor) -> bool:
        errors = (found - expected).norm(dim=1)
        return found.shape == expected.shape and bool((errors <= 1e-6 * expected.norm(dim=1)).all())

    shapes = [module._parameters[name].shape for name in names]
    count, first, inner = shapes[0][0], shapes[0][1 + module.is_transposed], shapes[1][2 - module.is_transposed]
    biases = [noise(count, size) if module.has_bias else None for size in (first, width)]
    up, down = (
        Stack(noise(count, *x), noise(1), y) for x, y in zip([(first, width), (width, inner)], biases, strict=True)
    )
    sizes = torch.logspace(-2, 5, 8, dtype=torch.float64, device="cpu")  # so that any clamp shows
    x = noise(len(sizes), width) * sizes[:, None]
    chosen, gains = torch.tensor([[0, count - 1]] * len(x), device="cpu"), noise(len(x), 2)
    with twins_of(module, {}, training=True) as twins, context.using(trace=None), torch.no_grad():
        twin = twins[module]
        for name, stack in zip(names, (up, down), strict=True):
            twin._parameters[name] = stack.weight.mT if module.is_transposed else stack.weight
            twin._parameters[f"{name}_bias"] = stack.bias
        state = torch.get_rng_state()
        looped, between = inspect.unwrap(type(module).forward)(twin, x.clone(), chosen, gains), x @ up.weight[0].T
        activated = (twin.act_fn if names[0] == "up_proj" else twin._apply_gate)(between.clone())
        if not state.equal(torch.get_rng_state()):
            torch.set_rng_state(state)
            return None
    for activation in _activations(module):
        is_alike = is_close(activated, formulas.activated(between, activation))
        if is_alike and is_close(looped, formulas.routed(x, chosen, gains, up, down, activation)):
            return activation
    return None
