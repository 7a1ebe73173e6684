"""Learn what a module computes, by running its own forward on three tokens of numbered values.

Each projection, recognised operation and attention call returns fresh numbers, so moving data about can be followed by
value, however the source spells it. Run-time switches are thereby seen as they are set, and no model needs a
description of its own.
"""

import bisect
import contextlib
from collections import UserDict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from patchkit.engine.attention import Mask
from patchkit.engine.layers.glue import NormOf
from patchkit.engine.layers.projection import ProjectionOf
from patchkit.kernels.layers.api import WIDEST_NORM

_TOKENS = 3
_MOVES = {"__get__", "__getitem__", "chunk", "contiguous", "dim", "flatten", "permute", "reshape", "size", "split"}
_MOVES |= {"transpose", "unflatten", "unsqueeze", "view"}
_ELEMENTWISE = {name: name for name in ("add", "mul", "sigmoid", "silu", "sub", "tanh")}
_ELEMENTWISE |= {f"__{side}{name}__": name for name in ("add", "mul") for side in ("", "r")}
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_ACTIVATIONS = {"silu", *_GELUS.values()}

Shared = Mapping[Hashable, Sequence[Tensor]]  # keys and values that pass between layers, [1, heads, tokens, size]


class Mismatch(Exception):
    """Says how the module differs from a form that has parts."""


@dataclass(frozen=True, eq=False)
class Node:
    kind: str
    inputs: tuple[Tensor, ...]
    detail: Any
    output: Tensor


class Trace(TorchFunctionMode):
    """It notes operations while it is entered. Afterwards a mixer walks them back from the `output`."""

    output: Tensor
    returns: int = 0  # if the output came first in a tuple, whose others are None, that tuple's length

    def __init__(
        self, width: int, rotated: int, modules: Sequence[nn.Module], side: int = 0, shared: Shared | None = None
    ) -> None:
        """`modules` hold the weights of any norms. `side` is a second input's width, and `shared` an example."""
        super().__init__()
        self._nodes: list[Node] = []
        self._starts, self._is_paused = [0], False
        self._owners = {id(weight): (m, name) for m in modules for name, weight in m._parameters.items()}
        self.input = self.note("input", (), None, (1, _TOKENS, width))
        self.angles = tuple(self.note("angles", (), None, (1, _TOKENS, rotated)) for _ in range(2))
        self.mask = Mask(self._attend, {})
        self.side = self.note("second input", (), None, (1, _TOKENS, side))
        self._earlier = {
            name: tuple(self.note("earlier layer", (), name, (1, x.shape[1], _TOKENS, x.shape[3])) for x in pair)
            for name, pair in (shared or {}).items()
        }
        self.shared = UserDict[Hashable, Any](self._earlier)
        self._buffers: dict[int, tuple[nn.Module, str]] = {}

    def know_buffers(self, twins: Mapping[nn.Module, nn.Module]) -> None:
        """A twin has copies of them."""
        self._buffers = {id(x): (m, name) for m, twin in twins.items() for name, x in twin._buffers.items()}

    def buffer_behind(self, value: object) -> tuple[nn.Module, str]:
        if id(value) not in self._buffers:
            raise Mismatch("it computes a value that patchkit expects to be a stored constant")
        return self._buffers[id(value)]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def note(self, kind: str, inputs: tuple[Tensor, ...], detail: Any, shape: Sequence[int]) -> Tensor:
        with self.paused():
            start, stop = self._starts[-1], self._starts[-1] + torch.Size(shape).numel()
            output = torch.arange(start, stop, dtype=torch.float64, device="cpu").view(*shape)
        self._starts.append(stop)
        self._nodes.append(Node(kind, inputs, detail, output))
        return output

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", str(func)), kwargs or {}
        tensors = tuple(arg for arg in args if isinstance(arg, Tensor))
        ours = tensors and all(tensor.dtype == torch.float64 and tensor.is_cpu for tensor in tensors)
        if self._is_paused or name == "__get__" or (ours and len(tensors) == 1 and name in _MOVES):
            return func(*args, **kwargs)
        if name == "dropout" and not (kwargs["p"] and kwargs["training"]):
            return args[0]
        if name == "to" and args[1:] == (torch.device("cpu"),) and not kwargs and ours:
            return args[0]
        if name == "gelu" and ours:
            return self.note(_GELUS[kwargs.get("approximate", "none")], tensors, [], tensors[0].shape)
        if not kwargs and len(tensors) == len(args) and (found := self._with_held_tensor(name, *tensors)) is not None:
            return found
        if name == "cat" and (found := self._with_heads(*args, **kwargs)) is not None:
            return found
        if ours and name == "mul" and not kwargs and len(tensors) == 2 and self._spreads_angles(*tensors):
            return self.note("mul", tensors, [], tensors[0].shape)
        is_plain = kwargs in ({}, {"inplace": False})
        if ours and name in _ELEMENTWISE and is_plain and tensors[0].shape == tensors[-1].shape:
            numbers = [arg for arg in args if not isinstance(arg, Tensor)]
            return self.note(_ELEMENTWISE[name], tensors, numbers, tensors[0].shape)
        raise Mismatch(f"it calls {name.strip('_')} outside the operations that patchkit fuses")

    def _with_heads(self, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
        """Pieces of heads, side by side."""
        if dim not in (-1, 3) or not all(x.ndim == 4 and x.dtype == torch.float64 and x.is_cpu for x in tensors):
            return None
        return self.note("cat", tuple(tensors), None, torch.cat(list(tensors), dim).shape)

    def _spreads_angles(self, heads: Tensor, factor: Tensor) -> bool:
        fits = heads.ndim == 4 and factor.shape == (1, 1, *heads.shape[2:])
        return fits and factor.numel() > 0 and self.source(factor).kind == "angles"

    def _with_held_tensor(self, name: str, *given: Tensor) -> Tensor | None:
        """The steps by which a module's own weight or buffer comes to multiply its values."""
        with self.paused():
            match name, given:
                case "float", (weight,) if id(weight) in self._owners:
                    return self.note("weight", (), self._owners[id(weight)], weight.shape)
                case "mul_" | "__imul__", (x, factor) if id(factor) in self._buffers and factor.shape in ((), (1,)):
                    if x is (last := self._nodes[-1]).output:
                        self._nodes[-1] = last = replace(last, output=x.clone())
                        return x.copy_(self.note("factor", (last.output,), self._buffers[id(factor)], x.shape))
                case _ if not all(each.dtype == torch.float64 and each.is_cpu and each.numel() for each in given):
                    pass
                case "float", (x,):
                    return self.note("float", (x,), None, x.shape)
                case "mul" | "__mul__", (x, weight) if self.source(weight).kind == "weight":
                    (owner, attribute), unit = self.made_by("weight", weight).detail, self.made_by("norm", x)
                    if unit.detail.module is None and weight.shape == x.shape[-1:]:
                        return self.note(
                            "norm", unit.inputs, replace(unit.detail, module=owner, name=attribute), x.shape
                        )
                case "type_as", (x, like):
                    norm = self.made_by("norm", x)
                    if self.made_by("float", norm.inputs[0]).inputs[0] is like:
                        return self.note("norm", (like,), norm.detail, x.shape)
        return None

    # What the rewritten modeling files, the twin's projections and the attention back end call.

    def linear(self, module: Any, x: Tensor) -> Tensor:
        return self.note("linear", (x,), module, (*x.shape[:-1], module.out_features))

    def norm(self, x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
        owner = (None, "") if weight is None else self._owners.get(id(weight))
        if owner is None or (weight is not None and weight.shape != x.shape[-1:]) or x.shape[-1] > WIDEST_NORM:
            raise Mismatch("a norm's weight is computed, or does not span one row")
        return self.note("norm", (x,), NormOf(owner[0], owner[1], x.shape[-1], float(eps), offset), x.shape)

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor, heads_at: int) -> Tensor:
        if cos is not self.angles[0] or sin is not self.angles[1] or heads_at not in (1, 2):
            raise Mismatch("it changes its rotary angles")
        return self.note("rope", (x,), heads_at, x.shape)

    def glu(self, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        if gate.shape != up.shape:
            raise Mismatch("its gate is not as wide as what it gates")
        return self.note("gated activation", (gate, up), activation, gate.shape)

    def _attend(self, _mask: Mask, _module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Any) -> Tensor:
        return self.note("attention", (q, k, v), options, (1, _TOKENS, q.shape[1], v.shape[3]))

    # The walk back. Values are [1, tokens, features], with each token's heads side by side.

    def has(self, kind: str) -> bool:
        return any(node.kind == kind for node in self._nodes)

    def source(self, values: Tensor) -> Node:
        return self._nodes[bisect.bisect_right(self._starts, int(values.flatten()[0])) - 1]

    def owner_of(self, weight: object) -> tuple[nn.Module, str] | None:
        """The module that has that very parameter, and its name there."""
        return self._owners.get(id(weight))

    def made_by(self, kind: str, values: Tensor) -> Node:
        node = self.source(values)
        if node.kind != kind or not torch.equal(values, node.output.flatten(2) if kind == "attention" else node.output):
            raise Mismatch("its operations are in an order that patchkit does not know")
        return node

    def optional_rope(self, heads: Tensor) -> tuple[Tensor, bool]:
        """From attention's [1, heads, tokens, size], the values before any rotation, and whether there is one."""
        heads, node = heads.transpose(1, 2), self.source(heads)
        if node.kind != "rope":
            return heads.flatten(2), False
        if node.detail == 2:
            return self.made_by("rope", heads).inputs[0].flatten(2), True
        return self.made_by("rope", heads.transpose(1, 2)).inputs[0].transpose(1, 2).flatten(2), True

    def factors(self, product: Tensor, kinds: Collection[str]) -> tuple[Node, Tensor]:
        """For f(a) * b, where f is of one of those kinds: f's node, and b."""
        terms = self.made_by("mul", product).inputs
        for first, second in (terms, terms[::-1]) if len(terms) == 2 else ():
            if (kind := self.source(first).kind) in kinds:
                return self.made_by(kind, first), second
        raise Mismatch("it multiplies two tensors, and neither is a gate")

    @property
    def has_gate(self) -> bool:
        return any(map(self.has, ("gated activation", *_ACTIVATIONS)))

    def gated(self, product: Tensor) -> tuple[Tensor, Tensor, str]:
        """For activation(gate) * up, the gate, up and the activation's name."""
        if self.source(product).kind == "mul":
            node, up = self.factors(product, _ACTIVATIONS)
            return node.inputs[0], up, node.kind
        node = self.made_by("gated activation", product)
        return node.inputs[0], node.inputs[1], node.detail

    def borrowed(self, keys: Tensor, values: Tensor) -> Hashable | None:
        """The name under which an earlier layer left them, if one did."""
        if (node := self.source(keys)).kind != "earlier layer":
            return None
        if not all(map(torch.equal, (keys, values), self._earlier[node.detail])):
            raise Mismatch("it changes an earlier layer's keys or values")
        return node.detail

    @property
    def lent(self) -> dict[Hashable, Any]:
        """What it has left for later layers."""
        if self._earlier.keys() - self.shared.keys():
            raise Mismatch("it takes away an earlier layer's keys")
        return {name: pair for name, pair in self.shared.items() if pair is not self._earlier.get(name)}

    def optional_norm(self, values: Tensor) -> tuple[Tensor, NormOf | None]:
        """What was normalised, in the same layout, and the norm. It may span each run of that many features."""
        node = self.source(values)
        if node.kind != "norm":
            return values, None
        places, width = (values - node.output.min()).long(), node.detail.width
        whole = places[..., ::width].repeat_interleave(width, -1) // width * width
        if whole.shape != places.shape or not torch.equal(
            places, whole + torch.arange(whole.shape[-1], device="cpu") % width
        ):
            raise Mismatch("it rearranges the output of a norm")
        return node.inputs[0].flatten()[places], node.detail

    def projection_behind(self, pieces: Sequence[Tensor]) -> tuple[ProjectionOf, Tensor]:
        """The linear maps whose outputs, side by side, are the `pieces`; and the one input that they read."""
        nodes = [self.made_by("linear", node.output) for node in dict.fromkeys(map(self.source, pieces))]
        is_whole = torch.equal(torch.cat(list(pieces), 2), torch.cat([node.output for node in nodes], 2))
        if not is_whole or not all(torch.equal(node.inputs[0], nodes[0].inputs[0]) for node in nodes):
            raise Mismatch("its projections read different inputs, or it rearranges their outputs")
        return ProjectionOf([node.detail for node in nodes]), nodes[0].inputs[0]

    def projection_of_input(self, pieces: Sequence[Tensor]) -> ProjectionOf:
        projection, values = self.projection_behind(pieces)
        self.made_by("input", values)
        return projection
