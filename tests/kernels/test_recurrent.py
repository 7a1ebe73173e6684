"""The convolutions, the gated norm and the recurrent decode steps, against float64 on each sequence alone."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from patchkit.kernels.decode.cache import Cache, Ends, Rows
from patchkit.kernels.recurrent import convolution, formulas, gated_norm, step
from patchkit.kernels.recurrent.convolution import Filter
from patchkit.kernels.recurrent.delta import Heads
from patchkit.kernels.recurrent.reach import reach_of
from patchkit.kernels.recurrent.tree import GIVEN, NOTHING, Tree
from tests.support import extended

from .test_decode import DEVICE, DTYPES, assert_near, new


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def forest(*runs):
    """Each run is the token that it follows, and its length."""
    previous = []
    for before, length in runs:
        previous += [before, *range(len(previous), len(previous) + length - 1)]
    return np.array(previous)


def tangle(count, given=0):
    """Mostly segments of one or two tokens."""
    rng, starts = np.random.default_rng(count), [NOTHING, *range(GIVEN, GIVEN - given, -1)]
    choices = ([rng.choice(starts), *([i - 1, i - 1, rng.integers(i)] if i else [])] for i in range(count))
    return np.array(list(map(rng.choice, choices)))


FORESTS = {
    "one token": forest((NOTHING, 1)),
    "groups": forest((NOTHING, 5), (4, 3), (4, 1), (4, 30), (NOTHING, 1), (39, 1), (39, 4), (40, 2), (NOTHING, 2)),
    "many readers": forest((NOTHING, 2), *[(1, 3)] * 12),
    "a tangle": tangle(70),
    "long": forest((NOTHING, 300), *[(299, 200)] * 8, (NOTHING, 777)),
}


def along(previous, x, conv):
    """The formula, on a sequence for each token that has no follower."""
    out = [None] * len(previous)
    for leaf in np.setdiff1d(np.arange(len(previous)), previous):
        path = [leaf]
        while previous[path[0]] >= 0:
            path.insert(0, previous[path[0]])
        for token, value in zip(path, formulas.convolution(x[np.array(path)], conv), strict=True):
            out[token] = value
    return torch.stack(out)


def filter_for(width, taps, is_gated, has_bias, dtype):
    return Filter(new(width, 1, taps, dtype=dtype), new(width, dtype=dtype) if has_bias else None, is_gated)


def exactly(conv):
    return Filter(*(x if x is None else x.double().requires_grad_() for x in conv[:2]), conv.is_gated)


def reach_for(previous, taps, wanted=()):
    return reach_of(Tree(previous, np.array(wanted, np.int64), DEVICE), taps)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("name", "width", "taps", "is_gated", "has_bias"),
    [
        ("one token", 8, 4, False, False),
        ("groups", 136, 4, False, False),
        ("groups", 136, 3, True, True),
        ("many readers", 72, 4, False, True),
        ("a tangle", 20, 5, True, False),
        extended("a tangle", 20, 2, False, False),
        on_gpu("long", 6144, 4, False, False),
        on_gpu("long", 2048, 3, True, False),
    ],
)
def test_a_convolution(name, width, taps, is_gated, has_bias, dtype):
    previous, used = FORESTS[name], width * (3 if is_gated else 1)
    x, grad = new(len(previous), used + 32, dtype=dtype), new(len(previous), width, dtype=dtype)
    conv, reach = filter_for(width, taps, is_gated, has_bias, dtype), reach_for(previous, taps)
    wide, exact = x[:, :used].double().requires_grad_(), exactly(conv)
    expected = along(previous, wide, exact)
    assert_near(convolution.forward(x, conv, reach, None), expected, dtype)
    wanted = torch.autograd.grad(expected, [wide, *(each for each in exact[:2] if each is not None)], grad.double())

    out, in_place = torch.zeros_like(x), x.clone()
    found = convolution.backward(grad.clone(), x, conv, reach, out, trained=True)
    for ours, theirs in zip([out[:, :used], *found], wanted, strict=True):
        assert_near(ours, theirs, dtype)
    assert convolution.backward(grad.clone(), in_place, conv, reach, in_place, trained=False) == []
    assert_near(in_place[:, :used], wanted[0], dtype)
    assert not out[:, used:].any() and torch.equal(in_place[:, used:], x[:, used:])


@pytest.mark.parametrize("is_gated", [False, True])
def test_a_nan_stays_in_its_row(is_gated):
    previous, conv = (
        forest((NOTHING, 4), (NOTHING, 3), (NOTHING, 4), (3, 2)),
        filter_for(8, 4, is_gated, True, DTYPES[0]),
    )
    x, grad, reach = new(13, 24 if is_gated else 8), new(13, 8), reach_for(previous, 4)
    x[4:7] = grad[4:7] = torch.nan
    out = convolution.forward(x, conv, reach, None)
    convolution.backward(grad, x, conv, reach, x, trained=False)
    assert [each.isnan().any(1).nonzero().flatten().tolist() for each in (out, x)] == [[4, 5, 6]] * 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("taps", "is_gated"), [(4, False), (3, True), (2, True)])
def test_passes_go_on_from_each_others_states(taps, is_gated, dtype):
    """The second hands on states that still hold inputs from the first."""
    conv, whole, wanted, state, outs = filter_for(20, taps, is_gated, True, dtype), [], np.empty(0, np.int64), None, []
    x = new(20 + 21 + 22, 60 if is_gated else 20, dtype=dtype)
    for count in 20, 21, 22:
        previous, start = tangle(count, len(wanted)), len(whole)
        whole += [
            each + start if each >= 0 else NOTHING if each == NOTHING else wanted[GIVEN - each] for each in previous
        ]
        reach, own, wanted = (
            reach_for(previous, taps, range(0, count, 2)),
            x[start:][:count],
            np.arange(0, count, 2) + start,
        )
        outs.append(convolution.forward(own, conv, reach, state))
        state = convolution.last_inputs(own, conv, reach, state)
    assert_near(torch.cat(outs), along(np.array(whole), x.double(), exactly(conv)), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("tokens", "heads", "size", "eps"), [(1, 1, 8, 0.0), (200, 3, 24, 0.1), on_gpu(3001, 16, 128, 1e-6)]
)
def test_the_gated_norm(tokens, heads, size, eps, dtype):
    x, joined = new(tokens, heads, size, dtype=dtype), new(tokens, heads * size + 32, dtype=dtype)
    gate, weight, grad = joined[:, 16:-16], new(size), new(tokens, heads * size, dtype=dtype)
    wide = [each.double().requires_grad_() for each in (x, gate, weight)]
    expected, edges = formulas.gated_norm(*wide, eps), joined[:, -16:].clone()
    assert_near(gated_norm.forward(x, gate, weight, eps), expected, dtype)
    wanted, apart = torch.autograd.grad(expected, wide, grad.double()), torch.empty_like(joined)[:, 16:-16]
    of_x, of_weight = gated_norm.backward(grad, x, gate, weight, eps, apart, trained=True)
    again, nothing = gated_norm.backward(grad, x, gate, weight, eps, gate, trained=False)
    for ours, theirs in zip((of_x, apart, of_weight, again, gate), (*wanted, *wanted[:2]), strict=True):
        assert_near(ours, theirs, dtype)
    assert nothing is None and torch.equal(joined[:, -16:], edges)


def decoded(take_step, states, inputs, splits):
    """[steps, rows, outputs]. Rows are not at their own numbers, and the second ends before the last step."""
    steps, count = inputs[0].shape[:2]
    live, ends = np.arange(count + 1)[:0:-1].copy(), torch.zeros(count + 1, dtype=torch.long, device=DEVICE)
    cache = Cache([Ends(states)], [np.arange(1)], np.zeros(count + 1, np.int64), ends, steps, live)
    rows, (held,), outs = Rows(cache, np.roll(live, 1), ends, live), cache.recurrent, []
    for index in range(steps):
        if index == steps - 1:
            ends[rows.numbers[1]], before = 7, [each[0].clone() for each in held.tensors]
        pieces = [new(n, *each.shape[1:]) for each, n in zip(inputs, splits, strict=True)]
        for piece, each in zip(pieces, inputs, strict=True):
            piece[0] += each[index] - piece.sum(0)
        outs.append(take_step(pieces, held.tensors, rows))
    assert all(torch.equal(each[0], old) for each, old in zip(held.tensors, before, strict=True))
    return torch.stack(outs)


def assert_decodes(ours, formula, inputs, dtype):
    expected = torch.stack([formula(*(each[:, row].double() for each in inputs)) for row in range(ours.shape[1])], 1)
    expected[-1, 1] = 0
    assert_near(ours, expected, dtype)
    assert not ours[-1, 1].any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "width", "taps", "has_bias"), [(3, 300, 3, True), (2, 8, 2, False), on_gpu(70, 2048, 3, False)]
)
def test_steps_of_the_gated_convolution(rows, width, taps, has_bias, dtype):
    conv, inputs = filter_for(width, taps, True, has_bias, dtype), [new(5, rows, 3 * width)]

    def take_step(pieces, states, rows):
        return step.convolution_step(*pieces, conv, *states, rows, dtype)

    ours = decoded(take_step, [new(1, taps - 1, width, dtype=dtype) * 0], inputs, [2])
    assert_decodes(ours, lambda x: formulas.convolution(x, exactly(conv)), inputs, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "heads", "has_bias"),
    [
        (2, Heads(2, 2, 16, 16), False),
        (3, Heads(2, 6, 12, 20), True),
        (2, Heads(1, 2, 24, 8), False),
        on_gpu(70, Heads(16, 16, 128, 128), False),
        on_gpu(9, Heads(16, 32, 128, 128), False),
    ],
    ids=str,
)
def test_steps_of_the_gated_delta_rule(rows, heads, has_bias, dtype):
    values, width = heads.values * heads.value_size, 2 * heads.keys * heads.key_size + heads.values * heads.value_size
    conv, inputs = (
        filter_for(width, 4, False, has_bias, dtype),
        [new(6, rows, width + values), new(6, rows, 2 * heads.values)],
    )
    inputs[1][3, :, -1], inputs[1][1, :, -1] = 100.0, -100.0
    rule = step.Rule(*(new(size, dtype=dtype) for size in (heads.values, heads.values, heads.value_size)), 1e-3)
    states = [new(1, 3, width, dtype=dtype) * 0, new(1, *heads[1:]) * 0]

    def formula(joined, gates):
        wide = step.Rule(*(each.double() for each in rule[:3]), rule.eps)
        return formulas.delta_net(*joined.split([width, values], 1), *gates.chunk(2, 1), exactly(conv), wide, heads)

    ours = decoded(
        lambda pieces, held, rows: step.delta_step(*pieces, conv, rule, *held, rows, dtype), states, inputs, [2, 3]
    )
    assert_decodes(ours, formula, inputs, dtype)
