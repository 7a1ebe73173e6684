"""Whether a module can run as a `Router`, and what its outputs and tensors are."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from patchkit.engine.layers.parameter_lora import base_of, read_factors
from patchkit.engine.layers.parts import Reader, RouterHooks, Unfused
from patchkit.engine.layers.router import Place, Router, holding, inner_graph
from patchkit.engine.layers.trace import Mismatch
from patchkit.engine.model.probe import WAITING, attempt
from patchkit.engine.model.rows import separate_random_state
from patchkit.engine.provenance.fingerprint import SCALARS
from patchkit.engine.reasons import Why
from patchkit.engine.walk import walk

_CPU = torch.device("cpu")
_TORCHS = vars(nn.Module()).keys() - {"training"}
_UNSTEADY = WAITING | {torch.Tag.nondeterministic_seeded}

Buffer = tuple[nn.Module, str]


def _shape(buffer: Buffer) -> torch.Size:
    return buffer[0].get_buffer(buffer[1]).shape


def _tensors(router: nn.Module) -> dict[Place, Tensor]:
    tables = (
        (i, kind, vars(each)[kind]) for i, each in enumerate(walk(router)) for kind in ("_parameters", "_buffers")
    )
    return {(i, kind, name): x for i, kind, table in tables for name, x in table.items() if x is not None}


def _settings(router: nn.Module) -> Hashable:
    def of(module: nn.Module) -> Hashable:
        items = ((name, x) for name, x in vars(module).items() if name not in _TORCHS)
        return type(module), *((name, x if isinstance(x, SCALARS) else id(x)) for name, x in items)

    return tuple(map(of, walk(router)))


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
        inside = walk(base_of(module))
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

        base = base_of(module)
        x, given = made_up((3, width)), [each and made_up(_shape(each), False) for each in arguments]
        tensors = {place: made_up(each.shape, place[1] == "_parameters") for place, each in _tensors(base).items()}
        trained = {place: each for place, each in tensors.items() if each.requires_grad}
        with holding(base, tensors) as twin, inner_graph(), _Watcher() as watcher:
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
        modules, tensors, slots = walk(base := base_of(self.module)), _tensors(base), []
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
        with holding(base, dict.fromkeys(tensors)) as blank:
            return Router(
                blank, _settings(base), tuple(slots), adapters, arguments, constants, reader.autocast, self.is_flat
            )

    def heard(self, block: nn.Module) -> RouterHooks:
        base = base_of(self.module)
        return RouterHooks(base, len(self.widths), self.floats, [x for x in walk(block) if x is not base])
