"""`summed_divergence`: any torch function of two models' logits, a chunk at a time."""

import pytest
import torch
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from patchkit.kernels.head import products
from patchkit.kernels.losses import paired
from patchkit.kernels.losses.paired import summed_divergence
from patchkit.kernels.losses.projection import Projection
from tests.kernels.reference import DEVICE, error, problem


def projections(tokens=13, vocabulary=300, dtype=torch.float32, sizes=(24, 40), bias=True):
    student, teacher = (problem(tokens or 1, size, vocabulary, dtype, bias) for size in sizes)
    return (
        Projection(student["hidden"][:tokens], student["weight"], student["bias"], 0.7, 6.0),
        Projection(teacher["hidden"][:tokens], teacher["weight"], teacher["bias"], 1.3),
    )


def weighted_kl(weights):
    def function(student, teacher, rows):
        log_p, log_q = student.log_softmax(-1), teacher.log_softmax(-1)
        return ((log_q.exp() * (log_q - log_p)).sum(-1) * weights[rows]).sum()

    return function


KL = weighted_kl(torch.linspace(-1, 2, 13, device=DEVICE))


def eager(function, student, teacher, dtype=torch.float32):
    def logits(hidden, weight, bias, scale, cap):
        z = linear(hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)).to(dtype) * scale
        return z if cap is None else cap * (z / cap).tanh()

    return function(logits(*student[:5]), logits(*teacher[:5]), slice(None))


def exact(*arguments):
    return eager(*arguments, torch.float64)


def run(loop, function, student, teacher, upstream=1.0, train=("hidden", "weight", "bias")):
    leaves = {name: getattr(student, name).detach() for name in train if getattr(student, name) is not None}
    leaves = {name: (x.double() if loop is exact else x).requires_grad_() for name, x in leaves.items()}
    loss = loop(function, student._replace(**leaves), teacher)
    return loss.detach(), *torch.autograd.grad(loss * upstream, list(leaves.values()))


def assert_exact(*arguments, tolerance=1e-5, **options):
    found, expected = (run(loop, *arguments, **options) for loop in (summed_divergence, exact))
    assert found[0].dtype == torch.float32
    assert max(map(error, found, expected)) <= tolerance
    assert all(x.isfinite().all() for x in found)


@pytest.fixture
def small_slices(small_tiles, monkeypatch):
    monkeypatch.setattr(products, "TILE_BYTES", dict.fromkeys(products.TILE_BYTES, 6000))
    monkeypatch.setattr(paired, "SLICE_BYTES", 3 * 4 * 300)


@pytest.mark.parametrize("train", [("hidden", "weight", "bias"), ("hidden",), ("weight",), ("bias",)])
@pytest.mark.parametrize("upstream", [1.0, 0.0, -2.0])
def test_matches_float64(small_slices, train, upstream):
    assert_exact(KL, *projections(), upstream, train)


def test_one_chunk():
    assert_exact(KL, *projections(bias=False))


def test_each_row_is_seen_once_in_float32(small_slices):
    seen = []

    def function(student, teacher, rows):
        assert student.dtype == teacher.dtype == torch.float32
        assert not torch.is_autocast_enabled(DEVICE)
        assert len(student) == len(teacher) == rows.stop - rows.start <= 3
        seen.extend(range(rows.start, rows.stop))
        return KL(student, teacher, rows)

    with torch.autocast(DEVICE, torch.bfloat16):
        found = run(summed_divergence, function, *projections())
    assert seen == list(range(13))
    assert all(x.dtype == torch.float32 for x in found)
    assert 1e-4 < max(map(error, found, run(exact, KL, *projections()))) < 2e-2


@pytest.mark.parametrize("exponents", [(-12, -8), (-8, -12), (5, 7)])
def test_float16_needs_no_loss_scale(small_slices, exponents):
    function = weighted_kl(torch.logspace(*exponents, 13, device=DEVICE))
    best_scale = 1000 / 10 ** max(exponents)
    models = [x._replace(bias=x.bias * 0) for x in projections()]  # so that eager's logits round as ours do
    with torch.autocast(DEVICE, torch.float16):
        scaled = [run(loop, function, *models, best_scale) for loop in (eager, exact)]
        assert_exact(function, *models, tolerance=1.1 * max(map(error, *scaled)))


def test_an_infinite_upstream_reaches_the_scaler():
    _, *gradients = run(summed_divergence, KL, *projections(dtype=torch.float16), torch.inf)
    assert not any(gradient.isfinite().any() for gradient in gradients)


def test_no_gradient_work_under_no_grad(monkeypatch):
    student, teacher = projections()
    student.weight.requires_grad_()
    monkeypatch.setattr(products, "accumulate", None)
    monkeypatch.setattr(torch.autograd, "grad", None)
    with torch.no_grad():
        assert error(summed_divergence(KL, student, teacher), exact(KL, student, teacher)) < 1e-5


def test_no_tokens():
    loss, *gradients = run(summed_divergence, None, *projections(tokens=0))
    assert loss == 0
    assert [(x.shape, x.count_nonzero()) for x in gradients] == [((0, 24), 0), ((300, 24), 0), ((300,), 0)]


def test_backward_twice_and_the_teacher_gets_nothing():
    student, teacher = projections()
    for x in student.hidden, *teacher[:3]:
        x.requires_grad_()
    loss = summed_divergence(KL, student, teacher)
    loss.backward(retain_graph=True)
    once = student.hidden.grad.clone()
    loss.backward()
    assert torch.equal(student.hidden.grad, 2 * once)
    assert all(x.grad is None for x in teacher[:3])


def test_inside_a_checkpoint():
    def checkpointed(*arguments):
        return checkpoint(lambda: summed_divergence(*arguments), use_reentrant=False)

    assert max(map(error, run(checkpointed, KL, *projections()), run(exact, KL, *projections()))) < 1e-5


def test_second_derivatives_raise():
    student, teacher = projections()
    loss = summed_divergence(KL, student._replace(hidden=student.hidden.requires_grad_()), teacher)
    (gradient,) = torch.autograd.grad(loss, student.hidden, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.square().sum().backward()


def test_token_counts_must_agree():
    with pytest.raises(ValueError, match="student has 13 tokens, but the teacher has 5"):
        summed_divergence(KL, projections()[0], projections(5)[1])


@pytest.mark.gpu
def test_trl_divergence_at_a_real_size_is_small_and_never_waits():
    from trl.experimental.gkd import GKDTrainer

    def function(student, teacher, _):
        return GKDTrainer.generalized_jsd_loss(student, teacher, reduction="sum")

    student, teacher = (Projection(*x[:2]) for x in projections(2500, 151936, torch.bfloat16, (256, 128), bias=False))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = run(summed_divergence, function, student, teacher)
    tiles, sums = 2 * 2048 * 151936 * 2, 4 * (student.hidden.numel() + student.weight.numel())
    assert torch.cuda.max_memory_allocated() - before - tiles - sums < 1.5 * 2**30
    assert max(map(error, found, run(eager, function, student, teacher))) < 2e-2

    function = weighted_kl(torch.ones(2500, device=DEVICE))
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast(DEVICE, torch.float16):
            run(summed_divergence, function, student, teacher)
    finally:
        torch.cuda.set_sync_debug_mode("default")
