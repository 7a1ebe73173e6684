"""One lean layer, built by hand, against a float64 formula. tests/trainers compares it with real models."""

import pytest
import torch
from torch.nn import functional

from .reference import DEVICE, error
from .test_attention import formula as attention
from .test_attention import layout_of
from .test_layers import rms, rotate

pytest.importorskip("triton")

from patchkit.kernels.attention.by_hand import Attention
from patchkit.engine.layers.layer import Layer, Shape
from patchkit.engine.layers.projection import Adapter, Linear
from patchkit.kernels.layers.norm import Norm
from patchkit.engine.layers.runner import Runner

HEADS, HEAD_SIZE, ROTATED, HIDDEN = (4, 2, 2), 80, 20, 32
both_ways = pytest.mark.parametrize("recompute", [False, True])


def build(dtype=torch.float32, intermediate=48):
    """With query and key norms, and an adapter on the last projection."""
    torch.manual_seed(0)

    def new(*shape):
        values = torch.randn(shape) / shape[1] ** 0.5 if len(shape) == 2 else 0.3 + torch.rand(shape) / 2
        return values.to(DEVICE, dtype).requires_grad_()

    first, query, key, second = (Norm(new(size), None, 1e-3) for size in (HIDDEN, HEAD_SIZE, HEAD_SIZE, HIDDEN))
    groups = [
        [Linear(new(count * HEAD_SIZE, HIDDEN), None, None) for count in HEADS],
        [Linear(new(HIDDEN, HEADS[0] * HEAD_SIZE), None, None)],
        [Linear(new(intermediate, HIDDEN), None, None) for _ in range(2)],
        [Linear(new(HIDDEN, intermediate), None, Adapter(new(8, intermediate), new(HIDDEN, 8), 0.5, 0.0))],
    ]
    return Layer(Shape(HEADS, first, query, key, True, None, 1.0, second, "silu", None, 1.0), groups, dtype)


def states(layout, dtype=torch.float32):
    """x, cos and sin, with each token at its own position."""
    angles = (torch.tensor(layout.columns)[:, None] * torch.logspace(0, -2, ROTATED // 2)).repeat(1, 1, 2)
    return [x.to(DEVICE, dtype) for x in (torch.randn(1, len(layout.columns), HIDDEN), angles.cos(), angles.sin())]


def lean(layer, layout, x, cos, sin, recompute):
    return Runner(Attention(layout, 0.3, None, None, None))(layer, x, (cos, sin), (), recompute)[0]


def formula(layer, layout, x, cos, sin):
    shape, (projections, (out,), (gate, up), (down,)) = layer.shape, layer.groups
    normed = rms(x, shape.attention_input.weight)
    q, k, v = ((normed @ linear.weight.T).unflatten(2, (-1, HEAD_SIZE)) for linear in projections)
    q, k = rotate(rms(q, shape.query.weight).transpose(1, 2), rms(k, shape.key.weight).transpose(1, 2), cos, sin)
    h = x + attention(q[0].transpose(0, 1), k[0].transpose(0, 1), v[0], layout, None, None).flatten(1) @ out.weight.T
    normed, (a, b, scale, _) = rms(h, shape.mlp_input.weight), down.adapter
    return h + (functional.silu(normed @ gate.weight.T) * (normed @ up.weight.T)) @ (down.weight + scale * b @ a).T


def exact(layer, layout, inputs, upstream):
    """The output, and the gradients of x and of the layer's tensors."""
    x, cos, sin, *own = (tensor.detach().double().requires_grad_() for tensor in (*inputs, *layer.tensors))
    out = formula(layer.over(own), layout, x, cos, sin)
    return out, *torch.autograd.grad(out, [x, *own], upstream.double())


@both_ways
def test_any_strides_and_any_upstream_again_and_again(recompute):
    layer, layout = build(), layout_of([(3, 0), (2, 2), (1, 0)])
    inputs = [x.mT.contiguous().mT for x in states(layout)]
    leaves, weights = [inputs[0].requires_grad_(), *layer.tensors], torch.randn(1, 6, 2 * HIDDEN).to(DEVICE)
    weights[0, 0] = 0
    dense = weights[..., :HIDDEN].contiguous()
    before = [x.clone() for x in (*inputs, *layer.tensors, weights, dense)]
    out = lean(layer, layout, *inputs, recompute).add_(0)
    for upstream in dense, weights[..., ::2], weights.new_full((), -2).expand_as(out):
        found = out, *torch.autograd.grad(out, leaves, upstream, retain_graph=True)
        assert max(map(error, found, exact(layer, layout, inputs, upstream))) <= 1e-5
    assert all(map(torch.equal, (*inputs, *layer.tensors, weights, dense), before))


@both_ways
def test_gradients_add_up_through_autograd(recompute):
    layer, layout, seen = build(), layout_of([(3, 0)]), []
    inputs, (first, *_) = states(layout), layer.tensors
    x = inputs[0].clone().requires_grad_()
    total = lean(layer, layout, x, *inputs[1:], recompute).sum()
    _, _, *once = exact(layer, layout, inputs, torch.ones_like(inputs[0]))

    def assert_totals(times):
        assert max(error(p.grad, times * one) for p, one in zip(layer.tensors, once, strict=True)) <= 1e-5

    accumulator = torch.autograd.graph.get_gradient_edge(first).node
    accumulator.register_prehook(seen.extend)
    for times in 1, 2:
        total.backward(retain_graph=True)
        assert_totals(times)
    assert len(seen) == 2 and error(seen[1], once[0]) <= 1e-5
    assert error(torch.autograd.grad(total, first, retain_graph=True)[0], once[0]) <= 1e-5
    total.backward(inputs=[x])
    assert_totals(2)


def test_a_weight_that_is_frozen_after_forward_gets_nothing_more():
    layer, layout = build(), layout_of([(3, 0)])
    total, weight = lean(layer, layout, *states(layout), True).sum(), layer.groups[2][0].weight
    total.backward(retain_graph=True)
    before = weight.grad.clone()
    weight.requires_grad_(False)
    total.backward()
    assert torch.equal(weight.grad, before)


def test_a_weight_with_two_places_in_the_layer_adds_up_too():
    layer, layout = build(), layout_of([(3, 0)])
    layer.groups[2][1] = layer.groups[2][0]
    total, weight = lean(layer, layout, *states(layout), True).sum(), layer.groups[2][0].weight
    (once,) = torch.autograd.grad(total, weight, retain_graph=True)
    total.backward(retain_graph=True)
    total.backward()
    assert error(weight.grad, 2 * once.double()) <= 1e-5


@both_ways
def test_a_zero_gradient_stays_zero_and_an_overflow_reaches_the_scaler(recompute):
    layer, layout = build(torch.float16), layout_of([(3, 0)])
    total = lean(layer, layout, *states(layout, torch.float16), recompute).float().sum()
    assert not any(x.any() for x in torch.autograd.grad(total * 0, layer.tensors, retain_graph=True))
    assert not any(x.isfinite().all() for x in torch.autograd.grad(total * 2.0**20, layer.tensors))


@pytest.mark.gpu
@both_ways
@pytest.mark.parametrize(("sequences", "intermediate"), [(2049, 8192)])
def test_the_last_sequence_when_gate_and_up_pass_two_to_the_31(recompute, sequences, intermediate):
    layer, layout = build(torch.bfloat16, intermediate), layout_of([(64, 0)] * sequences)
    inputs = states(layout, torch.bfloat16)
    upstream = torch.zeros_like(inputs[0])
    upstream[:, -64:].normal_()
    out = lean(layer, layout, inputs[0].requires_grad_(), *inputs[1:], recompute)
    grad, *found = torch.autograd.grad(out, [inputs[0], *layer.tensors], upstream)
    expected = exact(layer, layout_of([(64, 0)]), [x[:, -64:] for x in inputs], upstream[:, -64:])
    assert max(map(error, (out[:, -64:], grad[:, -64:], *found), expected)) <= 3e-2
    assert not grad[:, :-64].any()
