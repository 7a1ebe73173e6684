"""Attention with sinks, in each of its packed paths, against one float64 softmax for each sequence."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from patchkit.kernels.attention import dense, flash, packed_attention
from patchkit.kernels.attention.by_hand import AttentionKernels, Sinks
from patchkit.kernels.attention.padding import Padding
from patchkit.kernels.attention.padding_by_hand import PaddedKernels
from patchkit.kernels.layers import formulas, rope
from tests.support import extended

from .reference import error
from .test_attention import DEVICE, FOR_TILES, LAYOUTS, formula, layout_of, on_gpu, take_tiles_of

TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
REAL = (64, 8, 8), 64, torch.bfloat16


def example(layout, heads, size, dtype, extra=0):
    """Queries, keys, values and sinks, and the output's gradient."""
    generator, tokens = torch.Generator().manual_seed(0), len(layout.columns) + extra
    q, k, v = torch.randn(tokens, sum(heads), size, generator=generator).to(DEVICE, dtype).split(heads, 1)
    q = q[: sum(layout.query_counts) + extra]
    sinks, upstream = 2 + 2 * torch.randn(heads[0], generator=generator), torch.randn(q.shape, generator=generator)
    return [q, k, v, sinks.to(DEVICE, dtype)], upstream.to(DEVICE, dtype)


def exact(inputs, upstream, layout, window, softcap=None):
    leaves = [x.detach().double().requires_grad_() for x in inputs]
    out = formula(*leaves[:3], layout, window, softcap, sinks=leaves[3])
    return out, *torch.autograd.grad(out, leaves, upstream.double())


def by_hand(kernels, inputs, upstream):
    tape, value_grad = [], torch.empty_like(inputs[2])
    sinks = Sinks(inputs[3], torch.zeros_like(inputs[3], dtype=torch.float32))
    out = kernels.forward(*inputs[:3], tape, Sinks(sinks.scores))
    found = out, *kernels.backward(upstream, tape, value_grad, sinks), value_grad, sinks.grad
    assert not tape
    return found


def assert_near(found, truths, dtype):
    assert all(error(*pair) <= TOLERANCES[dtype] for pair in zip(found, truths, strict=True))


@pytest.mark.parametrize("most_queries", [512, 16])
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (8, None), (8, 2.0)])
@pytest.mark.parametrize("name", ["separate", "shared", "holes"])
def test_in_torch(name, window, softcap, most_queries, monkeypatch):
    monkeypatch.setattr(dense, "MOST_QUERIES", most_queries)
    inputs, upstream = example(layout := LAYOUTS[name], (4, 2, 2), 16, torch.float32)
    truths, leaves = exact(inputs, upstream, layout, window, softcap), [x.clone().requires_grad_() for x in inputs]
    out, backend = packed_attention(*leaves[:3], layout, scale=0.3, window=window, softcap=softcap, sinks=leaves[3])
    assert backend == "dense"
    assert_near((out, *torch.autograd.grad(out, leaves, upstream)), truths, torch.float32)
    kernels = AttentionKernels(layout, (4, 2, 2), 16, torch.float32, 0.3, window, softcap, has_sinks=True)
    assert_near(by_hand(kernels, inputs, upstream), truths, torch.float32)


@pytest.mark.parametrize(
    ("name", "window", "heads", "size", "dtype", "tiles_of"),
    [
        ("two-tiles", 30, (3, 1, 1), 16, torch.float16, "sm_90"),
        ("borrowed", None, (4, 2, 2), 32, torch.float16, "sm_89"),
        extended("two-runs", None, (2, 1, 1), 512, torch.float16, "sm_90"),
        on_gpu("a-pass", None, *REAL, "sm_90"),
        on_gpu("a-pass", 128, *REAL, "sm_90"),
    ],
)
def test_in_triton(name, window, heads, size, dtype, tiles_of, monkeypatch):
    take_tiles_of(tiles_of, monkeypatch)
    inputs, upstream = example(layout := (LAYOUTS | FOR_TILES)[name], heads, size, dtype)
    inputs[0] *= (32 / max(size, 32)) ** 0.5
    groups = [
        [x.chunk(heads[1], min(x.ndim - 1, 1))[index] for x in (*inputs, upstream)] for index in range(heads[1])
    ]  # one key head at a time, which keeps the scores small
    found = zip(*(exact(group[:4], group[4], layout, window) for group in groups), strict=True)
    truths = [torch.cat(each, min(each[0].ndim - 1, 1)) for each in found]
    kernels = AttentionKernels(layout, heads, size, dtype, 0.3, window, None, has_sinks=True)
    assert_near(by_hand(kernels, inputs, upstream), truths, dtype)
    leaves = [x.clone().requires_grad_() for x in inputs]
    out, backend = packed_attention(*leaves[:3], layout, scale=0.3, window=window, sinks=leaves[3])
    assert backend == kernels.backend == "Triton"
    assert_near((out, *torch.autograd.grad(out, leaves, upstream)), truths, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_sink_that_takes_nothing_or_everything(dtype, monkeypatch):
    """The last rows of a tile see none of its first block of keys."""
    take_tiles_of("sm_90", monkeypatch)
    inputs, upstream = example(layout := layout_of([(3, 0), (4, 3), (70, 0)]), (2, 2, 2), 16, dtype)
    inputs[3] = inputs[3].new_tensor([-torch.inf, 6e4])
    kernels = AttentionKernels(layout, (2, 2, 2), 16, dtype, 0.3, 2, None, has_sinks=True)
    *found, to_sinks = by_hand(kernels, inputs, upstream)
    assert_near(found, exact(inputs, upstream, layout, 2)[:4], dtype)
    assert not found[0][:, 1].any() and not to_sinks.any()


@pytest.mark.parametrize(("dtype", "most_queries"), [(torch.float32, 2), (torch.float16, 512)])
def test_a_second_derivative(dtype, most_queries, monkeypatch):
    take_tiles_of("sm_89", monkeypatch)
    monkeypatch.setattr(dense, "MOST_QUERIES", most_queries)
    inputs, upstream = example(layout := FOR_TILES["borrowed"], (4, 2, 2), 32, dtype)

    def twice(attend, kind):
        leaves = [x.to(kind, copy=True).requires_grad_() for x in inputs]
        (first,) = torch.autograd.grad(attend(*leaves), leaves[3], upstream.to(kind), create_graph=True)
        return torch.autograd.grad(first.sum(), leaves)

    ours = twice(lambda q, k, v, sinks: packed_attention(q, k, v, layout, scale=0.3, sinks=sinks)[0], dtype)
    assert_near(ours, twice(lambda *x: formula(*x[:3], layout, None, None, sinks=x[3]), torch.float64), dtype)


@pytest.mark.parametrize("window", [None, 3])
def test_padding(window):
    """Two rows of five tokens and three of padding: one padded on the right, and one on the left."""
    real, heads = layout_of([(5, 0), (5, 0)]), (4, 2, 2)
    real.columns[5:] += 3
    padding = Padding(real, real.keys, [np.arange(5, 8), np.arange(3)])
    inputs, upstream = example(real, heads, 16, torch.float32, extra=6)
    whole = type(real)([5, 5, 3, 3], real.keys * 2, np.concatenate([real.columns, *padding.columns]), DEVICE)
    kernels = PaddedKernels(padding, heads, 16, torch.float32, 0.3, window, None, True)
    assert_near(by_hand(kernels, inputs, upstream), exact(inputs, upstream, whole, window), torch.float32)


def test_flash_attention_never_gets_them(monkeypatch):
    monkeypatch.setattr(flash, "supports", lambda *_: True)
    (q, k, v, sinks), _ = example(layout := layout_of([(5, 0)]), (4, 2, 2), 24, torch.bfloat16)
    assert packed_attention(q, k, v, layout, sinks=sinks)[1] == "dense"
    assert AttentionKernels(layout, (4, 2, 2), 24, q.dtype, 0.3, None, None, has_sinks=True).backend == "dense"
    padding = Padding(layout, layout.keys, [np.arange(5, 10)])
    assert not padding.attend(q, k, v, scale=0.3, window=None, softcap=None, sinks=sinks + 6e4).any()


def test_dropout_keeps_the_mean(monkeypatch):
    monkeypatch.setattr(dense, "MOST_QUERIES", 100)
    torch.manual_seed(0)
    (q, k, v, sinks), _ = example(layout := LAYOUTS["shared"], (4, 2, 2), 16, torch.float32)
    whole, dropped = (packed_attention(q, k, v * 0 + 1, layout, dropout=p, sinks=sinks + 3)[0] for p in (0, 0.5))
    assert whole.mean() < 0.7 and error(dropped, whole) > 0.05
    assert dropped.mean().item() == pytest.approx(whole.mean().item(), rel=0.03)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("tiles_of", [extended("sm_90"), extended("sm_89")])
def test_no_kernel_reads_a_block_beyond_its_window(tiles_of, monkeypatch):
    """A NaN spreads through any block that is read, masked or not. One lies at each end of the sequence."""
    take_tiles_of(tiles_of, monkeypatch)
    inputs, upstream = example(layout := layout_of([(400, 0)]), (8, 1, 1), 64, torch.float16)
    truths = exact(inputs, upstream, layout, 128)
    inputs[1][0] = inputs[2][0] = upstream[-1] = torch.nan
    kernels = AttentionKernels(layout, (8, 1, 1), 64, torch.float16, 0.3, 128, None, has_sinks=True)
    clean = slice(128, -1), slice(128, -1), slice(128, 256), slice(128, 256)
    found = by_hand(kernels, inputs, upstream)
    assert_near(*([x[rows] for x, rows in zip(each, clean, strict=False)] for each in (found, truths)), torch.float16)


@pytest.mark.parametrize(("heads", "size", "dtype"), [((3, 2), 12, torch.float32), on_gpu((64, 8), *REAL[1:])])
def test_rope_with_one_angle_for_each_pair(heads, size, dtype):
    torch.manual_seed(0)
    x, upstream = torch.randn(2, 37, sum(heads), size, device=DEVICE).to(dtype)
    angles, leaf = torch.randn(2, 1, 37, size // 2, device=DEVICE).to(dtype), x.double().requires_grad_()
    turned = formulas.rotated(leaf.transpose(0, 1)[None], *angles.repeat(1, 1, 1, 2), leaf.dtype)[0].transpose(0, 1)
    truths = turned, *torch.autograd.grad(turned, leaf, upstream.double())
    for each in x, upstream:
        rope.rotate(*each.split(heads, 1), *angles, *each.split(heads, 1), backward=each is upstream, by_pair=True)
    assert_near((x, upstream), truths, dtype)
