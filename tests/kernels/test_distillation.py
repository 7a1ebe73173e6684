"""The distillation loss against a float64 formula and against TRL's two."""

import pytest
import torch
from torch.nn.functional import cross_entropy

from patchkit.kernels.losses import divergence
from patchkit.kernels.losses.distillation import linear_distillation_loss
from patchkit.kernels.losses.modules import LinearDistillationLoss
from patchkit.kernels.losses.projection import Projection
from tests.kernels.paired_support import (
    LEAVES,
    assert_matches,
    count_products,
    doubled,
    head,
    logits_of,
    run,
    strided,
    use_path,
    use_tiles_of,
)
from tests.kernels.reference import DEVICE, error, far_apart

BETAS = [0, 0.3, 0.5, 0.8, 1]
EVERYTHING = {"temperature": 1.7, "soft_weight": 0.6, "hard_weight": 0.3, "logit_scale": 0.8, "softcap": 6.0}
EVERYTHING |= {"teacher_logit_scale": 1.2, "teacher_softcap": 9.0}


def problem(shape=(2, 3), vocabularies=(300, 300), sizes=(24, 40), dtype=torch.float32, bias=True):
    torch.manual_seed(0)
    targets = torch.randint(vocabularies[0], shape).to(DEVICE)
    targets[0, 0], targets[-1, -1] = -100, vocabularies[0] - 1
    inputs = head(shape, sizes[0], vocabularies[0], dtype) | head(shape, sizes[1], vocabularies[1], dtype, "teacher_")
    return inputs | {"targets": targets} | ({} if bias else {"bias": None, "teacher_bias": None})


def both_logits(x):
    student = logits_of(x["hidden"], x["weight"], x["bias"], x.get("logit_scale", 1), x.get("softcap"))
    transform = x.get("teacher_logit_scale", 1), x.get("teacher_softcap")
    return student, logits_of(x["teacher_hidden"], x["teacher_weight"], x["teacher_bias"], *transform)


def formula(targets, beta=0.5, temperature=1, soft_weight=1, hard_weight=0, reduction="mean", **rest):
    kept = targets != -100
    student, teacher = (z[kept] for z in both_logits(rest))
    shared = min(student.shape[1], teacher.shape[1])
    log_q, log_p = ((z[:, :shared] / temperature).log_softmax(-1) for z in (student, teacher))

    def kl(log_a, log_b):
        return (log_a.exp() * (log_a - log_b)).sum()

    if beta in (0, 1):
        soft = kl(log_q, log_p) if beta else kl(log_p, log_q)
    else:
        log_m = (beta * log_p.exp() + (1 - beta) * log_q.exp()).log()
        soft = beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
    found = {"loss": soft_weight * soft, "divergence": soft, "entropy": -(log_q.exp() * log_q).sum()}
    if hard_weight:
        found["cross_entropy"] = cross_entropy(student, targets[kept], reduction="sum")
        found["loss"] = found["loss"] + hard_weight * found["cross_entropy"]
    return {name: x / (kept.sum() if reduction == "mean" else 1) for name, x in found.items()}


def assert_exact(inputs, *arguments, tolerance=2e-5, **options):
    found = run(linear_distillation_loss, inputs, *arguments, **options)
    assert_matches(found, run(formula, doubled(inputs), *arguments, **options), tolerance)
    return found


def assert_as_good_as_eager(inputs, upstream=1.0, **options):
    expected = run(formula, doubled(inputs), upstream, **options)
    found, eager = (run(function, inputs, upstream, **options) for function in (linear_distillation_loss, formula))
    for name, value in expected.items():
        assert error(found[name], value) <= 1.5 * error(eager[name], value) + 1e-5, name


@pytest.fixture(params=["triton", "torch"])
def path(request, monkeypatch):
    use_path(monkeypatch, request.param)
    if request.param == "triton":
        monkeypatch.setattr(divergence, "terms_of", None)


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["plain", "everything"])
def test_matches_float64(path, beta, options):
    assert_exact(problem(bias=bool(options)), beta=beta, **options)


@pytest.mark.parametrize("option", [*EVERYTHING.items(), ("reduction", "sum"), ("logit_scale", -0.5)], ids=str)
def test_each_option_alone(path, option):
    inputs = problem((1, 3))
    moved = assert_exact(inputs, **dict([option]))
    assert error(moved["hidden"], run(formula, inputs)["hidden"]) > 0.01


@pytest.mark.parametrize("vocabularies", [(250, 330), (330, 250), (2100, 2100), (2100, 1000), (2, 70)], ids=str)
@pytest.mark.parametrize("beta", [0, 0.5])
def test_compares_over_the_shared_vocabulary(path, vocabularies, beta):
    assert_exact(problem((1, 3), vocabularies), beta=beta, hard_weight=0.5)


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.parametrize("options", [{}, {"temperature": 2.0}, {"reduction": "sum"}], ids=str)
def test_matches_gkd(torch_path, beta, options):
    gkd = pytest.importorskip("trl.experimental.gkd")

    def trl(targets, temperature=1.0, reduction="batchmean", **x):
        return {"loss": gkd.GKDTrainer.generalized_jsd_loss(*both_logits(x), targets, beta, temperature, reduction)}

    assert_matches(run(linear_distillation_loss, problem(), beta=beta, **options), run(trl, problem(), **options))


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize(
    ("ours", "theirs", "value"),
    [
        ("temperature", "temperature", 0.7),
        ("logit_scale", "student_logit_scale", 0.5),
        ("softcap", "student_final_logit_softcapping", 4.0),
        ("teacher_logit_scale", "teacher_logit_scale", 0.5),
        ("teacher_softcap", "teacher_final_logit_softcapping", 4.0),
    ],
)
def test_matches_the_distillation_trainer(torch_path, beta, ours, theirs, value):
    trainer = pytest.importorskip("trl.trainer.distillation_trainer")

    def trl(hidden, weight, bias, teacher_hidden, teacher_weight, teacher_bias, targets):
        tensors = hidden, teacher_hidden, weight, teacher_weight, targets != -100
        loss, entropy, tokens = trainer._chunked_divergence_loss(
            *tensors, beta, None, bias, teacher_bias, **{theirs: value}
        )
        return {"loss": loss, "entropy": entropy / tokens}

    assert_matches(run(linear_distillation_loss, problem(), beta=beta, **{ours: value}), run(trl, problem()))


def alike(nudge):
    """A teacher that differs from the student by its bias. The products are exact in float32."""
    inputs = problem((1, 3))
    inputs |= {name: (inputs[name] * 8).round() / 8 for name in LEAVES}
    noise = (torch.randn(300).to(DEVICE) * 4).round() / 4
    inputs |= {f"teacher_{name}": inputs[name] for name in LEAVES}
    return inputs | {"teacher_bias": inputs["bias"] + nudge * noise}


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_a_student_equal_to_its_teacher_has_no_loss(path, beta):
    found = run(linear_distillation_loss, alike(0), beta=beta, temperature=0.7)
    assert found["loss"] == 0
    assert max(found[name].abs().max() for name in LEAVES) < 1e-7


@pytest.mark.parametrize("beta", [0, 1e-4, 0.5, 1 - 1e-4, 1])
def test_stays_precise_near_the_teacher(path, beta):
    assert_exact(alike(2**-9), beta=beta, tolerance=2e-3)


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_stays_precise_when_both_are_certain(path, beta):
    inputs = alike(1)
    inputs["targets"][0, 1:] = 7
    for name in "bias", "teacher_bias":
        inputs[name] = inputs[name] + 32 * (torch.arange(300, device=DEVICE) == 7)
    assert assert_exact(inputs, beta=beta, hard_weight=1.0, tolerance=1e-4)["loss"] < 1e-8


@pytest.mark.parametrize("beta", [0, 0.3, 0.8, 1])
def test_extreme_logits(path, beta):
    inputs = problem((1, 3))
    assert_exact(inputs, beta=beta, logit_scale=12.0, teacher_logit_scale=9.0, hard_weight=0.1, tolerance=2e-4)

    banned = inputs | {name: inputs[name].clone() for name in ("bias", "teacher_bias")}
    banned["bias"][200:] = banned["teacher_bias"][200:] = -torch.inf
    without = {name: x[:200] if name.endswith(("weight", "bias")) else x for name, x in inputs.items()}
    expected = run(formula, doubled(without), train=["hidden"], beta=beta)
    assert_matches(run(linear_distillation_loss, banned, beta=beta), expected)


@pytest.mark.parametrize("name", ["hidden", "teacher_hidden"])
def test_a_nan_is_not_hidden(path, name):
    inputs = problem((1, 2))
    inputs[name][0, 1, 0] = torch.nan
    assert run(linear_distillation_loss, inputs)["loss"].isnan()


@pytest.mark.parametrize(("rows", "upstream"), [(1, -2.0), (2, 65536.0), (4, 0.0)])
def test_any_chunk_size_and_upstream(path, monkeypatch, rows, upstream):
    use_tiles_of(monkeypatch, rows)
    assert_exact(problem(), upstream, hard_weight=0.5)


@pytest.mark.parametrize(("train", "products"), [(LEAVES, 4), (["hidden"], 3), (["weight"], 3), (["bias"], 2), ([], 2)])
def test_does_only_the_products_that_are_needed(path, monkeypatch, train, products):
    tokens = count_products(monkeypatch)
    assert_exact(problem((1, 3)), 1.0, train)
    assert sum(tokens) == 2 * products


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("beta", [0.5, 1])
def test_sixteen_bits(path, monkeypatch, dtype, beta):
    use_tiles_of(monkeypatch, 2)
    assert_as_good_as_eager(problem(dtype=dtype, bias=False), 1024.0, beta=beta, hard_weight=0.5)


@pytest.mark.parametrize("options", [{"soft_weight": 1e-8}, {"beta": 1, "teacher_logit_scale": 64.0}], ids=str)
def test_float16_neither_underflows_nor_overflows(path, monkeypatch, options):
    use_tiles_of(monkeypatch, 2)
    with torch.autocast(DEVICE, torch.float16):
        assert_exact(problem(), tolerance=5e-3, **options)


def test_any_strides_and_inputs_untouched(path):
    inputs = {name: strided(x) for name, x in problem((2, 2)).items()}
    inputs["targets"] = inputs["targets"].abs()  # so that nothing is copied to drop a row
    before = {name: x.clone() for name, x in inputs.items()}
    assert_exact(inputs, hard_weight=0.5)
    assert all(torch.equal(inputs[name], x) for name, x in before.items())


def test_tile_offsets_past_two_to_the_31():
    compare = pytest.importorskip("patchkit.kernels.losses.divergence_triton").compare
    torch.manual_seed(0)
    tiles, targets = torch.randn(2, 3, 320, device=DEVICE).bfloat16(), torch.tensor([0, 5, 319], device=DEVICE)
    model, mixture, results = Projection(None, None), divergence.Mixture(0.5, 1.0, 1.0, 0.5), []
    for student, teacher in map(far_apart, tiles), tiles:
        terms = torch.empty(3, 3, device=DEVICE)
        compare(student, teacher, model, model, targets, mixture, terms, training=True)
        results.append((terms, student))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("tokens", [3, 0])
def test_fully_masked(path, tokens):
    inputs = {name: x[:, :tokens] if name.endswith(("hidden", "targets")) else x for name, x in problem().items()}
    inputs["targets"] = torch.full_like(inputs["targets"], 5, dtype=torch.int32)
    found = run(linear_distillation_loss, inputs, hard_weight=1.0, ignore_index=5)
    assert len(found) == 7
    assert not any(x.any() for x in found.values())


def test_module_backward_twice_and_no_teacher_gradient(torch_path):
    inputs = {name: x.requires_grad_(x.is_floating_point()) for name, x in problem().items()}
    module = LinearDistillationLoss(beta=0.3, **EVERYTHING)
    output = module(**inputs)
    assert [x.requires_grad for x in output] == [True, False, False, False]
    output.loss.mul_(3).backward(retain_graph=True)
    output.loss.backward()
    expected = run(formula, doubled(inputs), 6.0, beta=0.3, **EVERYTHING)
    assert_matches({name: inputs[name].grad for name in LEAVES}, {name: expected[name] for name in LEAVES})
    assert all(inputs[f"teacher_{name}"].grad is None for name in LEAVES)
    assert "beta=0.3" in repr(module)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("beta", 1.5, r"beta must be in \[0, 1\], but is 1.5"),
        ("temperature", 0, "temperature must be finite and positive"),
        ("hard_weight", "1", "hard_weight must be a Python number"),
        ("teacher_softcap", -1, "teacher_softcap must be finite and positive"),
        ("reduction", "none", "reduction must be one of mean, sum, but is 'none'"),
        ("teacher_hidden", lambda x: x[:, :2], r"teacher_hidden must have shape \[2, 3, 40\], but has \[2, 2, 40\]"),
        ("teacher_hidden", None, "teacher_hidden must be a tensor"),
        ("teacher_weight", lambda x: x[0], r"teacher_weight must be \[vocabulary, hidden size\]"),
        ("teacher_weight", lambda x: x.half(), "teacher_weight is torch.float16 but teacher_hidden is torch.float32"),
        ("teacher_bias", lambda x: x[:5], r"teacher_bias must have shape \[300\]"),
        ("weight", lambda x: x.half(), "weight is torch.float16 but hidden is torch.float32"),
        ("targets", lambda x: x + 1000, r"targets must be in \[0, 300\) or equal ignore_index=-100"),
    ],
)
def test_bad_arguments(name, change, message):
    inputs = problem()
    with pytest.raises((TypeError, ValueError), match=message):
        linear_distillation_loss(**inputs | {name: change(inputs[name]) if callable(change) else change})


def test_unknown_option():
    with pytest.raises(TypeError, match=r"unknown option alpha; the options are .*beta, temperature, soft_weight"):
        LinearDistillationLoss(alpha=1)


@pytest.mark.gpu
@pytest.mark.parametrize("beta", [0, 0.5, 1])
@pytest.mark.parametrize(("dtype", "upstream"), [(torch.bfloat16, 1.0), (torch.float16, 65536.0)])
def test_a_real_vocabulary(monkeypatch, beta, dtype, upstream):
    use_tiles_of(monkeypatch, 512)
    inputs = problem((2, 550), (151936, 152064), (256, 128), dtype, bias=False)
    assert_as_good_as_eager(inputs, upstream, beta=beta, hard_weight=0.1)


@pytest.mark.gpu
def test_memory_is_two_tiles_and_an_overflow_reaches_the_scaler():
    inputs = problem((16, 1024), (151936, 151936), (128, 128), torch.float16, bias=False)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = run(linear_distillation_loss, inputs, 2.0**40)
    assert torch.cuda.max_memory_allocated() - before < 1.4 * 2**30
    assert found["loss"].isfinite()
    assert found["weight"].isinf().any()
