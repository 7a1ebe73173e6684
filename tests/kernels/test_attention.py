"""Packed attention against one float64 softmax for each sequence."""

import dataclasses

import numpy as np
import pytest
import torch

from patchkit.cli.explanation.gpus import ARCHITECTURES as CARDS
from patchkit.kernels import card
from patchkit.kernels.attention import Layout, configurations, flash, packed_attention, tiled, tiles
from patchkit.kernels.attention.by_hand import AttentionKernels
from tests.support import extended

from .reference import error, far_apart

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def layout_of(sequences, gap=0):
    """Each sequence is (own tokens, how many it shares with the first). `gap` columns separate the two."""
    counts, keys, columns = [], [], []
    for own, shared in sequences:
        counts.append(own)
        keys.append(np.r_[:shared, len(columns) : len(columns) + own])
        columns += range(shared + gap * bool(shared), shared + gap * bool(shared) + own)
    return Layout(counts, keys, np.array(columns), DEVICE)


LAYOUTS = {
    "separate": layout_of([(70, 0), (1, 0), (300, 0), (5, 0)]),
    "shared": layout_of([(300, 0), (1, 200), (140, 200), (9, 3), (17, 0), (33, 300)]),
    "one-token-each": layout_of([(1, 0), (1, 1), (1, 1)]),
    "one-token": layout_of([(1, 0)]),
    "holes": layout_of([(40, 0), (9, 20), (30, 20)], gap=2),
}
FOR_TILES = {
    "two-tiles": layout_of([(70, 0), (25, 66)]),
    "two-wide-tiles": layout_of([(135, 0), (9, 125)]),
    "borrowed": Layout([3, 2], [np.r_[5:9, :3], np.r_[5:7, 3:5]], np.r_[4:7, 2:4, :4], DEVICE),  # four are only keys
    "two-runs": layout_of([(45, 0), (36, 40)]),
    "a-pass": layout_of([(1010, 0), (340, 190), (505, 190), (1, 190), (720, 0), (415, 700)]),
}


def formula(query, key, value, layout, window, softcap, scale=0.3, sinks=None):
    outputs, start = [], 0
    for count, keys in zip(layout.query_counts, layout.keys, strict=True):
        distance = torch.tensor(layout.columns[start : start + count, None] - layout.columns[keys], device=DEVICE)
        k, v = (x[keys].repeat_interleave(query.shape[1] // key.shape[1], dim=1) for x in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query[start : start + count], k) * scale
        scores = scores if softcap is None else softcap * (scores / softcap).tanh()
        scores = scores.masked_fill((distance < 0) | (distance >= (window or 10**9)), -torch.inf)
        scores = scores if sinks is None else torch.cat([scores, sinks[:, None, None].expand(-1, count, 1)], 2)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(keys)], v))
        start += count
    return torch.cat(outputs)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
@pytest.mark.parametrize(("window", "softcap"), [(None, None), (8, None), (1, None), (150, None), (8, 2.0)])
@pytest.mark.parametrize("name", LAYOUTS)
def test_values_and_gradients(name, window, softcap, dtype, tolerance):
    layout, generator = LAYOUTS[name], torch.Generator().manual_seed(0)
    *inputs, upstream = (
        torch.randn(len(layout.columns), heads, 32, generator=generator).to(DEVICE, dtype) for heads in (4, 2, 2, 4)
    )
    ours, exact = ([x.to(kind).requires_grad_() for x in map(torch.clone, inputs)] for kind in (dtype, torch.float64))
    actual, backend = packed_attention(*ours, layout, scale=0.3, window=window, softcap=softcap)
    expected = formula(*exact, layout, window, softcap)
    plain = softcap is None and (window is None or name != "holes")
    assert backend == ("flash" if DEVICE.type == "cuda" and dtype != torch.float32 and plain else "dense")

    results = actual, *torch.autograd.grad(actual, ours, upstream)
    truths = expected, *torch.autograd.grad(expected, exact, upstream.double())
    for result, truth in zip(results, truths, strict=True):
        assert result.dtype == dtype
        assert (result - truth).norm() <= tolerance * max(truth.norm(), 0.1 * expected.norm())


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def take_tiles_of(name, monkeypatch):
    if DEVICE.type == "cuda" and not configurations.serves(card.describe(DEVICE)):
        pytest.skip("this GPU does not run these kernels")
    if DEVICE.type == "cuda" and card.describe(DEVICE).shared_memory < CARDS[name].shared_memory:
        pytest.skip("this GPU has less shared memory")
    monkeypatch.setattr(card, "describe", lambda _: CARDS[name])


@pytest.mark.parametrize("tiles_of", ["sm_90", "sm_89"])
@pytest.mark.parametrize(
    ("name", "window", "heads", "size", "dtype"),
    [
        ("two-tiles", None, (2, 1, 1), 16, torch.float16),
        ("two-tiles", 30, (3, 1, 1), 16, torch.float16),
        ("borrowed", None, (4, 2, 2), 32, torch.float16),
        ("one-token-each", None, (4, 2, 2), 32, torch.float16),
        ("two-wide-tiles", None, (2, 1, 1), 128, torch.float16),
        ("two-runs", 20, (2, 1, 1), 256, torch.float16),
        ("two-runs", None, (2, 1, 1), 512, torch.float16),
        ("borrowed", 4, (4, 2, 2), 512, torch.float16),
        extended("two-wide-tiles", None, (3, 1, 1), 256, torch.float16),
        extended("two-wide-tiles", 100, (2, 2, 2), 512, torch.float16),
        extended("separate", 1, (2, 2, 2), 32, torch.float16),
        *(on_gpu(name, None, (16, 8, 8), 128, torch.bfloat16) for name in LAYOUTS),
        on_gpu("shared", 150, (14, 2, 2), 64, torch.bfloat16),
        on_gpu("shared", 150, (7, 1, 1), 128, torch.bfloat16),
        on_gpu("shared", None, (5, 5, 5), 128, torch.float16),
        on_gpu("a-pass", None, (8, 2, 2), 256, torch.bfloat16),
        on_gpu("a-pass", 512, (8, 1, 1), 256, torch.bfloat16),
        on_gpu("a-pass", None, (8, 1, 1), 512, torch.bfloat16),
    ],
)
def test_the_triton_kernels(name, window, heads, size, dtype, tiles_of, monkeypatch):
    """On slices of one projection, as in a layer. Every card but Hopper has sm_89's tiles."""
    take_tiles_of(tiles_of, monkeypatch)
    monkeypatch.setattr(configurations, "FLASH_FIRST", {})
    scale = 0.3 if size <= 128 else 0.1
    layout, generator = (LAYOUTS | FOR_TILES)[name], torch.Generator().manual_seed(0)
    joined = torch.randn(len(layout.columns), sum(heads), size, generator=generator).to(DEVICE, dtype)
    query, key, value = joined.split(heads, 1)
    query = query[: sum(layout.query_counts)]
    upstream, exact = torch.randn_like(query.contiguous()), [x.double().requires_grad_() for x in (query, key, value)]
    attention = AttentionKernels(layout, heads, size, dtype, scale, window, None)
    tape, value_grad = [], torch.empty_like(joined)[:, -heads[2] :]
    assert attention.backend == "Triton"
    results = attention.forward(query, key, value, tape), *attention.backward(upstream, tape, value_grad), value_grad
    expected = formula(*exact, layout, window, None, scale)
    truths = expected, *torch.autograd.grad(expected, exact, upstream.double())
    tolerance = 2e-2 if dtype == torch.bfloat16 else 3e-3
    for result, truth in zip(results, truths, strict=True):
        assert (result - truth).norm() <= tolerance * max(truth.norm(), 0.1 * expected.norm())


@pytest.mark.parametrize(("name", "strides"), [("two-runs", "head-major"), ("borrowed", "misaligned")])
def test_autograd_gets_the_triton_kernels_beyond_flash_attention(name, strides, monkeypatch):
    take_tiles_of("sm_90", monkeypatch)
    layout, generator = FOR_TILES[name], torch.Generator().manual_seed(0)
    counts = [(sum(layout.query_counts), 2), (len(layout.columns), 1)]
    tensors = [torch.randn(*counts[i], 512, generator=generator).to(DEVICE, torch.float16) for i in (0, 1, 1, 0)]
    shifted = [torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape) for x in tensors]
    *inputs, upstream = shifted if strides == "misaligned" else map(STRIDES[strides], tensors)
    exact = [x.double().requires_grad_() for x in inputs]
    actual, backend = packed_attention(*(x.requires_grad_() for x in inputs), layout, scale=0.1)
    expected = formula(*exact, layout, None, None, 0.1)
    assert backend == "Triton" and error(actual, expected) <= 3e-3

    def derivatives(out, sources):
        first = torch.autograd.grad(out, sources, upstream.to(out.dtype), retain_graph=True)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            (again,) = torch.autograd.grad(out, sources[0], upstream.to(out.dtype), create_graph=True)
        return *first, *torch.autograd.grad(again, sources[1], upstream.to(out.dtype))

    assert max(map(error, derivatives(actual, inputs), derivatives(expected, exact))) <= 3e-3
    for declined in {"dropout": 0.1}, {"softcap": 9.0}:
        assert packed_attention(*inputs, layout, **declined)[1] == "dense"
    assert packed_attention(*inputs[:2], inputs[2][..., :256], layout)[1] == "dense"


@pytest.mark.parametrize("window", [None, 1, 150])
def test_cut_sequences_attend_as_whole_ones(window):
    layout = LAYOUTS["shared"]
    pieces = tiles.cut(layout, 64, window, 132)
    inputs = torch.randn(3, len(layout.columns), 1, 4, dtype=torch.float64, device=DEVICE)
    assert len(pieces.keys) > 2 * len(layout.keys) and pieces.goes_by_index(window)
    torch.testing.assert_close(formula(*inputs, pieces, window, None), formula(*inputs, layout, window, None))


@pytest.mark.parametrize("window", [None, 512])
@pytest.mark.parametrize(
    "lengths", [[375] * 8, [690] * 8, [5000], [100_000], [3] * 2000, [30_000, *[40] * 500]], ids=len
)
def test_one_key_head_fills_a_gpu_in_linear_memory(lengths, window):
    layout = layout_of([(length, 0) for length in lengths])
    pieces = tiles.cut(layout, 128, window, 132)
    assert len(tiles.by_keys(pieces, 128, window)) >= 132
    assert sum(map(len, pieces.keys)) <= 2 * sum(lengths) + 2 * 132 * 128


@pytest.mark.parametrize(
    "change", [{"size": 80}, {"dtype": torch.float32}, {"scale": -1.0}, {"window": 8}, {"heads": (4, 2, 1)}], ids=str
)
def test_what_the_triton_kernels_leave_to_others(change, monkeypatch):
    monkeypatch.setattr(tiled, "_is_tuned_for", lambda _: True)
    plain = {"heads": (4, 2, 2), "size": 64, "dtype": torch.bfloat16, "scale": 0.3, "window": None}
    assert tiled.supports(LAYOUTS["holes"], **plain) and not tiled.supports(LAYOUTS["holes"], **plain | change)


STRIDES = {
    "sliced": lambda x: torch.cat([x, x], -1)[..., 8:40],
    "misaligned": lambda x: torch.cat([x, x], -1)[..., 3:35],
    "head-major": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "token-minor": lambda x: x.permute(1, 2, 0).contiguous().permute(2, 0, 1),
    "broadcast": lambda x: x[:, :1].expand_as(x),
    "past-2-to-the-31": far_apart,
}


@pytest.mark.parametrize("strides", STRIDES)
@pytest.mark.parametrize("name", ["separate", "shared"])
def test_any_strides_and_any_upstream_twice(name, strides):
    layout, generator = LAYOUTS[name], torch.Generator().manual_seed(0)
    *inputs, upstream = (
        STRIDES[strides](torch.randn(len(layout.columns), heads, 32, generator=generator).to(DEVICE, torch.bfloat16))
        for heads in (4, 2, 2, 4)
    )
    upstream[0, 0] = 0
    before = [x.clone() for x in (*inputs, upstream)]
    exact = [x.double().requires_grad_() for x in inputs]
    actual, backend = packed_attention(*(x.requires_grad_() for x in inputs), layout, scale=0.3)
    assert flash.is_aligned(inputs[0]) == (aligned := strides not in ("misaligned", "token-minor"))
    assert backend == ("flash" if DEVICE.type == "cuda" and aligned else "dense")
    expected = formula(*exact, layout, None, None)
    assert error(actual[-5:], expected[-5:]) <= 2e-2
    for grad in upstream, upstream.new_full((), -2).expand_as(upstream):
        ours = torch.autograd.grad(actual, inputs, grad, retain_graph=True)
        truths = torch.autograd.grad(expected, exact, grad.double(), retain_graph=True)
        assert max(map(error, ours, truths)) <= 2e-2
    assert all(map(torch.equal, (*inputs, upstream), before))


@pytest.mark.parametrize("window", [None, 8])
def test_torchs_private_kernels_take_the_arguments_that_they_get(window):
    """Meta tensors reach them with no GPU."""
    layout = dataclasses.replace(LAYOUTS["separate"], device=torch.device("meta"))
    q, k, v = (torch.empty(376, heads, 32, dtype=torch.bfloat16, device="meta") for heads in (4, 2, 2))
    by_hand, tape = AttentionKernels(layout, (4, 2, 2), 32, torch.bfloat16, 0.3, window, None), []
    by_hand.backend = "flash"
    out = by_hand.forward(q, k, v, tape)
    assert out.shape == flash.attend(q, k, v, layout, 0.3, window, 0.1).shape == q.shape
    assert [x.shape for x in by_hand.backward(out, tape, v)] == [q.shape, k.shape]


def test_a_backward_pass_by_hand_avoids_a_kernel_that_only_runs_forward(monkeypatch):
    """As torch's does at some head sizes on sm_86, sm_89 and sm_120."""
    monkeypatch.setattr(flash, "supports", lambda query, *_: not query.requires_grad)
    attention = AttentionKernels(LAYOUTS["separate"], (4, 2, 2), 224, torch.bfloat16, 0.3, None, None)
    assert attention.backend == "dense"


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_dropout_keeps_the_mean(softcap):
    torch.manual_seed(0)
    layout = LAYOUTS["shared"]
    ones = torch.ones(len(layout.columns), 4, 32, device=DEVICE, dtype=torch.bfloat16)
    dropped, _ = packed_attention(ones, ones, ones, layout, softcap=softcap, dropout=0.5)
    assert dropped.float().std() > 0.05
    assert dropped.float().mean().item() == pytest.approx(1, abs=0.03)


def test_the_cost_follows_each_sequences_length():
    lengths = [*np.random.default_rng(0).integers(1, 40, 200).tolist(), 3000]
    buckets, _ = layout_of([(length, 0) for length in lengths]).buckets
    scores = sum(bucket.queries.numel() * bucket.keys.shape[1] for bucket in buckets)
    assert scores < 1.02 * sum(length**2 for length in lengths)
    assert len(buckets) <= 7
