"""The chunked delta rule against float64, a token at a time."""

import inspect
from collections import deque

import numpy as np
import pytest
import torch
from torch.nn import functional

pytest.importorskip("triton")

from patchkit.kernels.recurrent import delta, delta_configurations, delta_walks
from patchkit.kernels.recurrent.delta import DeltaRule, Heads
from patchkit.kernels.recurrent.tree import GIVEN, NOTHING, Tree
from tests.support import ROOT, extended, python, run

from .reference import assert_close, error, far_apart

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SMALL = Heads(1, 1, 16, 16)
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def tree_of(*runs, wanted=()):
    """Each run is (tokens, what comes before its first)."""
    previous = []
    for tokens, before in runs:
        previous += [before, *range(len(previous), len(previous) + tokens - 1)]
    return Tree(np.array(previous), np.array(wanted, dtype=int), DEVICE)


TREES = {
    "one-token": tree_of((1, NOTHING)),
    "rows": tree_of((64, NOTHING), (1, NOTHING), (130, NOTHING)),
    "prompt": tree_of((80, NOTHING), (70, 69), (1, 69)),
    "deep": tree_of((9, NOTHING), (5, 0), (3, NOTHING), (4, 10), (1, 10), (2, 18), (2, 1), (1, 16)),
    "long-prompts": tree_of((403, NOTHING), (400, 2), (400, 2), (3, 400), (3, 800), (3, 1200)),
}


def problem(tree, heads=SMALL, dtype=torch.float32):
    """The decay is weak enough that a state outlasts its chunk."""
    torch.manual_seed(0)
    tokens, width = len(tree.previous), 2 * heads.keys * heads.key_size + heads.values * heads.value_size
    qkv, wider = functional.silu(torch.randn(tokens, width)), torch.randn(tokens, 2 * heads.values + 3)
    a, b = wider.to(DEVICE, dtype)[:, 3:].chunk(2, 1)
    log_rate, bias = torch.linspace(-4.5, -1, heads.values).to(DEVICE), torch.randn(heads.values).to(DEVICE, dtype)
    grad = torch.randn(tokens, heads.values, heads.value_size).to(DEVICE, dtype)
    return {"qkv": qkv.to(DEVICE, dtype), "a": a, "b": b, "log_rate": log_rate, "bias": bias}, grad


def split(qkv, heads):
    q, k, v = qkv.split([heads.keys * heads.key_size] * 2 + [heads.values * heads.value_size], 1)
    return q.unflatten(1, (heads.keys, -1)), k.unflatten(1, (heads.keys, -1)), v.unflatten(1, (heads.values, -1))


def formula(tree, heads, qkv, a, b, log_rate, bias, given=None):
    """The outputs, and the state after each token."""
    q, k, v = split(qkv, heads)
    q, k = (x * (x.square().sum(2, True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(heads.values // heads.keys, 1)[:, :, None] for x in (q * heads.key_size**-0.5, k))
    decays, betas = (
        (-log_rate.exp() * functional.softplus(a + bias)).exp()[..., None, None],
        b.sigmoid()[..., None, None],
    )
    outputs, states, nothing = [], [], v.new_zeros(heads[1:])
    for before, query, key, value, decay, beta in zip(tree.previous, q, k, v[:, :, None], decays, betas, strict=True):
        state = decay * (states[before] if before >= 0 else nothing if before == NOTHING else given[GIVEN - before])
        states.append(state + key.mT @ (beta * (value - key @ state)))
        outputs.append((query @ states[-1])[:, 0])
    return torch.stack(outputs), states


def named(heads, out, qkv, *others):
    names = "out", "q", "k", "v", "a", "b", "log_rate", "bias"
    return dict(zip(names, (out, *split(qkv, heads), *others), strict=True))


def exact(tree, heads, inputs, grad):
    leaves = [x.double().requires_grad_() for x in inputs.values()]
    out, _ = formula(tree, heads, *leaves)
    return named(heads, out.detach(), *torch.autograd.grad(out, leaves, grad.double()))


def chunked(tree, heads, inputs, grad):
    rule, tape = DeltaRule(tree, heads, grad.dtype), []
    out, _ = rule.forward(*inputs.values(), None, tape)
    wider = grad.new_full((len(grad), 2 * heads.values + 1), 7.0)
    a_grad, b_grad = wider[:, 1:].chunk(2, 1)
    qkv_grad, *others = rule.backward(grad, tape, a_grad, b_grad, trains=True)
    assert not tape and (wider[:, 0] == 7).all()
    return named(heads, out, qkv_grad, a_grad, b_grad, *others)


def check(tree, heads, inputs, grad, slack=1):
    """A parameter's gradient is a sum that may cancel, so it is also measured against its terms, whose errors add."""
    actual, expected = chunked(tree, heads, inputs, grad), exact(tree, heads, inputs, grad)
    tolerance = TOLERANCES[grad.dtype] * slack
    for name in "log_rate", "bias":
        size = expected[name].norm() + expected["a"].norm() + 1e-30
        assert (actual.pop(name) - expected[name]).norm() <= 3 * tolerance * size, name
    assert_close(actual, expected, tolerance)


@pytest.fixture(autouse=True)
def new_memory_holds_nan(monkeypatch):
    def spoiling(make):
        return lambda *args, **given: x.fill_(torch.nan) if (x := make(*args, **given)).is_floating_point() else x

    monkeypatch.setattr(torch, "empty_like", spoiling(torch.empty_like))
    monkeypatch.setattr(torch.Tensor, "new_empty", spoiling(torch.Tensor.new_empty))


@pytest.mark.parametrize("name", ["one-token", "rows", "prompt", "deep", extended("long-prompts")])
def test_values_and_gradients(name):
    check(TREES[name], SMALL, *problem(TREES[name]))


@pytest.mark.parametrize(
    ("heads", "dtype"),
    [
        (Heads(2, 4, 8, 8), torch.float32),
        (Heads(1, 1, 24, 72), torch.float16),
        (Heads(1, 2, 16, 16), torch.bfloat16),
        extended(Heads(2, 2, 96, 192), torch.float32),
        extended(Heads(1, 3, 96, 192), torch.bfloat16),
    ],
)
def test_shapes_and_dtypes(heads, dtype):
    tree = tree_of((70, NOTHING), (3, 67))
    assert delta.supports(heads, dtype, DEVICE)
    check(tree, heads, *problem(tree, heads, dtype))


@pytest.mark.parametrize("name", ["HOPPER", "NARROW", "SCALAR"])
def test_each_cards_tiles(name, monkeypatch):
    monkeypatch.setattr(delta_configurations, "INTERPRETED", getattr(delta_configurations, name))
    tree, heads = tree_of((70, NOTHING), (3, 67)), Heads(1, 1, 128, 128) if name == "HOPPER" else Heads(1, 1, 24, 40)
    check(tree, heads, *problem(tree, heads, torch.float16))


@pytest.mark.gpu
@pytest.mark.parametrize(("values", "dtype"), [(16, torch.bfloat16), (32, torch.bfloat16), (16, torch.float32)])
def test_real_shapes(values, dtype):
    tree, heads = tree_of((220, NOTHING), (70, 4), (1, 150), (9, NOTHING)), Heads(16, values, 128, 128)
    check(tree, heads, *problem(tree, heads, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("kind", ["strong", "sudden", "none", "same-keys"])
def test_hard_gates_and_keys(kind, dtype):
    tree = tree_of((100, NOTHING))
    inputs, grad = problem(tree, SMALL, dtype)
    if kind == "strong":  # from -2 to -200
        inputs["log_rate"].fill_(2.0)
        inputs["a"].copy_(torch.logspace(-0.6, 1.43, 100)[torch.randperm(100), None].to(DEVICE).expm1().log())
        inputs["bias"].zero_()
    elif kind == "sudden":  # -200 for a while, and then about -0.02
        inputs["log_rate"].zero_()
        inputs["a"] -= 4
        inputs["a"][5:40] = 200
    else:
        inputs["log_rate"].fill_(-200.0)
    if kind == "same-keys":
        _, k, _ = split(inputs["qkv"], SMALL)
        k.copy_(k[0] + 0.03 * k)
        inputs["b"] += 6
    check(tree, SMALL, inputs, grad, slack=8 if kind == "same-keys" else 1)


def test_the_formula_is_that_of_transformers():
    modeling = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    tree, heads = tree_of((20, NOTHING)), Heads(2, 2, 8, 16)
    inputs, _ = problem(tree, heads)
    qkv, a, b, log_rate, bias = inputs.values()
    arguments = *split(qkv, heads), -log_rate.exp() * functional.softplus(a + bias), b.sigmoid()
    out, state = inspect.unwrap(modeling.torch_recurrent_gated_delta_rule)(
        *(x[None] for x in arguments), initial_state=None, output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    expected, states = formula(tree, heads, **inputs)
    assert error(out[0], expected) < 1e-5 and error(state[0], states[-1]) < 1e-5


def test_states_are_taken_and_handed_on():
    tree, heads = tree_of((70, GIVEN - 1), (2, GIVEN), (3, NOTHING), (2, 5), wanted=[30, 69, 71]), Heads(1, 2, 8, 24)
    inputs, _ = problem(tree, heads)
    given = torch.randn(2, *heads[1:], device=DEVICE)
    out, ends = DeltaRule(tree, heads, torch.float32).forward(*inputs.values(), given, deque(maxlen=0))
    expected, states = formula(tree, heads, *(x.double() for x in (*inputs.values(), given)))
    assert error(out, expected) < 1e-5 and error(ends, torch.stack([states[i] for i in tree.wanted])) < 1e-5


def test_a_tape_changes_nothing_and_serves_twice():
    tree, heads = tree_of((9, NOTHING), (3, 4)), Heads(1, 2, 16, 16)
    inputs, grad = problem(tree, heads, torch.bfloat16)
    rule, tape = DeltaRule(tree, heads, grad.dtype), []
    (out, ends), (untaped, _) = (rule.forward(*inputs.values(), None, each) for each in (tape, deque(maxlen=0)))
    assert torch.equal(out, untaped) and ends is None
    assert rule.kept * grad.itemsize == sum(x.untyped_storage().nbytes() for x in tape)
    gates = grad.new_empty(2, 2, *inputs["a"].shape)
    first, second = (rule.backward(grad, list(tape), *each, trains=False) for each in gates)
    assert torch.equal(first[0], second[0]) and torch.equal(*gates) and first[1:] == (None, None)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_stays_in_its_own_root():
    tree = tree_of((5, NOTHING), (4, NOTHING), (3, 2), (2, NOTHING))
    inputs, grad = problem(tree)
    clean = chunked(tree, SMALL, inputs, grad)
    for x in inputs["qkv"], inputs["a"], inputs["b"], grad:
        x[5:7], x[7:9] = torch.inf, torch.nan
    spoilt, others = chunked(tree, SMALL, inputs, grad), np.r_[:5, 9:14]
    assert spoilt["out"][5:9].isnan().all()
    for name in "out", "q", "k", "v", "a", "b":
        assert torch.equal(spoilt[name][others], clean[name][others]), name


@pytest.mark.extended
def test_gates_far_apart():
    tree = tree_of((5, NOTHING))
    inputs, grad = problem(tree, SMALL, torch.float16)
    out, _ = DeltaRule(tree, SMALL, grad.dtype).forward(*(inputs | {"a": far_apart(inputs["a"])}).values(), None, [])
    assert torch.equal(out, chunked(tree, SMALL, inputs, grad)["out"])


def test_what_is_not_supported():
    assert not delta.supports(Heads(1, 1, 256, 16), torch.float32, DEVICE)
    assert not delta.supports(Heads(2, 3, 16, 16), torch.float32, DEVICE)
    assert not delta.supports(SMALL, torch.float64, DEVICE)


def test_every_segment_is_walked_once_and_after_its_parent():
    random = np.random.default_rng(0)
    for _ in range(200):
        lengths = random.choice([1, 2, 70, 900], random.integers(1, 14))
        tree = tree_of(*((n, random.integers(-1, s)) for n, s in zip(lengths, lengths.cumsum() - lengths, strict=True)))
        walks, done = delta_walks.plan(tree.segments, 64), {NOTHING}
        assert len(walks.stages) <= delta_walks.MOST_LEVELS + 2
        assert walks.segments[:, 1].sum() == walks.chunks[:, 1].sum() == len(tree.previous)
        for stage in walks.stages:
            earlier = frozenset(done)
            for first, last in stage:
                own = set()
                for start, tokens in walks.segments[first:last, :2]:
                    assert tree.previous[start] in earlier | own
                    own.add(start + tokens - 1)
                done |= own
        assert done == {NOTHING, *(tree.segments.bounds[1:] - 1)}


def test_long_prompts_after_one_template_go_side_by_side():
    stages = {
        name: [len(stage) for stage in delta_walks.plan(tree.segments, 64).stages] for name, tree in TREES.items()
    }
    assert (stages["rows"], stages["prompt"], stages["long-prompts"]) == ([3], [1, 3], [1, 3, 6])


@pytest.mark.extended
def test_the_compiler_makes_sound_code_for_hopper():
    assert run([ROOT / "tools" / "check_hopper.py", "--heads", 16, 32]).stdout.count(": sound\n") == 10


@pytest.mark.extended
def test_both_faults_of_the_compiler_are_seen():
    code = """
        from check_hopper import overwritten_operands, unset_reads

        lines = ["UMOV UR4, 0x40", "UMOV UR5, URZ", "UIADD3.64 UR6, UR4, 0x40, URZ", "HGMMA R8, R4, gdesc[UR4], R8"]
        sass = [f"/*00{i}0*/ {line} ;" for i, line in enumerate(lines)]
        assert not unset_reads("".join(sass)) and unset_reads("".join(sass[:1] + sass[2:])) == lines[-1:]
        ttgir = '''
            %tiles = ttg.local_alloc : () -> !ttg.memdesc<1x64x64xbf16>
            %tile = ttg.memdesc_index %tiles[%i]
            %sum:2 = ttng.warp_group_dot_wait %product, %tile {pendings = 1 : i32}
        '''
        assert overwritten_operands(ttgir) == ["%tile"] and not overwritten_operands(ttgir.replace("<1x", "<2x"))
    """
    python(code, ROOT / "tools")
