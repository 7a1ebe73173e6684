"""A decode step of routed experts, against float64."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from patchkit.kernels.decode import expert_lists, experts
from patchkit.kernels.decode.cache import Cache, Rows
from patchkit.kernels.decode.stream import Stream, settle
from patchkit.kernels.experts import formulas
from patchkit.kernels.experts.stacks import Activation, Stack, address_of
from tests.support import extended

from .test_decode import DEVICE, assert_near, new

CLAMPED = Activation("clamped", True, 1.702, 0.8)


class Case(NamedTuple):
    activation: Activation = Activation("silu")
    experts: int = 6
    slots: int = 3
    width: int = 24
    inner: int = 40
    ranks: tuple = (0, 0)
    transposed: bool = False
    bias: bool = False
    stored: torch.dtype | None = None


CASES = {
    "plain": Case(),
    "gpt-oss": Case(CLAMPED, width=72, ranks=(4, 20), transposed=True, bias=True),
    "no gate, a large rank": Case(Activation("relu2"), inner=70, ranks=(70, 0), bias=True),
    "transposed halves": Case(Activation("gelu_tanh"), width=25, inner=33, ranks=(0, 65), transposed=True),
    "interleaved, stored in float32": Case(Activation("gelu", True), slots=1, ranks=(3, 0), stored=torch.float32),
    "clamped halves, whole tiles": Case(CLAMPED._replace(interleaved=False), 4, 2, 64, 64, (16, 16), bias=True),
}
REAL = {
    "qwen3-30b-a3b": Case(Activation("silu"), 128, 8, 2048, 768),
    "qwen3-30b-a3b, adapted": Case(Activation("silu"), 128, 8, 2048, 768, (16, 16)),
    "gpt-oss-20b": Case(CLAMPED, 32, 4, 2880, 2880, (0, 0), True, True),
    "gpt-oss-20b, adapted": Case(CLAMPED, 32, 4, 2880, 2880, (16, 16), True, True),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def stacks_of(case, dtype):
    def one(outputs, inputs, rank):
        shape = (case.experts, inputs, outputs) if case.transposed else (case.experts, outputs, inputs)
        weight = torch.randn(shape, device=DEVICE, dtype=case.stored or dtype).div_(inputs**0.5)
        weight = weight.mT if case.transposed else weight
        stack = Stack(weight, address_of(weight), new(case.experts, outputs, dtype=weight.dtype) if case.bias else None)
        if not rank:
            return stack
        a, b = new(case.experts, rank, inputs) / inputs**0.5, new(outputs, rank, case.experts) / rank**0.5
        return stack._replace(a=a.requires_grad_(), b=b.requires_grad_().permute(2, 0, 1), scale=0.7)

    outputs = case.inner * (1 + case.activation.is_gated)
    return one(outputs, case.width, case.ranks[0]), one(case.width, case.inner, case.ranks[1]), case.activation


def inputs_of(case, count, dtype):
    gains, chosen = new(count, case.experts).softmax(1).topk(case.slots)
    return new(count, case.width, dtype=dtype), chosen, gains.to(dtype)


def rows_of(count, ended=()):
    """The step runs the batch's odd rows, backwards. The even ones have ended."""
    numbers, ends = np.arange(count)[::-1] * 2 + 1, torch.full((2 * count,), 5, device=DEVICE)
    ends[np.delete(numbers, list(ended))] = 0
    cache = Cache([], [np.arange(1)], np.zeros(2 * count, np.int64), ends, 1)
    return Rows(cache, numbers, ends, numbers)


def exact(x, chosen, gains, stacks):
    with torch.no_grad():
        return formulas.routed(x.double(), chosen, gains, *stacks)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, dtype) for name in CASES for dtype in (torch.float32, torch.bfloat16)),
        *((name, torch.float16) for name in ("gpt-oss", "interleaved, stored in float32")),
    ],
)
def test_a_step(name, dtype):
    stacks, given = stacks_of(CASES[name], dtype), inputs_of(CASES[name], 5, dtype)
    out = experts.ExpertStep(*stacks, dtype)(*given, rows_of(5))
    assert out.dtype == torch.float32 and len(out) == CASES[name].slots
    assert_near(out.sum(0), exact(*given, stacks), dtype)


@pytest.mark.parametrize("count", [1, 64, 67, extended(512)])
def test_all_rows_choose_the_same_experts(count):
    case, dtype = CASES["plain"], torch.bfloat16
    stacks, (x, chosen, gains) = stacks_of(case, dtype), inputs_of(case, count, dtype)
    chosen = chosen[:1].expand(count, -1)
    out = experts.ExpertStep(*stacks, dtype)(x, chosen, gains, rows_of(count))
    assert_near(out.sum(0), exact(x, chosen, gains, stacks), dtype)


def test_lists_that_take_several_blocks():
    count, ended = expert_lists.BLOCK // 3 + 9, [0, 7, 171]
    chosen, out = torch.randint(6, (count, 3), device=DEVICE), new(3, count, 24)
    lists = expert_lists.list_pairs(chosen, rows_of(count, ended), 6, 16, out, None)
    chosen[ended] = -1
    for expert, (length, pairs) in enumerate(zip(lists.counts.tolist(), lists.pairs.tolist(), strict=True)):
        assert pairs[: length + 16] == (chosen.flatten() == expert).nonzero()[:, 0].tolist() + [-1] * 16


@pytest.mark.parametrize("name", ["gpt-oss", "no gate, a large rank"])
def test_only_live_rows_and_their_experts_are_read(name):
    case, dtype, ended, live = CASES[name], torch.bfloat16, [0, 2, 3], [1, 4]
    stacks, (x, _, gains), added = stacks_of(case, dtype), inputs_of(case, 5, dtype), new(2, 5, case.width)
    chosen = torch.tensor([[0, 1, 3], [4, 1, 2], [3, 0, 2], [0, 3, 4], [2, 4, 1]], device=DEVICE)
    before = experts.ExpertStep(*stacks, dtype)(x, chosen, gains, rows_of(5), added)
    assert_near(before.sum(0), exact(x, chosen, gains, stacks) + added.sum(0), dtype)

    for stack in stacks[:2]:
        for tensor in (each for each in (stack.weight, stack.bias, stack.a, stack.b) if each is not None):
            tensor.detach()[[0, 3, 5]] = torch.nan
    x[ended] = gains[ended] = added[:, ended] = torch.nan
    chosen[3] = torch.tensor([-7, 2**40, 6])
    after = experts.ExpertStep(*stacks, dtype)(x, chosen, gains, rows_of(5, ended), added)
    assert torch.equal(after[:, live], before[:, live]) and not after[:, ended].any()


def test_every_row_has_ended():
    case, dtype = CASES["plain"], torch.bfloat16
    step = experts.ExpertStep(*stacks_of(case, dtype), dtype)
    assert not step(*inputs_of(case, 2, dtype), rows_of(2, [0, 1])).any()


def test_a_slot_may_repeat_an_expert_or_name_none():
    case, dtype = CASES["plain"], torch.bfloat16
    stacks, (x, _, gains) = stacks_of(case, dtype), inputs_of(case, 2, dtype)
    chosen = torch.tensor([[1, 1, 6], [-1, 5, 1]], device=DEVICE)
    out = experts.ExpertStep(*stacks, dtype)(x, chosen, gains, rows_of(2))
    assert_near(out.sum(0), exact(x, chosen, gains, stacks), dtype)


def test_lists_of_garbage_stay_in_bounds(monkeypatch):
    """A precompilation may skip the kernel that makes them, and run the products."""

    def garbage(chosen, _rows, count, group, out, _added):
        counts = torch.tensor([2**31 - 1, -5, 0, 9999, 1, -(2**31)], dtype=torch.int32, device=DEVICE)
        pairs = torch.full((count, chosen.numel() + group), 2**30, dtype=torch.int32, device=DEVICE)
        out.zero_()
        return expert_lists.Lists(counts, pairs, *chosen.shape, group)

    monkeypatch.setattr(experts, "list_pairs", garbage)
    case, dtype = CASES["plain"], torch.bfloat16
    assert not experts.ExpertStep(*stacks_of(case, dtype), dtype)(*inputs_of(case, 2, dtype), rows_of(2)).any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", REAL)
def test_a_graph_follows_the_choices_and_the_ends(name):
    case, dtype, count = REAL[name], torch.bfloat16, 80
    stacks, given, rows = stacks_of(case, dtype), inputs_of(case, count, dtype), rows_of(count)
    step, stream, graph = experts.ExpertStep(*stacks, dtype), new(count, case.width) * 0, torch.cuda.CUDAGraph()

    def work():
        return settle(Stream(stream, step(*(each.clone() for each in given), rows)))[0]

    work()
    with torch.cuda.graph(graph):
        out = work()
    for live, are_alike in (count, False), (count, True), (2, False):
        for each, values in zip(given, inputs_of(case, count, dtype), strict=True):
            each.copy_(values[:1] if are_alike and each is given[1] else values)
        rows.cache.ends[rows.rows[live:]] = 9
        graph.replay()
        first = out.clone()
        graph.replay()
        assert torch.equal(out, first) and not out[live:].any()
        assert_near(out[:live], exact(*(each[:live] for each in given), stacks), dtype)
