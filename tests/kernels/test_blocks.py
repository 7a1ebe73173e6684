"""Two-way attention inside blocks, against one float64 softmax for each sequence."""

import dataclasses
import weakref

import numpy as np
import pytest
import torch

from patchkit.kernels.attention import dense, flash, packed_attention, tiles
from patchkit.kernels.attention.by_hand import AttentionKernels
from patchkit.kernels.attention.layout import TwoWay
from patchkit.kernels.attention.narrowing import narrowed
from tests.support import extended

from .test_attention import DEVICE, FOR_TILES, layout_of, on_gpu, take_tiles_of
from .test_compilation import ATTENTION, compiled_to_fit

WITHIN, BEYOND = TwoWay.WITHIN_WINDOW, TwoWay.BEYOND_WINDOW


def with_blocks(layout, *spans):
    """Each span is a block's first token, and the one after its last."""
    blocks = layout.columns.repeat(2).reshape(-1, 2)
    for start, stop in spans:
        blocks[start:stop] = layout.columns[[start, stop - 1]]
    return dataclasses.replace(layout, blocks=blocks)


LAYOUTS = {
    # Blocks at a sequence's two ends and side by side. The second sequence shares three, and has its own.
    "short": with_blocks(layout_of([(70, 0), (25, 66)]), (0, 5), (5, 40), (60, 66), (66, 70), (72, 95)),
    "long": with_blocks(layout_of([(200, 0), (12, 190)]), (3, 140), (140, 150), (155, 185), (202, 209)),
    "holes": with_blocks(layout_of([(40, 0), (30, 20)], gap=2), (2, 18), (43, 65)),
    "borrowed": with_blocks(FOR_TILES["borrowed"], (0, 3), (5, 7), (7, 9)),
    "a-pass": with_blocks(
        layout_of([(1500, 0), (340, 1400), (1, 1400), (720, 0), (415, 1130)]),
        *[(5, 1125), (1131, 1387), (1845, 2101), (2101, 2357), (2600, 2880)],
    ),
}
LAYOUTS["narrowed"], _ = narrowed(LAYOUTS["long"], np.array([100, 160, 205]))  # its queries start inside a block


def formula(query, key, value, layout, window, two_way, scale=0.3):
    outputs, start = [], 0
    for count, keys in zip(layout.query_counts, layout.keys, strict=True):
        own = np.arange(start, start := start + count)
        distance = layout.columns[own, None] - layout.columns[keys]
        causal, near = distance >= 0, distance < (window or 10**9)
        block = (layout.blocks[own, None] == layout.blocks[keys]).all(2)
        seen = {TwoWay.NEVER: near & causal, WITHIN: near & (causal | block), BEYOND: near & causal | block}[two_way]
        k, v = (x[keys].repeat_interleave(query.shape[1] // key.shape[1], dim=1) for x in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query[own], k) * scale
        scores = scores.masked_fill(torch.tensor(~seen, device=DEVICE), -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
    return torch.cat(outputs)


def random_inputs(layout, heads, size, dtype):
    """Queries, keys and values as slices of one projection, and the output's gradient."""
    joined = torch.randn(len(layout.columns), sum(heads) + heads[0], size, generator=torch.Generator().manual_seed(0))
    query, key, value, upstream = joined.to(DEVICE, dtype).split([*heads, heads[0]], 1)
    count = sum(layout.query_counts)
    return query[:count], key, value, upstream[:count].contiguous()


def assert_like_formula(results, inputs, upstream, tolerance, *settings):
    """For each token, since a wrong edge touches few."""
    exact = [x.detach().double().requires_grad_() for x in inputs]
    expected = formula(*exact, *settings)
    for result, truth in zip(
        results, (expected, *torch.autograd.grad(expected, exact, upstream.double())), strict=True
    ):
        sizes = truth.flatten(1).norm(dim=1)
        assert ((result - truth).flatten(1).norm(dim=1) <= tolerance * sizes.clamp(min=sizes.mean())).all()


@pytest.mark.parametrize("most_queries", [512, 16])
@pytest.mark.parametrize(("window", "two_way"), [(None, WITHIN), (8, WITHIN), (8, BEYOND), (8, TwoWay.NEVER)])
@pytest.mark.parametrize("name", ["short", "holes", "borrowed"])
def test_the_torch_path(name, window, two_way, most_queries, monkeypatch):
    monkeypatch.setattr(dense, "MOST_QUERIES", most_queries)
    *inputs, upstream = random_inputs(layout := LAYOUTS[name], (4, 2, 2), 8, torch.float32)
    inputs = [x.requires_grad_() for x in inputs]
    out, backend = packed_attention(*inputs, layout.under(two_way), scale=0.3, window=window)
    assert backend == "dense"
    results = out, *torch.autograd.grad(out, inputs, upstream)
    assert_like_formula(results, inputs, upstream, 1e-5, layout, window, two_way)


@pytest.mark.parametrize(
    ("tiles_of", "name", "window", "two_way", "heads", "size"),
    [
        ("sm_90", "short", 8, WITHIN, (3, 1, 1), 16),
        extended("sm_90", "long", 20, WITHIN, (1, 1, 1), 128),
        ("sm_90", "long", 20, BEYOND, (1, 1, 1), 16),
        ("sm_90", "narrowed", 20, BEYOND, (1, 1, 1), 16),
        extended("sm_90", "narrowed", 20, WITHIN, (2, 1, 1), 256),
        extended("sm_90", "holes", None, WITHIN, (2, 1, 1), 16),
        ("sm_90", "short", 8, BEYOND, (2, 1, 1), 256),
        ("sm_90", "borrowed", 2, WITHIN, (4, 2, 2), 512),
        extended("sm_89", "short", 8, WITHIN, (2, 1, 1), 16),
        *(
            extended(tiles_of, "long", window, two_way, (3, 1, 1), size)
            for tiles_of in ("sm_90", "sm_89")
            for window, two_way, size in [(None, WITHIN, 128), (70, WITHIN, 256), (70, BEYOND, 512), (1, BEYOND, 32)]
        ),
        on_gpu("sm_90", "a-pass", 1024, WITHIN, (32, 16, 16), 128),
        on_gpu("sm_90", "a-pass", None, WITHIN, (8, 4, 4), 256),
        on_gpu("sm_90", "a-pass", 1024, WITHIN, (8, 4, 4), 256),
        on_gpu("sm_90", "a-pass", 1024, BEYOND, (8, 4, 4), 256),
        on_gpu("sm_90", "a-pass", None, WITHIN, (16, 1, 1), 512),
    ],
)
def test_the_triton_kernels(tiles_of, name, window, two_way, heads, size, monkeypatch):
    take_tiles_of(tiles_of, monkeypatch)
    dtype, tolerance = (torch.bfloat16, 2e-2) if name == "a-pass" else (torch.float16, 3e-3)
    *inputs, upstream = random_inputs(layout := LAYOUTS[name], heads, size, dtype)
    kernels = AttentionKernels(layout.under(two_way), heads, size, dtype, scale := size**-0.5, window, None)
    assert kernels.backend == "Triton"
    tape, value_grad = [], inputs[2].new_empty(inputs[2].shape)
    results = kernels.forward(*inputs, tape), *kernels.backward(upstream, tape, value_grad), value_grad
    assert_like_formula(results, inputs, upstream, tolerance, layout, window, two_way, scale)


def test_autograd_gets_the_triton_kernels_and_lets_go_of_the_layout(monkeypatch):
    take_tiles_of("sm_90", monkeypatch)
    *inputs, upstream = random_inputs(layout := dataclasses.replace(LAYOUTS["short"]), (1, 1, 1), 16, torch.float16)
    inputs = [x.requires_grad_() for x in inputs]
    out, backend = packed_attention(*inputs, layout, scale=0.3)
    assert backend == "Triton" and not flash.supports(*inputs, layout, None, 0.0)
    results = out.detach(), *torch.autograd.grad(out, inputs, upstream)
    assert_like_formula(results, inputs, upstream, 3e-3, layout, None, WITHIN)
    kept = weakref.ref(layout)
    del layout, out
    assert kept() is None


@pytest.mark.extended
@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90", "sm_120"])
def test_the_kernels_compile_and_fit(target, tmp_path):
    assert compiled_to_fit(target, ["two-way"], tmp_path) == ATTENTION


def test_blocks_among_keys_alone_leave_a_pass_causal():
    layout = with_blocks(FOR_TILES["borrowed"], (5, 7))
    assert not layout.is_two_way and all(layout.under(each) is layout for each in TwoWay)


@pytest.mark.parametrize(("window", "two_way"), [(None, WITHIN), (20, WITHIN), (20, BEYOND)])
def test_cut_and_narrowed_sequences_attend_as_whole_ones(window, two_way):
    layout = LAYOUTS["long"].under(two_way)
    q, k, v, _ = random_inputs(layout, (1, 1, 1), 4, torch.float32)
    whole = formula(q, k, v, layout, window, two_way)
    pieces = tiles.cut(layout, 64, window, 132)
    assert len(pieces.keys) > len(layout.keys) and pieces.goes_by_index(window)
    torch.testing.assert_close(formula(q, k, v, pieces, window, two_way), whole)

    narrow, order = narrowed(layout, np.array([100, 160, 205]))  # each inside a block
    kept = order[: sum(narrow.query_counts)]
    assert kept.tolist() == [*range(100, 185), *range(205, 209)] and narrow.goes_by_index(window)
    out, _ = packed_attention(q[kept], k[order], v[order], narrow, scale=0.3, window=window)
    torch.testing.assert_close(out, whole[kept])
