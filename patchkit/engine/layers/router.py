"""A router inside a fused layer. Families differ in little else, and it costs little, so it runs its own torch code.

That keeps each family's rounding, and its way with ties. It runs on a twin that is given a frame's tensors, so one
CUDA graph serves every layer whose router has the same class and settings.
"""

import contextlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from patchkit.engine import context
from patchkit.engine.layers.parameter_lora import Factors
from patchkit.engine.layers.parts import Frame
from patchkit.engine.model.twin import twins_of
from patchkit.engine.provenance.hooks import KINDS
from patchkit.kernels.second_order import own_graph
from patchkit.kernels.tape import pop

Place = tuple[int, str, str]  # of a tensor: which of the router's modules, which of its tables, and the name there


@contextlib.contextmanager
def holding(router: nn.Module, tensors: Mapping[Place, Tensor | None]) -> Iterator[nn.Module]:
    """A twin with those, and with no hooks."""
    with twins_of(router, {}, training=True) as twins, context.using(trace=None):
        modules = list(twins.values())
        for (index, kind, name), tensor in tensors.items():
            vars(modules[index])[kind][name] = tensor
        for table in (vars(each)[kind] for each in modules for kind in KINDS):
            table.clear()
        yield modules[0]


@contextlib.contextmanager
def inner_graph() -> Iterator[None]:
    """Autograd in this thread, which may be capturing, and so with no checks that wait."""
    alone, unchecked = torch.autograd.set_multithreading_enabled(False), torch.autograd.set_detect_anomaly(False)
    with own_graph(), alone, unchecked:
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
        with holding(self.blank, held) as twin, self._precision(x.device):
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
        with inner_graph():
            outputs = self(x, self.merged(leaves))
            given = [grad.to(outputs[index].dtype) for index, grad in grads.items()]
            grad, *found = torch.autograd.grad([outputs[i] for i in grads], [x, *(leaves[n] for n in trained)], given)
        frame.gradients |= zip(trained, map(Tensor.contiguous, found), strict=True)
        return grad
