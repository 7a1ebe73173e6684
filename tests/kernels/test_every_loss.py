"""What must hold for every loss alike. Those on logits get them from torch's linear layer."""

import itertools

import pytest
import torch
from torch.nn import functional

from patchkit import kernels

from . import paired_support, reference, test_cross_entropy, test_distillation, test_preference
from .paired_support import LEAVES, assert_matches, doubled, head, strided, use_path, use_tiles_of
from .reference import DEVICE, error, far_apart


def on_logits(function):
    return lambda hidden, weight, targets, bias, **rest: function(
        functional.linear(hidden, weight, bias), targets, **rest
    )


def scores(function):
    """With a different weight for each position, so that a trained head builds its logits again."""

    def loss(**x):
        logprobs = function(**x).logprobs
        return (logprobs * (1 + torch.arange(logprobs.shape[1], device=DEVICE)).sin()).mean()

    return loss


def policy(function):
    def loss(targets, **x):
        advantages = torch.tensor([1.0, -0.5], device=DEVICE).repeat_interleave(len(targets) // 2)
        return function(targets=targets.clamp(min=0), mask=targets >= 0, advantages=advantages, **x)[0]

    return loss


def other_model(function, prefix, **options):
    """The other model has the same head, on other states."""

    def loss(hidden, weight, bias, **x):
        other = {"hidden": hidden.detach().roll(1, -1), "weight": weight.detach()}
        other = {prefix + name: tensor for name, tensor in other.items()}
        other[prefix + "bias"] = None if bias is None else bias.detach()
        found = function(hidden=hidden, weight=weight, bias=bias, **x | other | options)
        return found["loss"] if isinstance(found, dict) else found.loss

    return loss


def selected(logits, targets):
    return kernels.selective_log_softmax(logits, targets, mask=targets >= 0)


def grpo_formula(logits, targets, **options):
    """In the precision of the logits, or in float32."""
    logprobs = logits.log_softmax(2, torch.promote_types(logits.dtype, torch.float32)).gather(2, targets[..., None])
    return kernels.grpo_compute_loss(logprobs[..., 0], **options)


# Each is ours and then eager torch's. Those of `FUSED` never build all the logits.
FUSED = {
    "head": (scores(kernels.linear_logprobs), scores(reference.eager)),
    "linear-cross-entropy": (kernels.linear_cross_entropy, test_cross_entropy.linear_formula),
    "linear-grpo": (policy(kernels.linear_grpo_loss), policy(on_logits(grpo_formula))),
    "dpo": [other_model(f, "ref_", beta=0.01) for f in (kernels.linear_dpo_loss, test_preference.dpo_formula)],
    "distillation": [other_model(f, "teacher_") for f in (kernels.linear_distillation_loss, test_distillation.formula)],
}
LOSSES = FUSED | {
    "log-softmax": (scores(on_logits(selected)), scores(reference.eager)),
    "cross-entropy": (on_logits(kernels.cross_entropy), test_cross_entropy.linear_formula),
    "grpo": (policy(on_logits(kernels.grpo_loss)), policy(on_logits(grpo_formula))),
}

every_loss = pytest.mark.parametrize("name", LOSSES)


@pytest.fixture(params=["triton", "torch"])
def path(request, monkeypatch):
    use_path(monkeypatch, request.param)
    if DEVICE == "cpu":  # the interpreter pays for each program
        monkeypatch.setitem(pytest.importorskip("patchkit.kernels.head.triton_tiles").RESCALE_LAUNCH, "ROWS", 2048)
    return request.param


@pytest.fixture
def torch_path_on_a_cpu(monkeypatch):
    if DEVICE == "cpu":
        use_path(monkeypatch, "torch")


def problem(shape=(2, 1), size=8, vocabulary=257, dtype=torch.float32, bias=True):
    """The last target is the last id."""
    torch.manual_seed(0)
    targets = torch.randint(vocabulary, shape).to(DEVICE)
    targets[-1, -1] = vocabulary - 1
    return head(shape, size, vocabulary, dtype) | {"targets": targets} | ({} if bias else {"bias": None})


def run(loss, inputs, upstream=1.0, train=LEAVES):
    return paired_support.run(lambda **x: {"loss": loss(**x)}, inputs, upstream, train)


def pair_by_pair(loss, inputs, upstream=1.0):
    """As `run`, in little memory. It needs no bias and no ignored targets."""
    pairs = len(inputs["targets"]) // 2
    total = {name: torch.zeros_like(inputs[name], dtype=torch.float64) for name in ("hidden", "weight")}
    for i in range(pairs):
        found = run(loss, inputs | {name: inputs[name][i::pairs] for name in ("hidden", "targets")}, upstream / pairs)
        total["hidden"][i::pairs] = found["hidden"]
        total["weight"] += found["weight"]
    return total


def errors(found, expected, targets):
    """Of the gradients, and apart from them of the weight's rows that are never a target."""
    rare = torch.ones(len(expected["weight"]), dtype=torch.bool, device=DEVICE).index_fill(0, targets.flatten(), False)
    pairs = [(found[name], expected[name]) for name in ("hidden", "weight")]
    return torch.tensor([error(*pair) for pair in [*pairs, (found["weight"][rare], expected["weight"][rare])]])


@every_loss
@pytest.mark.parametrize(
    ("path", "vocabulary"),
    [
        *itertools.product(["triton", "torch"], [1, 257]),
        *(("torch", size) for size in (50257, 129920)),
        *(pytest.param("triton", size, marks=pytest.mark.gpu) for size in (50257, 129920)),  # too slow to interpret
    ],
    indirect=["path"],
)
def test_any_vocabulary(name, vocabulary, path):
    inputs, (ours, eager) = problem(vocabulary=vocabulary), LOSSES[name]
    found, expected = run(ours, inputs), run(eager, doubled(inputs))
    # This one is a float32 sum over the whole vocabulary, which costs eager torch up to 4e-5 too.
    assert error(found["hidden"], expected.pop("hidden")) <= 1e-4
    assert_matches(found, expected)


@every_loss
def test_very_negative_logits_after_a_whole_block_of_minus_infinity(name, path):
    inputs, (ours, eager) = problem(), LOSSES[name]
    inputs |= {key: (inputs[key] * 4).round() / 4 for key in LEAVES}  # so that the shift rounds nothing
    expected = run(eager, doubled(inputs))
    banned = {"weight": torch.ones(2048, 8, device=DEVICE), "bias": torch.full((2048,), -torch.inf, device=DEVICE)}
    inputs |= {"bias": inputs["bias"] - 1e4, "targets": inputs["targets"] + 2048}
    found = run(ours, inputs | {key: torch.cat([x, inputs[key]]) for key, x in banned.items()})
    assert not any(found[key][:2048].any() for key in banned)
    assert_matches(found | {key: found[key][2048:] for key in banned}, expected)


@every_loss
def test_any_strides_and_any_scalar_again_and_again(name, path):
    inputs, (ours, eager) = problem((2, 2)), LOSSES[name]
    expected = run(eager, doubled(inputs))
    spread = {key: strided(x).requires_grad_(key in LEAVES) for key, x in inputs.items()}
    loss = ours(**spread).mul_(3)
    for scalar in 0.0, -2.0, 1.0:
        upstream = torch.tensor(scalar, device=DEVICE)
        found = torch.autograd.grad(loss, [spread[key] for key in LEAVES], upstream, retain_graph=True)
        assert_matches(dict(zip(LEAVES, found, strict=True)), {key: 3 * scalar * expected[key] for key in LEAVES})
        assert upstream == scalar
    assert all(torch.equal(spread[key], x) for key, x in inputs.items())


def unreduced_grpo(function):
    return policy(lambda **x: function(**x, reduce=False))


PER_TOKEN = {
    "head": lambda **x: kernels.linear_logprobs(**x).logprobs,
    "head-entropy": lambda **x: kernels.linear_logprobs(**x, entropy=True).entropy,
    "log-softmax": on_logits(lambda *x: kernels.selective_log_softmax(*x).logprobs),
    "entropy": on_logits(lambda *x: kernels.selective_log_softmax(*x, entropy=True).entropy),
    "cross-entropy": on_logits(lambda *x: kernels.cross_entropy(*x, reduction="none")),
    "linear-cross-entropy": lambda **x: kernels.linear_cross_entropy(**x, reduction="none"),
    "grpo": unreduced_grpo(on_logits(kernels.grpo_loss)),
    "linear-grpo": unreduced_grpo(kernels.linear_grpo_loss),
}


@pytest.mark.parametrize("name", PER_TOKEN)
def test_an_incoming_gradient_may_have_any_strides(name, path):
    inputs = problem((2, 2))
    leaves = [inputs[key].requires_grad_() for key in LEAVES]
    out, wide = PER_TOKEN[name](**inputs), torch.arange(8.0, device=DEVICE).sin().view(2, 4)
    before = wide.clone()
    for upstream in wide[:, 1::2], wide[:, :2].T, wide[1, 1].expand(2, 2):
        found = (torch.autograd.grad(out, leaves, x, retain_graph=True) for x in (upstream, upstream.contiguous()))
        assert all(map(torch.equal, *found))
    assert torch.equal(wide, before)


@pytest.mark.parametrize("spread", [False, True], ids=["contiguous", "past-2-to-the-31"])
@pytest.mark.parametrize("name", [name for name in LOSSES if name not in FUSED])
def test_logits_serve_another_loss_afterwards(name, spread, path, monkeypatch):
    inputs, (ours, eager), kept = problem((2, 2), dtype=torch.float16), LOSSES[name], []
    values = functional.linear(*map(inputs.get, LEAVES))
    logits = (far_apart(values) if spread else values.clone()).requires_grad_()
    exact = values.double().requires_grad_()
    for function, x in (ours, logits), (eager, exact):
        with monkeypatch.context() as patch:
            patch.setattr(functional, "linear", lambda *_, x=x: x)
            other = x.square().mean() / 8  # which saves the logits, and whose backward pass comes last
            kept += torch.autograd.grad(function(**inputs) + other + x[0].mean(), x)
    assert error(*kept) <= 1e-3
    assert torch.equal(logits, values)


@every_loss
def test_masked_rows(name, path):
    inputs, (ours, eager) = problem((4, 1)), LOSSES[name]
    inputs["targets"][1] = -100
    found = run(ours, inputs)
    assert_matches(found, run(eager, doubled(inputs)))
    assert not found["hidden"][1].any()
    inputs["targets"][:] = -100
    assert not any(x.any() for x in run(ours, inputs).values())


def sizes(small, real):
    return pytest.mark.parametrize(
        "size", [pytest.param(small, id="small"), pytest.param(real, id="real", marks=pytest.mark.gpu)]
    )


@every_loss
@sizes(((4, 16), 16, 1000), ((32, 256), 128, 151936))
def test_float16_under_a_scaler_is_as_good_as_eager_and_skips_an_overflow(name, size, torch_path_on_a_cpu):
    inputs, (ours, eager) = problem(*size, bias=False), LOSSES[name]
    # With few tokens, a scale that gives each the gradient that it would get among 8,192 at 65,536.
    scale = 8.0 * inputs["targets"].numel()

    def mixed(loss):
        return torch.autocast(DEVICE, torch.float16)(lambda hidden, **x: loss(hidden=hidden.half(), **x))

    def step(scale):
        leaves = {key: inputs[key].clone().requires_grad_() for key in ("hidden", "weight")}
        scaler, optimizer = torch.amp.GradScaler(DEVICE, scale), torch.optim.SGD(leaves.values(), lr=1.0)
        scaler.scale(mixed(ours)(**inputs | leaves)).backward()
        scaler.step(optimizer)
        scaler.update()
        moved = [not torch.equal(x, inputs[key]) for key, x in leaves.items()]
        return {key: x.grad * scale for key, x in leaves.items()}, (moved, scaler.get_scale() / scale)

    found, outcome = step(scale)
    assert outcome == ([True, True], 1)
    expected, stock = pair_by_pair(eager, doubled(inputs), scale), pair_by_pair(mixed(eager), inputs, scale)
    assert (errors(found, expected, inputs["targets"]) <= 1.5 * errors(stock, expected, inputs["targets"])).all()
    assert step(2.0**50)[1] == ([False, False], 0.5)


@pytest.mark.parametrize("name", FUSED)
@sizes(((8, 16), 16, 1000), ((8, 256), 128, 151936))
def test_the_error_in_bfloat16_does_not_grow_with_the_chunks(name, size, torch_path_on_a_cpu, monkeypatch):
    inputs, (ours, eager) = problem(*size, torch.bfloat16, bias=False), LOSSES[name]
    expected, targets, found = pair_by_pair(eager, doubled(inputs)), inputs["targets"], []
    for chunks in 1, 16, targets.numel() // 2:
        use_tiles_of(monkeypatch, targets.numel() // chunks)
        found.append(errors(run(ours, inputs), expected, targets))
    assert (found[0] <= 1.5 * errors(pair_by_pair(eager, inputs), expected, targets)).all()
    assert (torch.stack(found) <= 1.1 * found[0]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("shape", [(56, 256)], ids=str)
def test_logits_past_two_to_the_31(name, shape):
    """The losses on logits that already exist have tests of their own."""
    inputs, (ours, eager) = problem(shape, 128, 151936, torch.bfloat16, bias=False), LOSSES[name]
    found, expected = run(ours, inputs), pair_by_pair(eager, doubled(inputs))
    assert error(found["hidden"][-1, -4:], expected["hidden"][-1, -4:]) <= 5e-2
    assert (errors(found, expected, inputs["targets"]) <= 5e-2).all()
