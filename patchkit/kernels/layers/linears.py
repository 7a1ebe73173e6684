"""Linear layers that read one input, with their LoRA adapters, forward and backward by hand.

Their outputs lie side by side in one buffer. So adapters that agree in scale and have no dropout act as one: their A
matrices stacked, and their B matrices on a diagonal. That takes q, k and v from six products to two.
"""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from patchkit.kernels.copies import copy_all
from patchkit.kernels.head.products import safe_rows
from patchkit.kernels.layers import piecewise
from patchkit.kernels.tape import Tape, pop


class Adapter(NamedTuple):
    """Adds scale * dropout(x) @ a.T @ b.T"""

    a: Tensor
    b: Tensor
    scale: float
    dropout: float


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    adapter: Adapter | None


class _Buffers(NamedTuple):
    """For adapters that act as one: the whole A and B, and each adapter's block of A and then of B."""

    a: Tensor
    b: Tensor
    blocks: Sequence[Tensor]


@functools.cache  # never dropped, because a CUDA graph may still use them
def _buffers(
    _use: object, shapes: tuple[torch.Size, ...], width: int, dtype: torch.dtype, device: torch.device
) -> _Buffers:
    """Layers run one after another, so they all share these. `shapes` are those of the B matrices."""
    outputs, ranks = map(list, zip(*shapes, strict=True))
    with torch.inference_mode(False):
        a, b = (
            torch.zeros(shape, dtype=dtype, device=device)
            for shape in ((sum(ranks), width), (sum(outputs), sum(ranks)))
        )
        diagonal = [rows.split(ranks, 1)[i] for i, rows in enumerate(b.split(outputs))]
        return _Buffers(a, b, [block for pair in zip(a.split(ranks), diagonal, strict=True) for block in pair])


class _Bundle(NamedTuple):
    adapters: list[Adapter]
    columns: slice | None  # of the output, if not all
    weights: _Buffers
    gradients: _Buffers


class Linears:
    def __init__(self, name: int, linears: Sequence[Linear], dtype: torch.dtype) -> None:
        """`name` tells this group from the layer's others. `dtype` is that of the products."""
        self.linears, self.dtype = linears, dtype
        self.sizes = [linear.weight.shape[0] for linear in linears]
        narrow, wide = sorted((linears[0].weight.shape[1], sum(self.sizes)))
        self._most_tokens = rows if narrow <= (rows := safe_rows(wide)) else 0  # for products in one piece
        self.bundles: list[_Bundle] = []
        adapters = [linear.adapter for linear in linears if linear.adapter]
        if len(adapters) == len(linears) and all(a.scale == adapters[0].scale and not a.dropout for a in adapters):
            self._bundle(name, adapters, None)
            return
        for index, linear in enumerate(linears):
            if linear.adapter:
                self._bundle(name, [linear.adapter], slice(sum(self.sizes[:index]), sum(self.sizes[: index + 1])))

    def _bundle(self, name: int, adapters: list[Adapter], columns: slice | None) -> None:
        first, slot = adapters[0].a, (name, len(self.bundles))
        kind = tuple(adapter.b.shape for adapter in adapters), first.shape[1], self.dtype, first.device
        self.bundles.append(_Bundle(adapters, columns, _buffers((slot, 0), *kind), _buffers((slot, 1), *kind)))

    def _cast(self, parameter: Tensor) -> Tensor:
        return parameter if parameter.dtype == self.dtype else parameter.to(self.dtype)

    def _parts(self, joined: Tensor) -> Sequence[Tensor]:
        return joined.split_with_sizes(self.sizes, 1) if len(self.sizes) > 1 else (joined,)

    def _products(self, x: Tensor) -> ModuleType:
        """What has the `mm` and `addmm` for this many tokens."""
        return torch if x.shape[0] <= self._most_tokens else piecewise

    def forward(self, x: Tensor, tape: Tape) -> Tensor:
        out, by = x.new_empty(x.shape[0], sum(self.sizes)), self._products(x)
        for linear, part in zip(self.linears, self._parts(out), strict=True):
            if linear.bias is None:
                by.mm(x, self._cast(linear.weight).T, out=part)
            else:
                by.addmm(self._cast(linear.bias), x, self._cast(linear.weight).T, out=part)
        for bundle, low in zip(self.bundles, self.record(x, tape), strict=True):
            part = out if bundle.columns is None else out[:, bundle.columns]
            by.addmm(part, low, bundle.weights.b.T, alpha=bundle.adapters[0].scale, out=part)
        return out

    def record(self, x: Tensor, tape: Tape) -> list[Tensor]:
        """All of `forward` that `backward` needs, which is not the output. Returns each bundle's x @ A.T."""
        lows = []
        for bundle in self.bundles:
            rate = bundle.adapters[0].dropout
            dropped, kept = torch.native_dropout(x, rate, True) if rate else (x, None)
            lows.append(self._products(x).mm(dropped, bundle.weights.a.T))
            tape += dropped, kept, lows[-1]
        tape.append(x)
        return lows

    def backward(self, grad: Tensor, tape: Tape, found: "Gradients") -> Tensor:
        x, parts, by = pop(tape), self._parts(grad), self._products(grad)
        out = by.mm(parts[0], self._cast(self.linears[0].weight))
        for linear, part in zip(self.linears[1:], parts[1:], strict=True):
            by.addmm(out, part, self._cast(linear.weight), out=out)
        for linear, part in zip(self.linears, parts, strict=True):
            if found.wants(linear.weight):
                found.add(linear.weight, by.mm(part.T, x))
            if found.wants(linear.bias):
                found.add(linear.bias, part.sum(0))
        for bundle in reversed(self.bundles):
            low, kept, dropped = pop(tape), tape.pop(), pop(tape)
            part, (*_, scale, rate) = grad if bundle.columns is None else grad[:, bundle.columns], bundle.adapters[0]
            low_grad = by.mm(part, bundle.weights.b)
            by.addmm(bundle.gradients.b, part.T, low, beta=0, alpha=scale, out=bundle.gradients.b)
            by.addmm(bundle.gradients.a, low_grad.T, dropped, beta=0, alpha=scale, out=bundle.gradients.a)
            if kept is None:
                by.addmm(out, low_grad, bundle.weights.a, alpha=scale, out=out)
            else:
                out.addcmul_(by.mm(low_grad, bundle.weights.a), kept, value=scale / (1 - rate))
        return out


class Gradients:
    """Those of one layer's trained parameters."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.by_id: dict[int, Tensor | None] = dict.fromkeys(map(id, parameters))

    def wants(self, parameter: Tensor | None) -> bool:
        return id(parameter) in self.by_id

    def add(self, parameter: Tensor | None, gradient: Tensor) -> None:
        if self.wants(parameter):
            known = self.by_id[id(parameter)]
            self.by_id[id(parameter)] = gradient if known is None else known + gradient

    def take(self, parameter: Tensor) -> Tensor | None:
        """None the second time, for a parameter that has two places in the layer."""
        return self.by_id.pop(id(parameter), None)


class Adapters:
    """All of a layer's adapters, which move to and from their shared buffers together."""

    def __init__(self, groups: Sequence[Linears]) -> None:
        self._bundles = [bundle for group in groups for bundle in group.bundles]
        self._parameters = [x for bundle in self._bundles for adapter in bundle.adapters for x in adapter[:2]]

    def load(self) -> None:
        if self._bundles:
            blocks = [block for bundle in self._bundles for block in bundle.weights.blocks]
            copy_all([parameter.contiguous() for parameter in self._parameters], blocks, matrices=True)

    def collect(self, found: Gradients) -> None:
        if self._bundles:
            copies = [parameter.new_empty(parameter.shape) for parameter in self._parameters]
            copy_all([block for bundle in self._bundles for block in bundle.gradients.blocks], copies, matrices=True)
            for parameter, gradient in zip(self._parameters, copies, strict=True):
                found.add(parameter, gradient)
