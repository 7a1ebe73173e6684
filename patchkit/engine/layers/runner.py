"""Run parts under autograd, replaying one CUDA graph for all the layers that are alike.

Even by hand, a layer's hundred launches take a host longer than a fast GPU takes to run them on a few thousand tokens.
But within a pass, layers differ only in their weights. So one layer is captured on buffers for those, and each layer
copies its own in and replays it. The kernels, and so the results, are the same either way.
"""

import contextlib
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from patchkit.engine.layers import lora
from patchkit.engine.layers.glue import Layer
from patchkit.engine.layers.parts import Footprint, Frame, Part, Reading
from patchkit.engine.layers.projection import Projection
from patchkit.engine.layers.token_mixers import TokenMixer
from patchkit.engine.model.rows import random_state, set_random_state
from patchkit.engine.tokens import PackedTokens
from patchkit.kernels import graphs
from patchkit.kernels.precompile import precompiling
from patchkit.kernels.second_order import first_order_only
from patchkit.kernels.tape import Tape

# Tokens times a layer's weights, beyond which the GPU is the limit anyway, and copying the weights is a loss.
MOST_REPLAYED_WORK = 6e11

_REPEATED: set[Hashable] = set()  # the kinds of layer that have run twice in one pass
_COMPILED: set[Hashable] = set()


class _Work:
    """A part's passes as functions of tensors alone, which is what a graph captures.

    The arguments are [1, tokens, width] hidden states, then that many `angles`, any prefix, and the part's own.
    """

    def __init__(self, part: Part, tokens: PackedTokens, dtype: torch.dtype, angles: int, own: list[Tensor]) -> None:
        self.part, self.tokens, self.dtype, self._angles, self._own = part, tokens, dtype, angles, len(own)
        self.trained = [slot for slot, tensor in enumerate(own) if tensor.requires_grad]
        self.draws = any(each.draws for each in part.leaves)
        self.mixes_tokens = any(isinstance(each, TokenMixer) for each in part.leaves)
        self.footprint = Footprint(*map(sum, zip(*(each.prepare(tokens, dtype) for each in part.leaves), strict=True)))
        self._bundles = [x for each in part.leaves if isinstance(each, Projection) for x in each.bundles(tokens, dtype)]

    @contextlib.contextmanager
    def _frame(self, x: Tensor, rest: Sequence[Tensor], tape: Tape) -> Iterator[Frame]:
        given, own = rest[: len(rest) - self._own], rest[len(rest) - self._own :]
        frame = Frame(own, self.tokens, self.dtype, x.dtype, tape, given[: self._angles], given[self._angles :])
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            lora.load(self._bundles, frame)
            yield frame

    def forward(self, tensors: Sequence[Tensor], tape: Tape | None = None) -> list[Tensor]:
        """The output, and then any state for the next pass."""
        x, *rest = tensors
        with self._frame(x, rest, deque(maxlen=0) if tape is None else tape) as frame:
            frame.handed_over = []
            return [self.part.forward(x[0].contiguous(), frame).unsqueeze(0).detach(), *frame.handed_over]

    def backward(self, tensors: Sequence[Tensor], tape: Tape | None = None) -> list[Any]:
        """The gradients of the input and of the trained slots. Takes the output's, and without a tape the input too."""
        grad, *rest = tensors
        x = rest.pop(0) if tape is None else grad
        with self._frame(x, rest, tape or []) as frame:
            frame.gradients, frame.overwrites = dict.fromkeys(self.trained), tape is None
            if tape is None:
                self.part.record(x[0].contiguous(), frame)
            grad = self.part.backward(grad[0].contiguous(), frame)
            lora.collect(self._bundles, frame)
            return [grad.unsqueeze(0), *frame.gradients.values()]

    @property
    def is_capturable(self) -> bool:
        """A lone part may overwrite its input, and a dispatch mode must see each operation once."""
        is_observed = torch._C._len_torch_dispatch_stack()
        return isinstance(self.part, Layer) and not (self.footprint.uncapturable or is_observed)

    def is_worth_replaying(self, tensors: Sequence[Tensor], backward: bool) -> bool:
        x, own, needs = tensors[0], tensors[len(tensors) - self._own :], self.footprint
        room, outputs = graphs.room(x.device), x.shape[1] * needs.outputs
        if not self.is_capturable or 4 * sum(each.nbytes for each in own) > room:
            return False
        # Backward holds most either in the channel mixer or in the token mixer.
        held = needs.kept + (max(2.25 * outputs, 1.25 * outputs + needs.made) if backward else 1.5 * outputs)
        size = held * self.dtype.itemsize + (sum(own[slot].nbytes for slot in self.trained) if backward else 0)
        return x.shape[1] * needs.weights <= MOST_REPLAYED_WORK and size <= room

    def compile(self, tensors: list[Tensor], case: Hashable) -> None:
        """All its kernels side by side, the first time."""
        if case in _COMPILED or not self.is_capturable:
            return
        _COMPILED.add(case)
        with precompiling(), _drawing_from(random_state(tensors[0].device), tensors[0].device):
            out = self.forward(tensors)[0]
            if torch.is_grad_enabled() and len(tensors) == 1 + self._angles + self._own:
                self.backward([out, *tensors])


class _Graphs:
    """Those of one kind of layer, in one pass."""

    def __init__(self, work: _Work, kind: Hashable) -> None:
        self.work, self._kind, self._has_run = work, kind, False
        self.forward_graph: graphs.Graph | None = None
        self._backward_graph: graphs.Graph | None = None
        self._examples: list[Tensor] = []  # if the backward pass is worth a graph

    def forward(self, tensors: list[Tensor], recomputed: bool) -> list[Tensor]:
        """Keeps nothing. The very first layer of a kind runs as it is, which readies what a capture could not."""
        work = self.work
        if self.forward_graph is None:
            if self._has_run:
                _REPEATED.add(self._kind)
            if self._kind in _REPEATED and work.is_worth_replaying(tensors, backward=False):
                self.forward_graph = graphs.try_graph(work.forward, tensors, work.draws)
            if self.forward_graph and recomputed and work.is_worth_replaying(tensors, backward=True):
                self._examples = [tensor.detach() for tensor in (tensors[0], *tensors)]
        self._has_run = True
        return graphs.keep(self.forward_graph(tensors)) if self.forward_graph else work.forward(tensors)

    def backward(self, tensors: list[Tensor]) -> list[Any]:
        return graphs.keep(self._backward_graph(tensors)) if self._backward_graph else self.work.backward(tensors)

    def finish(self) -> None:
        self.forward_graph, examples, self._examples, work = None, self._examples, [], self.work
        if examples:
            for part in work.part.leaves:
                part.prepare_backward(work.tokens, work.dtype)
            with torch.cuda.device_of(examples[0]):
                self._backward_graph = graphs.try_graph(work.backward, examples, work.draws)


class Runner:
    """For one pass."""

    def __init__(self, tokens: PackedTokens) -> None:
        self._tokens, self._graphs, self.has_replayed = tokens, dict[Hashable, _Graphs](), False

    def __call__(self, reading: Reading, recompute: bool, x: Tensor, angles: Sequence[Tensor]) -> Tensor:
        (part, own, _), dtype, tokens = reading, reading.dtype or x.dtype, self._tokens
        x = x if isinstance(part, Layer | Projection) else x.to(dtype)
        angles = [] if isinstance(part, Projection) else [each.contiguous() for each in angles]
        forms = *[(t.shape[2], t.dtype) for t in (x, *angles)], *[(t.shape, t.dtype, t.requires_grad) for t in own]
        with torch.cuda.device_of(x):
            same = self._graphs.get(kind := (part, x.device, dtype, forms))
            work = same.work if same else _Work(part, tokens, dtype, len(angles), own)
            tensors = [x, *angles, *(tokens.take_prefix() if work.mixes_tokens else ()), *own]
            if same is None:
                same = self._graphs[kind] = _Graphs(work, kind)
                work.compile(tensors, (kind, tokens.backend, torch.is_grad_enabled()))
            if torch.is_grad_enabled() and (work.trained or x.requires_grad):
                out, *state = _Function.apply(x, same, tensors, recompute, *[own[slot] for slot in work.trained])
            else:
                out, *state = same.forward(tensors, recomputed=False)
        tokens.hand_over(state)
        return out

    def finish(self) -> None:
        """Call it after the pass's last launch, so that the GPU has work while the backward graphs are captured."""
        for same in self._graphs.values():
            self.has_replayed |= same.forward_graph is not None
            same.finish()


@contextlib.contextmanager
def _drawing_from(state: Tensor | None, device: torch.device) -> Iterator[None]:
    if state is None:
        yield
        return
    present = random_state(device)
    set_random_state(state, device)
    try:
        yield
    finally:
        set_random_state(present, device)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, same: _Graphs, tensors: list[Tensor], recompute: bool, *_: Tensor) -> Any:
        ctx.same, ctx.rest, ctx.recompute = same, tensors[1:], recompute
        ctx.random_state = random_state(x.device) if recompute and same.work.draws else None
        tape: Tape = [x] if recompute else []
        out, *state = same.forward(tensors, recomputed=True) if recompute else same.work.forward(tensors, tape)
        ctx.save_for_backward(*tape)
        ctx.mark_non_differentiable(*state)
        ctx.set_materialize_grads(False)
        return out, *state

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        grad, *found = _gradients(ctx, grad)
        return grad, None, None, None, *found


@first_order_only
def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    tape = list(ctx.saved_tensors)
    with _drawing_from(ctx.random_state, grad.device):
        if ctx.recompute:
            return tuple(ctx.same.backward([grad, *tape, *ctx.rest]))
        return tuple(ctx.same.work.backward([grad, *ctx.rest], tape))
