"""The kernels around attention with a gate or a value norm, and a layout with fewer queries, against float64."""

import numpy as np
import pytest
import torch

from patchkit.kernels.attention.narrowing import narrowed

from .reference import DEVICE, error
from .test_attention import formula, layout_of

pytest.importorskip("triton")

from patchkit.kernels.attention.by_hand import AttentionKernels
from patchkit.kernels.layers import norm, output_gate

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
SHAPES = [(5, 3, 12), (3, 1, 12), pytest.param((700, 8, 256), marks=pytest.mark.gpu)]


def new(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def by_turns(joined, heads):
    """Queries and gates, with a key after them."""
    return joined[:, : 2 * heads : 2], joined[:, 1 : 2 * heads : 2]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_output_gate(shape, dtype):
    (tokens, heads, size), x, grad = shape, new(*shape, dtype=dtype), new(*shape, dtype=dtype)
    joined = 3 * new(tokens, 2 * heads + 1, size, dtype=dtype)
    gate, out = by_turns(joined, heads)[1], torch.zeros_like(joined)
    found = output_gate.launch(x, gate), output_gate.launch(x, gate, grad, by_turns(out, heads)[1]), out
    x, joined = (each.double().requires_grad_() for each in (x, joined))
    exact = x * by_turns(joined, heads)[1].sigmoid()
    assert max(map(error, found, (exact, *torch.autograd.grad(exact, (x, joined), grad.double())))) <= TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("has_weight", [True, False])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_norm_of_heads_that_lie_apart(shape, has_weight, dtype):
    (tokens, heads, size), grad = shape, new(*shape, dtype=dtype)
    joined, weight = new(tokens, 2 * heads + 1, size, dtype=dtype), new(size)
    x, out = by_turns(joined, heads)[0], torch.zeros_like(joined)
    settings = norm.Norm(weight, None, 0.1, 1.0) if has_weight else norm.Norm(None, None, 0.1)
    _, sums = norm.backward(grad, x, settings, has_weight, out=by_turns(out, heads)[0])
    found = norm.forward(x, settings, dtype)[0], out, *sums
    leaves = [each.double().requires_grad_() for each in (joined, weight)][: 1 + has_weight]
    x = by_turns(leaves[0], heads)[0]
    exact = x * (x.square().mean(2, keepdim=True) + 0.1).rsqrt() * (1 + leaves[1] if has_weight else 1)
    assert max(map(error, found, (exact, *torch.autograd.grad(exact, leaves, grad.double())))) <= TOLERANCES[dtype]


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize(
    ("scale", "size", "dtype"),
    [
        (1, 8, torch.float32),
        *(pytest.param(40, size, torch.bfloat16, marks=pytest.mark.gpu) for size in (128, 256, 512)),
    ],
)
def test_attention_for_only_some_of_the_queries(scale, size, dtype, window):
    """The third sequence has none, the last has a gap, and the first one's last tokens are keys for no query."""
    whole = layout_of([(9 * scale, 0), (4 * scale, 3 * scale), (2 * scale, 0), (8 * scale, 0)])
    wanted = np.concatenate([np.arange(a * scale, b * scale) for a, b in [(5, 7), (10, 13), (18, 19), (21, 23)]])
    layout, order = narrowed(whole, wanted)
    kept = order[: sum(layout.query_counts)]
    assert set(wanted) < set(kept) and len(kept) == 10 * scale and layout.goes_by_index(window)

    q, k, v = (new(len(order), heads, size, dtype=dtype) for heads in (8, 1, 1))
    kernels, tape = AttentionKernels(layout, (8, 1, 1), size, dtype, 0.3, window, None), []
    q, grad, v_grad = q * size**-0.5, torch.randn_like(q[kept]), torch.empty_like(v)
    found = kernels.forward(q[kept], k[order], v[order], tape), *kernels.backward(grad, tape, v_grad), v_grad
    leaves = [each.double().requires_grad_() for each in (q, k, v)]
    exact = formula(*leaves, whole, window, None)[kept]
    grads = torch.autograd.grad(exact, leaves, grad.double())
    assert max(map(error, found, (exact, grads[0][kept], grads[1][order], grads[2][order]))) <= 2 * TOLERANCES[dtype]
