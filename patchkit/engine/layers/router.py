"""A router inside a fused layer. Families differ in little else, and it costs little, so it runs its own torch code.

That keeps each family's rounding, and its way with ties. It runs on a twin that is given a frame's tensors, so one
CUDA graph serves every layer whose router has the same class and settings.
"""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from patchkit.engine import context
from patchkit.engine.layers.parameter_lora import Factors, read_factors, unwrapped
from patchkit.engine.layers.parts import Frame, Reader, Routing, Unfused
from patchkit.engine.layers.trace import Mismatch
from patchkit.engine.model.probe import attempt
from patchkit.engine.model.rows import separate_random_state
from patchkit.engine.model.twin import twins_of
from patchkit.engine.provenance.fingerprint import SCALARS
from patchkit.engine.provenance.hooks import KINDS
from patchkit.engine.reasons import Why
from patchkit.engine.walk import walk
from patchkit.kernels.tape import pop

_CPU = torch.device("cpu")
_TORCHS = vars(nn.Module()).keys() - {"training"}
_UNSTEADY = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}

Place = tuple[int, str, str]  # of a tensor: which of the router's modules, which of its tables, and the name there
Buffer = tuple[nn.Module, str]


def _shape(buffer: Buffer) -> torch.Size:
    return buffer[0].get_buffer(buffer[1]).shape


def _tensors(router: nn.Module) -> dict[Place, Tensor]:
    tables = (
        (i, kind, vars(each)[kind]) for i, each in enumerate(walk(router)) for kind in ("_parameters", "_buffers")
    )
    return {(i, kind, name): x for i, kind, table in tables for name, x in table.items() if x is not None}


@contextlib.contextmanager
def _holding(router: nn.Module, tensors: Mapping[Place, Tensor | None]) -> Iterator[nn.Module]:
    """A twin with those, and with no hooks."""
    with twins_of(router, {}, training=True) as twins, context.using(trace=None):
        modules = list(twins.values())
        for (index, kind, name), tensor in tensors.items():
            vars(modules[index])[kind][name] = tensor
        for table in (vars(each)[kind] for each in modules for kind in KINDS):
            table.clear()
        yield modules[0]


def _settings(router: nn.Module) -> Hashable:
    def of(module: nn.Module) -> Hashable:
        items = ((name, x) for name, x in vars(module).items() if name not in _TORCHS)
        return type(module), *((name, x if isinstance(x, SCALARS) else id(x)) for name, x in items)

    return tuple(map(of, walk(router)))


@contextlib.contextmanager
def _own_graph() -> Iterator[None]:
    """Autograd in this thread, which may be capturing: with no checks that wait, and out of reach of any offloading."""
    in_place = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    alone, unchecked = torch.autograd.set_multithreading_enabled(False), torch.autograd.set_detect_anomaly(False)
    with torch.enable_grad(), alone, unchecked, in_place:
        yield


@dataclass(frozen=True)
class Router:
    blank: nn.Module = field(compare=False)  # it holds no tensors
    settings: Hashable
    slots: tuple[tuple[Place, int], ...]
    adapters: tuple[tuple[int, Factors], ...]  # by their weights' slots
    arguments: tuple[int | None, ...]  # after its input
    constants: tuple[int, ...]  # those of all these slots that get no gradient
    autocast: torch.dtype | None
    is_flat: bool  # it is given [tokens, width], and not [1, tokens, width]

    def _precision(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, self.autocast, self.autocast is not None, cache_enabled=False)

    def merged(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Its weights have their adapters added, as PEFT does it."""
        found = list(tensors)
        for slot, (a, b, scale) in self.adapters:
            with self._precision(found[a].device):
                found[slot] = found[slot] + (found[b] @ found[a] * scale).to(found[slot].dtype)
        return found

    def __call__(self, x: Tensor, merged: Sequence[Tensor]) -> Sequence[Tensor]:
        arguments = [None if slot is None else merged[slot] for slot in self.arguments]
        held = {place: merged[slot] for place, slot in self.slots}
        with _holding(self.blank, held) as twin, self._precision(x.device):
            return twin.forward(x if self.is_flat else x[None], *arguments)

    def forward(self, x: Tensor, frame: Frame) -> Sequence[Tensor]:
        """It keeps copies of its constants, since a bias for balancing may be moved before the backward pass."""
        frame.tape += (frame.tensors[slot].clone() for slot in self.constants)
        return self(x, self.merged(frame.tensors))

    def backward(self, x: Tensor, grads: Mapping[int, Tensor], frame: Frame) -> Tensor:
        """From the gradients of some of its outputs, which it makes again."""
        own = [slot for _, slot in self.slots] + [slot for _, factors in self.adapters for slot in factors[:2]]
        trained = [slot for slot in own if slot in frame.gradients]
        leaves = [each.detach().requires_grad_(slot in trained) for slot, each in enumerate(frame.tensors)]
        for slot in reversed(self.constants):
            leaves[slot] = pop(frame.tape)
        x = x.detach().requires_grad_()
        with _own_graph():
            outputs = self(x, self.merged(leaves))
            given = [grad.to(outputs[index].dtype) for index, grad in grads.items()]
            grad, *found = torch.autograd.grad([outputs[i] for i in grads], [x, *(leaves[n] for n in trained)], given)
        frame.gradients |= zip(trained, map(Tensor.contiguous, found), strict=True)
        return grad


class _Watcher(TorchDispatchMode):
    is_steady = True

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_upload = operation is torch.ops.aten.lift_fresh.default
        is_gather = operation is torch.ops.aten.index.Tensor and all(
            x is None or x.dtype == torch.int64 for x in args[1]
        )
        self.is_steady &= is_gather or not (is_upload or _UNSTEADY & {*operation.tags})
        return operation(*args, **kwargs or {})


class RouterOf(NamedTuple):
    """The recipe."""

    module: nn.Module  # perhaps inside PEFT's wrapper
    widths: tuple[int, ...]  # of its outputs
    floats: tuple[int, ...]  # the places of those that have gradients. The one other has its choices.
    constants: frozenset[Place]  # the tensors that get no gradient
    arguments: Sequence[Buffer | None]  # after its input
    is_flat: bool

    @classmethod
    def recognise(cls, module: nn.Module, width: int, is_flat: bool, arguments: Sequence[Buffer | None]) -> "RouterOf":
        """It is watched on made-up numbers: it must not draw, wait for the device, or change. Raises a Mismatch."""
        inside = walk(unwrapped(module))
        if any(type(x).__module__.startswith("peft.") or any(map(torch.is_tensor, vars(x).values())) for x in inside):
            raise Mismatch("its router has adapted modules, or keeps tensors of its own")
        with torch.inference_mode(False), separate_random_state(_CPU), torch.autocast("cpu", enabled=False):
            found = attempt(lambda: cls._watched(module, width, is_flat, arguments))
        if not isinstance(found, RouterOf):
            raise Mismatch("its router draws, waits for the device, changes itself, or returns something unknown")
        return found

    @classmethod
    def _watched(
        cls, module: nn.Module, width: int, is_flat: bool, arguments: Sequence[Buffer | None]
    ) -> "RouterOf | None":
        def made_up(shape: Sequence[int], is_trained: bool = True) -> Tensor:
            return torch.rand(shape, device=_CPU, dtype=torch.float32, requires_grad=is_trained)

        base = unwrapped(module)
        x, given = made_up((3, width)), [each and made_up(_shape(each), False) for each in arguments]
        tensors = {place: made_up(each.shape, place[1] == "_parameters") for place, each in _tensors(base).items()}
        trained = {place: each for place, each in tensors.items() if each.requires_grad}
        with _holding(base, tensors) as twin, _own_graph(), _Watcher() as watcher:
            before, outputs = _settings(twin), twin.forward(x if is_flat else x[None], *given)
            floats = tuple(i for i, each in enumerate(outputs) if each.requires_grad)
            ends = [outputs[i] for i in floats]
            _, *grads = torch.autograd.grad(ends, [x, *trained.values()], ends, allow_unused=True)
            is_unchanged = _settings(twin) == before and all(_tensors(twin)[p] is t for p, t in tensors.items())
        is_unchanged &= not any(isinstance(each, Tensor) and each._version for each in (x, *given, *tensors.values()))
        others = [each.dtype for each in outputs if not each.requires_grad]
        is_shaped_so = type(outputs) is tuple and all(each.shape[:-1] == x.shape[:1] for each in outputs)
        if not (watcher.is_steady and is_unchanged and is_shaped_so and others == [torch.int64]):
            return None
        constants = tensors.keys() - {place for place, grad in zip(trained, grads, strict=True) if grad is not None}
        return cls(module, tuple(each.shape[1] for each in outputs), floats, frozenset(constants), arguments, is_flat)

    def __call__(self, reader: Reader) -> Router:
        modules, tensors, slots = walk(base := unwrapped(self.module)), _tensors(base), []
        matrices = {x[2]: x for x in tensors.keys() - self.constants if x[0] == 0 and tensors[x].ndim == 2}
        for place, tensor in tensors.items():
            if place in self.constants:
                slots.append((place, reader.constant(modules[place[0]], place[2], tensor.shape)))
            elif reader.is_whole(tensor):
                slots.append((place, reader.slot(tensor)))
            else:
                raise Unfused(Why.UNFUSED_WEIGHT(module=type(base).__name__))
        arguments = tuple(None if each is None else reader.constant(*each, _shape(each)) for each in self.arguments)
        slot_of = dict(slots)
        adapters = tuple((slot_of[matrices[n]], x) for n, x in read_factors(self.module, matrices, reader).items())
        constants = (
            *(slot for place, slot in slots if place in self.constants),
            *(x for x in arguments if x is not None),
        )
        with _holding(base, dict.fromkeys(tensors)) as blank:
            return Router(
                blank, _settings(base), tuple(slots), adapters, arguments, constants, reader.autocast, self.is_flat
            )

    def heard(self, block: nn.Module) -> Routing:
        base = unwrapped(self.module)
        return Routing(base, len(self.widths), self.floats, [x for x in walk(block) if x is not base])
