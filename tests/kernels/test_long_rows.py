"""Dense attention on sequences that are too long for one block of queries."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from patchkit.kernels.attention import dense, packed_attention

from .reference import error
from .test_attention import DEVICE, FOR_TILES, LAYOUTS, formula, layout_of

EVERY = LAYOUTS | FOR_TILES | {"one-bucket": layout_of([(63, 0), (32, 0), (40, 0), (33, 60), (62, 3), (45, 30)])}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(dense, "MOST_QUERIES", 7)


def inputs_for(layout, dtype=torch.float32, size=8):
    """q, k, v and an upstream gradient."""
    generator, queries, keys = torch.Generator().manual_seed(0), sum(layout.query_counts), len(layout.columns)
    shapes = (queries, 4, size), (keys, 2, size), (keys, 2, size), (queries, 4, size)
    *inputs, upstream = (torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes)
    return [x.requires_grad_() for x in inputs], upstream


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (2, None), (20, None), (None, 2.0), (8, 2.0)])
@pytest.mark.parametrize("name", ["separate", "shared", "holes", "borrowed", "one-bucket"])
def test_values_and_gradients(name, window, softcap, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(dense, "MOST_QUERIES", 1 if name == "borrowed" else 13)
    monkeypatch.setattr("patchkit.kernels.attention.flash.supports", lambda *_: False)
    layout, (inputs, upstream) = EVERY[name], inputs_for(EVERY[name], dtype)
    exact = [x.detach().double().requires_grad_() for x in inputs]
    actual, _ = packed_attention(*inputs, layout, scale=0.3, window=window, softcap=softcap)
    expected = formula(*exact, layout, window, softcap)
    results = actual, *torch.autograd.grad(actual, inputs, upstream)
    truths = expected, *torch.autograd.grad(expected, exact, upstream.double())
    assert max(map(error, results, truths)) <= tolerance


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_dropouts_gradient_is_that_of_the_masks_drawn(softcap, reentrant, small_blocks):
    """Each value is one-hot, so the output shows the weights that were kept."""
    layout = layout_of([(32, 0)])
    (q, k, _), upstream = inputs_for(layout, size=32)
    inputs = q, k, torch.eye(32, device=DEVICE)[:, None].repeat(1, 2, 1).requires_grad_()

    def attend(*qkv):
        return packed_attention(*qkv, layout, scale=0.3, softcap=softcap, dropout=0.25)[0]

    torch.manual_seed(0)
    out = attend(*inputs) if reentrant is None else checkpoint(attend, *inputs, use_reentrant=reentrant)
    assert not torch.equal(attend(*inputs) != 0, out != 0)
    following = torch.cuda.get_rng_state if DEVICE.type == "cuda" else torch.get_rng_state
    state = following()
    out.backward(upstream)
    assert torch.equal(following(), state)

    q, k, v = exact = [x.detach().double().requires_grad_() for x in inputs]
    weights = formula(q, k, v.detach(), layout, None, softcap)
    assert ((out != 0).sum() / (weights != 0).sum()).item() == pytest.approx(0.75, abs=0.04)
    expected = torch.einsum("qhk,khd->qhd", weights * (out != 0) / 0.75, v.repeat_interleave(2, dim=1))
    truths = expected, *torch.autograd.grad(expected, exact, upstream.double())
    assert max(map(error, (out, *(x.grad for x in inputs)), truths)) <= 1e-5


def test_second_derivatives(small_blocks):
    layout, (inputs, upstream) = EVERY["holes"], inputs_for(EVERY["holes"])
    exact = [x.detach().double().requires_grad_() for x in inputs]

    def twice(out, leaves):
        first = torch.autograd.grad(out, leaves, upstream.to(out.dtype), create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), leaves)

    ours = twice(packed_attention(*inputs, layout, scale=0.3, window=9, softcap=2.0)[0], inputs)
    assert max(map(error, ours, twice(formula(*exact, layout, 9, 2.0), exact))) <= 1e-5


class Peak(TorchDispatchMode):
    """The most bytes that the results of operations hold at one time, whoever keeps them."""

    def __init__(self):
        super().__init__()
        self.alive, self.most = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            self.alive[storage] = storage.nbytes()
        self.most = max(self.most, sum(self.alive.values()))
        return result


@pytest.mark.parametrize("options", [{}, {"window": 300}, {"softcap": 2.0}, {"dropout": 0.1}], ids=str)
@pytest.mark.parametrize("rows", ["one", "shared", "holes"])
def test_memory_is_linear_in_a_rows_length(rows, options, monkeypatch):
    monkeypatch.setattr(dense, "MOST_QUERIES", 64)

    def peak(length):
        layout = layout_of([(length, 0)] + [(length // 2, length // 2)] * (rows != "one"), gap=2 * (rows == "holes"))
        inputs, upstream = inputs_for(layout)
        with Peak() as mode:
            packed_attention(*inputs, layout, **options)[0].backward(upstream)
        return mode.most

    assert peak(1024) <= 4.1 * peak(256)
