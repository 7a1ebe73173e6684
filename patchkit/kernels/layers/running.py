"""Run lean layers under autograd, replaying one CUDA graph for all that are alike.

Even by hand, a layer's hundred launches take a host longer than a fast GPU takes to run them on a few thousand tokens.
But within a pass, layers differ only in their weights. So one layer is captured on stand-ins for those, and each layer
copies its own in and replays it. The kernels, and so the results, are the same either way.
"""

import contextlib
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from patchkit.kernels import graphs
from patchkit.kernels.attention.by_hand import Attention
from patchkit.kernels.layers.lean import Computation, Layer
from patchkit.kernels.precompile import precompiling
from patchkit.kernels.second_order import first_order_only
from patchkit.kernels.tape import Discard

# Tokens times a layer's weights, beyond which the GPU is the limit anyway, and copying the weights is a loss.
MOST_REPLAYED_WORK = 6e11

_REPEATED: set[Hashable] = set()  # the kinds of layer that have run twice in one pass
_REHEARSED: set[Hashable] = set()


def _is_unobserved(attention: Attention) -> bool:
    """Dense attention goes through autograd and its hooks, and a dispatch mode must see each operation once."""
    return attention.backend != "dense" and not torch._C._len_torch_dispatch_stack()


def _worth_replaying(layer: Layer, x: Tensor, attention: Attention, backward: bool) -> bool:
    if not _is_unobserved(attention):
        return False
    weights = [linear.weight for group in layer.groups for linear in group]
    size, room = sum(weight.nbytes for weight in weights), graphs.room(x.device)
    if x.shape[1] * sum(map(Tensor.numel, weights)) > MOST_REPLAYED_WORK or 4 * size > room:
        return False
    # Backward holds most either in the MLP, or in attention, where each sequence has its own gradient of shared
    # keys. Flash attention also copies those keys, and has a gradient for each query head.
    (queries, keys, _), outputs = layer.shape.heads, x.shape[1] * sum(map(len, weights))
    copies = sum(map(len, attention.layout.keys)) * layer.head_size
    kept, made = (2 * keys, 2 * queries + 2 * keys) if attention.backend == "flash" else (0, 2 * keys)
    if not backward:
        return (kept * copies + 1.5 * outputs) * layer.dtype.itemsize <= room
    held = kept * copies + max(2.25 * outputs, 1.25 * outputs + made * copies)
    return held * layer.dtype.itemsize + sum(weight.nbytes for weight in weights if weight.requires_grad) <= room


def _without_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast(x.device.type, enabled=False)


def _forward(layer: Layer, attention: Attention, count: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    """`tensors` are the `count` inputs, and then what stands in for the layer's own."""
    x, cos, sin, *borrowed = tensors[:count]
    with torch.no_grad(), _without_autocast(x):
        return Computation(layer.over(tensors[count:]), cos, sin, attention).forward(x, borrowed, Discard())


def _backward(layer: Layer, attention: Attention, trained: list[bool], tensors: Sequence[Tensor]) -> list[Any]:
    grad, x, cos, sin, *own = tensors
    with torch.no_grad(), _without_autocast(x):
        computation = Computation(layer.over(own), cos, sin, attention)
        return computation.recomputed_backward(grad, x, list(itertools.compress(own, trained)))


class Runner:
    """For the layers of one pass that attend in one way, with the same heads."""

    def __init__(self, attention: Attention) -> None:
        self.attention = attention
        self.replays = 0
        self._forward_graphs: dict[Hashable, graphs.Graph | None] = {}  # for each kind of layer so far
        self._owed: dict[Hashable, tuple[Layer, list[Tensor]]] = {}  # kinds whose backward pass is worth a graph
        self._backward_graphs: dict[Hashable, graphs.Graph | None] = {}

    def __call__(
        self, layer: Layer, x: Tensor, angles: Sequence[Tensor], borrowed: Sequence[Tensor], recompute: bool
    ) -> Sequence[Tensor]:
        """The output, and then any keys and values that the attention lends.

        `x` is [1, tokens, hidden], and each of the `angles` [1, tokens, rotated size]. `borrowed` is keys and values,
        or empty; with any, there must be no backward pass.
        """
        if not self.attention.backend:
            self.attention.ready(layer.shape.heads, layer.head_size, layer.dtype)
        inputs = [x, angles[0].contiguous(), angles[1].contiguous(), *borrowed]
        kind = x.device, x.dtype, angles[0].dtype, angles[0].shape[2], layer.dtype, layer.kind
        trained = [tensor for tensor in layer.tensors if tensor.requires_grad]
        has_backward = torch.is_grad_enabled() and (bool(trained) or x.requires_grad)
        with torch.cuda.device_of(x):
            if (case := (kind, self.attention.backend, self.attention.window, has_backward)) not in _REHEARSED:
                _REHEARSED.add(case)
                self._rehearse(layer, inputs, has_backward)
            if has_backward:
                return _Function.apply(x, self, layer, kind, inputs, recompute, *trained)
            return self.forward(layer, kind, inputs, recomputed=False)

    def _rehearse(self, layer: Layer, inputs: list[Tensor], has_backward: bool) -> None:
        if not _is_unobserved(self.attention):
            return
        x, own = inputs[0], layer.tensors
        with precompiling(), _drawing_from(_generator(x.device).get_state(), x.device):
            _forward(layer, self.attention, len(inputs), inputs + own)
            if has_backward:
                _backward(layer, self.attention, [tensor.requires_grad for tensor in own], [x, *inputs, *own])

    def forward(self, layer: Layer, kind: Hashable, inputs: list[Tensor], recomputed: bool) -> list[Tensor]:
        """Keeps nothing. The very first layer of a kind runs as it is, which readies what a capture could not."""
        tensors, graph = inputs + layer.tensors, self._forward_graphs.get(kind)
        work = functools.partial(_forward, layer, self.attention, len(inputs))
        if graph is None and kind in self._forward_graphs:
            _REPEATED.add(kind)
        if graph is None and kind in _REPEATED and _worth_replaying(layer, inputs[0], self.attention, backward=False):
            graph = graphs.try_graph(work, tensors, layer.draws)
            if graph and recomputed and _worth_replaying(layer, inputs[0], self.attention, backward=True):
                self._owed[kind] = layer, [tensor.detach() for tensor in inputs]
        self._forward_graphs[kind] = graph
        self.replays += graph is not None
        return work(tensors) if graph is None else graphs.keep(graph(tensors))

    def backward(self, layer: Layer, kind: Hashable, inputs: list[Tensor], trained: list[bool]) -> list[Any]:
        """The input's gradient, and those of the `trained` tensors."""
        tensors = inputs + layer.tensors
        if graph := self._backward_graphs.get(kind):
            return graphs.keep(graph(tensors))
        return _backward(layer, self.attention, trained, tensors)

    def finish(self) -> None:
        """Call it after the pass's last launch, so that the GPU has work while the backward graphs are captured."""
        self._forward_graphs.clear()
        while self._owed:
            kind, (layer, inputs) = self._owed.popitem()
            own = layer.tensors
            work = functools.partial(_backward, layer, self.attention, [tensor.requires_grad for tensor in own])
            self.attention.ready_backward()
            with torch.cuda.device_of(inputs[0]):
                self._backward_graphs[kind] = graphs.try_graph(work, [inputs[0], *inputs, *own], layer.draws)


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextlib.contextmanager
def _drawing_from(state: Tensor | None, device: torch.device) -> Iterator[None]:
    if state is None:
        yield
        return
    present = _generator(device).get_state()
    _generator(device).set_state(state)
    try:
        yield
    finally:
        _generator(device).set_state(present)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        runner: Runner,
        layer: Layer,
        kind: Hashable,
        inputs: list[Tensor],
        recompute: bool,
        *_: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.call, ctx.angles, ctx.recompute = (runner, layer, kind), inputs[1:], recompute
        ctx.trained = [tensor.requires_grad for tensor in layer.tensors]
        ctx.parameters = list(itertools.compress(layer.tensors, ctx.trained))
        ctx.random_state = _generator(x.device).get_state() if recompute and layer.draws else None
        tape: list[Tensor | None] = [x] if recompute else []
        if recompute:
            out, *lent = runner.forward(layer, kind, inputs, recomputed=True)
        else:
            with _without_autocast(x):
                out, *lent = Computation(layer, inputs[1], inputs[2], runner.attention).forward(x, (), tape)
        ctx.save_for_backward(*tape)
        ctx.mark_non_differentiable(*lent)
        ctx.set_materialize_grads(False)
        return out, *lent

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        grad, *found = _gradients(ctx, grad)
        return grad, None, None, None, None, None, *found


@first_order_only
def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (runner, layer, kind), tape = ctx.call, list(ctx.saved_tensors)
    with _drawing_from(ctx.random_state, grad.device):
        if ctx.recompute:
            return tuple(runner.backward(layer, kind, [grad, *tape, *ctx.angles], ctx.trained))
        with _without_autocast(grad):
            computation = Computation(layer, ctx.angles[0], ctx.angles[1], runner.attention)
            return tuple(computation.backward(grad, tape, ctx.parameters))
