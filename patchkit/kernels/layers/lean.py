"""A dense decoder layer on packed tokens, forward and backward by hand.

    h   = x + gain * [norm] o(attention([rope] [norm] q, [rope] [norm] k, v))    q, k, v = projections of norm(x)
    out = h + gain * [norm] down(activation(gate) * up)                          gate, up = projections of norm(h)

Stock builds a graph node, and pays for a Python module call, at each of some sixty operations, and recomputes them all.
Here the launches follow one another with little between them, and recomputation leaves out the last product.
"""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from patchkit.kernels.attention.by_hand import Attention
from patchkit.kernels.layers import glu, norm, rope
from patchkit.kernels.layers.linears import Adapter, Adapters, Gradients, Linear, Linears
from patchkit.kernels.layers.norm import Norm
from patchkit.kernels.tape import Tape, pop


class Shape(NamedTuple):
    """Everything about a layer but its linear maps. The norms have no bias."""

    heads: tuple[int, int, int]  # of queries, keys and values
    attention_input: Norm
    query: Norm | None
    key: Norm | None
    rotary: bool
    attention_output: Norm | None
    attention_gain: float
    mlp_input: Norm
    activation: str
    mlp_output: Norm | None
    mlp_gain: float

    @property
    def norms(self) -> list[Norm]:
        return [field for field in self if isinstance(field, Norm)]


@dataclass(eq=False)
class Layer:
    shape: Shape
    groups: Sequence[Sequence[Linear]]  # q, k and v; o; gate and up; down
    dtype: torch.dtype  # of the products

    @property
    def head_size(self) -> int:
        return sum(len(linear.weight) for linear in self.groups[0]) // sum(self.shape.heads)

    @functools.cached_property
    def draws(self) -> bool:
        return any(linear.adapter and linear.adapter.dropout for group in self.groups for linear in group)

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        found = [part.weight for part in self.shape.norms]
        for group in self.groups:
            for weight, bias, adapter in group:
                found += (weight,) if bias is None else (weight, bias)
                found += adapter[:2] if adapter else ()
        return found

    def over(self, tensors: Sequence[Tensor]) -> "Layer":
        """The same layer, with these in the place of its `tensors`."""
        new = iter(tensors).__next__

        def linear(old: Linear) -> Linear:
            weight, bias = new(), None if old.bias is None else new()
            return Linear(weight, bias, old.adapter and Adapter(new(), new(), *old.adapter[2:]))

        shape = Shape._make(Norm(new(), *field[1:]) if isinstance(field, Norm) else field for field in self.shape)
        return Layer(shape, [list(map(linear, group)) for group in self.groups], self.dtype)

    @functools.cached_property
    def kind(self) -> Hashable:
        """Equal for layers that differ only in `dtype` and the values of their `tensors`."""
        settings = [field[1:] if isinstance(field, Norm) else field for field in self.shape]
        linears = [tuple((x.bias is None, x.adapter and x.adapter[2:]) for x in group) for group in self.groups]
        return *settings, *linears, *[(t.shape, t.dtype, t.requires_grad) for t in self.tensors]


class Computation:
    """One layer's forward or backward pass. The residual stream is [1, tokens, hidden]."""

    def __init__(self, layer: Layer, cos: Tensor, sin: Tensor, attention: Attention) -> None:
        self.shape, self.dtype, self.angles, self.attention = layer.shape, layer.dtype, (cos, sin), attention
        groups = [Linears(index, group, layer.dtype) for index, group in enumerate(layer.groups)]
        self.qkv, self.out, self.gate_up, self.down = groups
        self.adapters = Adapters(groups)
        self.adapters.load()

    def forward(self, x: Tensor, borrowed: Sequence[Tensor], tape: Tape) -> list[Tensor]:
        """The output, and then any keys and values that the attention lends."""
        lent: list[Tensor] = []
        h, product = self._up_to_the_last_product(x, tape, borrowed, lent)
        branch = _optional_norm(self.down.forward(product, tape), self.shape.mlp_output, h.dtype, tape)
        return [torch.add(h.unsqueeze(0), branch, alpha=self.shape.mlp_gain), *lent]

    def recomputed_backward(self, grad: Tensor, x: Tensor, trained: Sequence[Tensor]) -> list[Tensor | None]:
        tape: Tape = []
        _, product = self._up_to_the_last_product(x, tape)
        if self.shape.mlp_output is None:
            self.down.record(product, tape)
        else:
            tape.append(self.down.forward(product, tape))
        del _, product
        return self.backward(grad, tape, trained, overwrite=True)

    def _up_to_the_last_product(
        self, x: Tensor, tape: Tape, borrowed: Sequence[Tensor] = (), lent: list[Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        shape, x = self.shape, x[0].contiguous()
        tape.append(x)
        q, k, v = self._heads(self.qkv.forward(norm.forward(x, shape.attention_input, self.dtype)[0], tape))
        q, k = _optional_norm(q, shape.query, self.dtype, tape), _optional_norm(k, shape.key, self.dtype, tape)
        if shape.rotary:  # in place: backward needs neither input
            rope.rotate(q, k, *self.angles, q, k, backward=False)
        if lent is not None and self.attention.lent is not None:
            lent += k.index_select(0, self.attention.lent), v.index_select(0, self.attention.lent)
        if borrowed:
            k, v = torch.cat([k, borrowed[0]]), torch.cat([v, borrowed[1]])
        branch = self.out.forward(self.attention.forward(q, k, v, tape).flatten(1), tape)
        del q, k, v
        branch = _optional_norm(branch, shape.attention_output, x.dtype, tape)

        branch, h = norm.forward(branch, shape.mlp_input, self.dtype, x, shape.attention_gain)
        tape.append(h)
        joined = self.gate_up.forward(branch, tape)
        tape.append(joined)
        gate, up = joined.chunk(2, 1)
        return h, glu.launch(gate, up, shape.activation, gate.new_empty(gate.shape))

    def _heads(self, joined: Tensor) -> tuple[Tensor, ...]:
        return joined.view(joined.shape[0], sum(self.shape.heads), -1).split_with_sizes(self.shape.heads, 1)

    def backward(
        self, grad: Tensor, tape: Tape, trained: Sequence[Tensor], overwrite: bool = False
    ) -> list[Tensor | None]:
        """The input's gradient, and then those of `trained`. Only with `overwrite` is the tape spoilt."""
        shape, grad, found = self.shape, grad[0].contiguous(), Gradients(trained)
        branch = self.down.backward(self._into_branch(grad, shape.mlp_gain, shape.mlp_output, tape, found), tape, found)
        branch = self.gate_up.backward(self._through_glu(branch, pop(tape), overwrite), tape, found)
        grad = _norm_backward(branch, shape.mlp_input, tape, found, carried=grad)

        branch = self._into_branch(grad, shape.attention_gain, shape.attention_output, tape, found)
        joined = branch.new_empty(branch.shape[0], sum(self.qkv.sizes))
        q_out, k_out, v_out = self._heads(joined)
        q, k = self.attention.backward(self.out.backward(branch, tape, found).view(q_out.shape), tape, v_out)
        if shape.rotary:
            targets = q if shape.query else q_out, k if shape.key else k_out
            rope.rotate(q, k, *self.angles, *targets, backward=True)
        for head_grad, head_norm, out in (k, shape.key, k_out), (q, shape.query, q_out):
            if head_norm:
                _norm_backward(head_grad, head_norm, tape, found, out=out)
            elif not shape.rotary:
                out.copy_(head_grad)
        grad = _norm_backward(self.qkv.backward(joined, tape, found), shape.attention_input, tape, found, carried=grad)
        self.adapters.collect(found)
        return [grad.unsqueeze(0), *map(found.take, trained)]

    def _through_glu(self, grad: Tensor, joined: Tensor, overwrite: bool) -> Tensor:
        out = joined if overwrite else torch.empty_like(joined)
        (gate, up), (gate_out, up_out) = joined.chunk(2, 1), out.chunk(2, 1)
        glu.launch(gate, up, self.shape.activation, gate_out, grad, up_out)
        return out

    def _into_branch(self, grad: Tensor, gain: float, after: Norm | None, tape: Tape, found: Gradients) -> Tensor:
        """From the residual stream's gradient, that of a branch's last product."""
        grad = grad if gain == 1 else grad * gain
        return _norm_backward(grad, after, tape, found) if after else grad.to(self.dtype)


def _optional_norm(x: Tensor, part: Norm | None, dtype: torch.dtype, tape: Tape) -> Tensor:
    if part is None:
        return x
    tape.append(x)
    return norm.forward(x, part, dtype)[0]


def _norm_backward(
    grad: Tensor, part: Norm, tape: Tape, found: Gradients, carried: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    out, sums = norm.backward(grad, pop(tape), part, found.wants(part.weight), carried, out)
    if sums:
        found.add(part.weight, sums[0])
    return out
