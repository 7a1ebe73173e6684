"""A dense decoder layer on packed tokens, as one autograd function with its own recomputation.

    h   = x + gain * [norm] o(attention([rope] [norm] q, [rope] [norm] k, v))    q, k, v = projections of norm(x)
    out = h + gain * [norm] down(activation(gate) * up)                          gate, up = projections of norm(h)

Stock builds a graph node, and pays for a Python module call, at each of some sixty operations, and recomputes them all.
Here the launches follow one another with little between them, and recomputation leaves out the last product.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from patchkit.kernels.attention.by_hand import Attention
from patchkit.kernels.layers import glu, norm, rope
from patchkit.kernels.layers.linears import Adapters, Gradients, Linears, Tape, pop
from patchkit.kernels.layers.norm import Norm


class Shape(NamedTuple):
    """Everything about a layer but its linear maps."""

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


@dataclass
class Layer:
    shape: Shape
    qkv: Linears
    out: Linears
    gate_up: Linears
    down: Linears

    def __post_init__(self) -> None:
        groups = self.qkv, self.out, self.gate_up, self.down
        self.dtype, self.adapters = self.qkv.dtype, Adapters(groups)
        tensors = [tensor for part in self.shape.norms for tensor in part[:2]] + self.adapters.a + self.adapters.b
        tensors += [tensor for group in groups for linear in group.linears for tensor in linear[:2]]
        self.trained = list({id(t): t for t in tensors if t is not None and t.requires_grad}.values())

    def __call__(self, x: Tensor, angles: tuple[Tensor, Tensor], attention: Attention, recompute: bool) -> Tensor:
        """`x` is [1, tokens, hidden], and each of the `angles` [1, tokens, rotated size]."""
        call = _Call(self, angles[0].contiguous(), angles[1].contiguous(), attention)
        if torch.is_grad_enabled() and (self.trained or x.requires_grad):
            return _Function.apply(x, call, recompute, *self.trained)
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False), torch.cuda.device_of(x):
            self.adapters.load()
            return call.forward(x, _Discard())


class _Discard(Tape):
    """A tape that keeps nothing alive."""

    def append(self, _: Tensor | None) -> None:
        pass

    def __iadd__(self, _: Any) -> "_Discard":  # type: ignore[override, misc]
        return self


@dataclass
class _Call:
    layer: Layer
    cos: Tensor
    sin: Tensor
    attention: Attention

    def forward(self, x: Tensor, tape: Tape) -> Tensor:
        h, product = self._up_to_the_last_product(x, tape)
        branch = _optional_norm(self.layer.down.forward(product, tape), self.layer.shape.mlp_output, h.dtype, tape)
        return torch.add(h.unsqueeze(0), branch, alpha=self.layer.shape.mlp_gain)

    def recompute(self, x: Tensor, tape: Tape) -> None:
        _, product = self._up_to_the_last_product(x, tape)
        if self.layer.shape.mlp_output is None:
            self.layer.down.record(product, tape)
        else:
            tape.append(self.layer.down.forward(product, tape))

    def _up_to_the_last_product(self, x: Tensor, tape: Tape) -> tuple[Tensor, Tensor]:
        layer, shape, x = self.layer, self.layer.shape, x[0].contiguous()
        tape.append(x)
        q, k, v = self._heads(layer.qkv.forward(norm.forward(x, shape.attention_input, layer.dtype)[0], tape))
        q, k = _optional_norm(q, shape.query, layer.dtype, tape), _optional_norm(k, shape.key, layer.dtype, tape)
        if shape.rotary:  # in place: backward needs neither input
            rope.rotate(q, k, self.cos, self.sin, q, k, backward=False)
        branch = layer.out.forward(self.attention.forward(q, k, v, tape).flatten(1), tape)
        del q, k, v
        branch = _optional_norm(branch, shape.attention_output, x.dtype, tape)

        branch, h = norm.forward(branch, shape.mlp_input, layer.dtype, x, shape.attention_gain)
        tape.append(h)
        gate, up = layer.gate_up.forward(branch, tape).chunk(2, 1)
        tape += gate, up
        return h, glu.launch(gate, up, shape.activation, gate.new_empty(gate.shape))

    def _heads(self, joined: Tensor) -> tuple[Tensor, ...]:
        heads = self.layer.shape.heads
        return joined.view(joined.shape[0], sum(heads), -1).split_with_sizes(heads, 1)

    def backward(self, grad: Tensor, tape: Tape, found: Gradients) -> Tensor:
        layer, shape, grad = self.layer, self.layer.shape, grad[0].contiguous()
        branch = layer.down.backward(
            self._into_branch(grad, shape.mlp_gain, shape.mlp_output, tape, found), tape, found
        )
        up, gate = pop(tape), pop(tape)
        joined = gate.new_empty(gate.shape[0], 2 * gate.shape[1])
        gate_grad, up_grad = joined.chunk(2, 1)
        glu.launch(gate, up, shape.activation, gate_grad, branch, up_grad)
        del gate, up, gate_grad, up_grad
        branch = layer.gate_up.backward(joined, tape, found)
        grad = _norm_backward(branch, shape.mlp_input, tape, found, carried=grad)

        branch = self._into_branch(grad, shape.attention_gain, shape.attention_output, tape, found)
        joined = branch.new_empty(branch.shape[0], sum(layer.qkv.sizes))
        q_out, k_out, v_out = self._heads(joined)
        q, k = self.attention.backward(layer.out.backward(branch, tape, found).view(q_out.shape), tape, v_out)
        if shape.rotary:
            targets = q if shape.query else q_out, k if shape.key else k_out
            rope.rotate(q, k, self.cos, self.sin, *targets, backward=True)
        for head_grad, head_norm, out in (k, shape.key, k_out), (q, shape.query, q_out):
            if head_norm:
                _norm_backward(head_grad, head_norm, tape, found, out=out)
            elif not shape.rotary:
                out.copy_(head_grad)
        branch = layer.qkv.backward(joined, tape, found)
        return _norm_backward(branch, shape.attention_input, tape, found, carried=grad).unsqueeze(0)

    def _into_branch(self, grad: Tensor, gain: float, after: Norm | None, tape: Tape, found: Gradients) -> Tensor:
        """From the residual stream's gradient, that of a branch's last product."""
        grad = grad if gain == 1 else grad * gain
        return _norm_backward(grad, after, tape, found) if after else grad.to(self.layer.dtype)


def _optional_norm(x: Tensor, part: Norm | None, dtype: torch.dtype, tape: Tape) -> Tensor:
    if part is None:
        return x
    tape.append(x)
    return norm.forward(x, part, dtype)[0]


def _norm_backward(
    grad: Tensor, part: Norm, tape: Tape, found: Gradients, carried: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    out, sums = norm.backward(grad, pop(tape), part, found.wants(part.weight), carried, out)
    if sums is not None:
        found.add(part.weight, sums[0])
    return out


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: _Call, recompute: bool, *_trained: Tensor) -> Tensor:
        ctx.call, ctx.recompute = call, recompute
        ctx.random_state = _generator(x.device).get_state() if recompute and call.layer.adapters.draw else None
        tape: Tape = _Discard() if recompute else []
        with torch.autocast(x.device.type, enabled=False), torch.cuda.device_of(x):
            call.layer.adapters.load()
            out = call.forward(x, tape)
        ctx.save_for_backward(*([x] if recompute else tape))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call, tape = ctx.call, list(ctx.saved_tensors)
        found, generator = Gradients(call.layer.trained), _generator(grad.device)
        with torch.autocast(grad.device.type, enabled=False), torch.cuda.device_of(grad):
            call.layer.adapters.load()
            if ctx.random_state is not None:
                present = generator.get_state()
                generator.set_state(ctx.random_state)
                try:
                    call.recompute(pop(tape), tape)
                finally:
                    generator.set_state(present)
            elif ctx.recompute:
                call.recompute(pop(tape), tape)
            grad = call.backward(grad, tape, found)
            call.layer.adapters.collect(found)
        return grad, None, None, *found.by_id.values()
