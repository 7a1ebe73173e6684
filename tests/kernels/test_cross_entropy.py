"""Cross-entropy, on logits and fused with the linear layer, against torch's in float64."""

import pytest
import torch
from torch.nn import functional

from patchkit.kernels import (
    CrossEntropyLoss,
    LinearCrossEntropyLoss,
    cross_entropy,
    linear_cross_entropy,
)
from patchkit.kernels.head import products

from .reference import DEVICE, assert_close, error, problem

HEAD = ("hidden", "weight", "bias")
both_backends = pytest.mark.usefixtures("row_backend")


def cases(vocabulary=300):
    weights = torch.rand(2 * vocabulary, generator=torch.Generator().manual_seed(1)).to(DEVICE)[::2] * 5
    single = {
        "smoothing": {"label_smoothing": 0.1},
        "weights": {"class_weight": weights},
        "z-loss": {"z_loss": 0.01},
        "softcap": {"softcap": 4.0},
    }
    return {"plain": {}} | single | {"all": {name: x for case in single.values() for name, x in case.items()}}


def formula(logits, targets, *, reduction="mean", class_weight=None, z_loss=0.0, softcap=None, **options):
    z = logits.to(torch.promote_types(logits.dtype, torch.float32))
    z = z if softcap is None else softcap * (z / softcap).tanh()
    weight, kept = (
        None if class_weight is None else class_weight.to(z.dtype),
        targets != options.get("ignore_index", -100),
    )
    options.pop("inplace", None)
    loss = functional.cross_entropy(z.flatten(0, -2), targets.flatten().long(), weight, reduction=reduction, **options)
    penalty = z_loss * z.logsumexp(-1).square() * kept
    if reduction == "none":
        return loss.view_as(targets) + penalty
    return loss + penalty.sum() / (kept.sum() if reduction == "mean" else 1)


def linear_formula(hidden, weight, targets, bias, logit_scale=1.0, **options):
    return formula(functional.linear(hidden, weight, bias) * logit_scale, targets, **options)


def inputs(tokens=6, **options):
    head = problem(tokens, bias=True, **options)
    head["targets"][2] = -100
    return head, {"logits": functional.linear(*map(head.get, HEAD)), "targets": head["targets"]}


def run(function, tensors, train=("logits", *HEAD), scale=1.0, dtype=None, **options):
    """The loss and its gradients, by name. An unreduced loss gets a gradient for each token, the first of them 0."""
    tensors = {name: x.detach().to(dtype) if x.is_floating_point() else x for name, x in tensors.items()}
    leaves = {name: x.requires_grad_() for name, x in tensors.items() if name in train}
    loss = function(**tensors, **options)
    upstream = torch.arange(loss.numel(), device=DEVICE).sin().view_as(loss) if loss.ndim else 1
    gradients = torch.autograd.grad((loss * upstream * scale).sum(), list(leaves.values()))
    return {"loss": loss.detach()} | dict(zip(leaves, gradients, strict=True))


def check(tensors, tolerance=1e-5, **options):
    ours, theirs = (cross_entropy, formula) if "logits" in tensors else (linear_cross_entropy, linear_formula)
    expected = run(theirs, tensors, dtype=torch.float64, **options)
    actual = run(ours, tensors, **options)
    assert actual["loss"].dtype == torch.float32
    assert_close(actual, expected, tolerance)
    return actual


@both_backends
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("case", cases())
def test_logits_match_float64(case, reduction, small_tiles):
    check(inputs()[1], reduction=reduction, scale=-2.0, **cases()[case])


@pytest.mark.parametrize("route", ["frozen", "mean", "sum", "none"])
@pytest.mark.parametrize("case", cases())
def test_the_fused_head_matches_float64(case, route, small_tiles, recomputations, torch_path):
    options = {"reduction": "none", "train": ["hidden"]} if route == "frozen" else {"reduction": route}
    check(inputs(13)[0], scale=-2.0, **options | cases()[case])
    assert len(recomputations) == (route == "none")


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("case", ["smoothing", "weights", "all"])
def test_the_fused_head_in_small_tiles(case, reduction, backend, small_tiles):
    check(inputs()[0], reduction=reduction, logit_scale=-1.3, **cases()[case])


@both_backends
@pytest.mark.parametrize("vocabulary", [1, 4096, 4099])
def test_any_vocabulary(vocabulary):
    for tensors in inputs(4, vocabulary=vocabulary):
        check(tensors, **cases(vocabulary)["all"] | {"label_smoothing": 1.0 if vocabulary == 4096 else 0.0})


@both_backends
def test_another_ignore_index():
    for tensors in inputs():
        check(tensors | {"targets": tensors["targets"].clamp(min=0)}, ignore_index=0, **cases()["all"])


@both_backends
def test_smoothing_is_precise_on_shifted_logits():
    tensors = inputs()[1]
    check(tensors | {"logits": (tensors["logits"] * 4).round() / 4 - 1e4}, label_smoothing=0.5)


@both_backends
@pytest.mark.parametrize("inplace", [False, True])
def test_shifted_logits_are_overwritten_only_on_request(inplace):
    tensors = inputs(8)[1]
    logits, targets = tensors["logits"].view(2, 4, -1), tensors["targets"].int().view(2, 4)
    expected = logits.clone()
    shifted = {"logits": logits[:, :-1], "targets": targets[:, 1:]}
    gradient = check(shifted, reduction="none", inplace=inplace, **cases()["all"])["logits"]
    if inplace:
        expected[:, :-1] = gradient
    assert torch.equal(logits, expected)


@both_backends
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("case", ["plain", "all"])
def test_with_every_target_ignored_the_loss_is_zero(case, reduction):
    for function, tensors in zip((linear_cross_entropy, cross_entropy), inputs(), strict=True):
        tensors["targets"][:] = -100
        next(iter(tensors.values()))[:] = torch.nan
        assert not any(x.any() for x in run(function, tensors, reduction=reduction, **cases()[case]).values())


@both_backends
def test_targets_that_all_weigh_nothing_give_zero():
    assert not any(x.any() for x in run(cross_entropy, inputs()[1], class_weight=torch.zeros(300).to(DEVICE)).values())


@both_backends
def test_backward_twice_after_scaling_the_loss_in_place():
    for function, tensors in zip((linear_cross_entropy, cross_entropy), inputs(), strict=True):
        expected = run(function, tensors, scale=3.0, **cases()["all"])
        leaves = {name: x.requires_grad_() for name, x in tensors.items() if name != "targets"}
        loss = function(**tensors, **cases()["all"]).mul_(3)
        assert not any(x.any() for x in torch.autograd.grad(loss * 0, list(leaves.values()), retain_graph=True))
        assert_close(dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True)), expected)


@both_backends
@pytest.mark.parametrize(("largest_weight", "z_loss"), [(1e-3, 0.0), (1e3, 0.0), (1.0, 10.0)])
def test_float16_holds_the_gradient_whatever_the_weights(largest_weight, z_loss):
    options = cases()["all"] | {"z_loss": z_loss, "softcap": None, "reduction": "sum"}
    options["class_weight"] = options["class_weight"] * largest_weight
    for tensors in inputs(dtype=torch.float16):
        check(tensors, 5e-3, scale=1 / largest_weight, **options)


@both_backends
def test_an_overflowed_loss_scale_reaches_the_gradients():
    for function, tensors in zip((linear_cross_entropy, cross_entropy), inputs(dtype=torch.float16), strict=True):
        assert not run(function, tensors, scale=torch.inf)[next(iter(tensors))].isfinite().all()


@both_backends
def test_an_unchecked_id_outside_the_vocabulary_gives_nan():
    tensors = inputs()[1]
    tensors["targets"][:2] = torch.tensor([-1, 300])
    losses = cross_entropy(**tensors, reduction="none", check_targets=False, **cases()["all"])
    assert losses.isnan().tolist() == [True, True, False, False, False, False]


@both_backends
def test_the_modules_hold_options_that_a_call_may_override():
    pairs = (LinearCrossEntropyLoss, linear_cross_entropy), (CrossEntropyLoss, cross_entropy)
    options = cases()["all"]
    for (module, function), tensors in zip(pairs, inputs(), strict=True):
        criterion = module(**options | {"class_weight": options["class_weight"].cpu()}, reduction="sum").to(DEVICE)
        assert criterion.class_weight.device.type == DEVICE
        assert torch.equal(criterion(*tensors.values(), reduction="mean"), function(**tensors, **options))
        with pytest.raises(TypeError, match=r"unknown option weight; the options are .*class_weight"):
            module(weight=None)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["plain", "all"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_real_vocabulary_under_a_loss_scale_is_as_good_as_eager(dtype, case, monkeypatch):
    monkeypatch.setitem(products.TILE_BYTES, "triton", 128 * 151936 * 2)
    options = cases(151936)[case] | {"scale": 65536.0 / 4}
    pairs = (linear_cross_entropy, linear_formula), (cross_entropy, formula)
    for (ours, eager), tensors in zip(pairs, inputs(2048, size=256, vocabulary=151936, dtype=dtype), strict=True):
        actual, baseline = run(ours, tensors, **options), run(eager, tensors, **options)
        expected = run(eager, tensors, dtype=torch.float64, **options)
        assert error(actual.pop("loss"), expected["loss"]) <= 1e-4
        for name, value in actual.items():
            assert error(value, expected[name]) <= 1.5 * error(baseline[name], expected[name]), name


@pytest.mark.gpu
def test_logits_past_two_to_the_31():
    logits = torch.randn(14200, 151936, dtype=torch.bfloat16, device=DEVICE)
    tensors = {"logits": logits, "targets": torch.randint(151936, (14200,), device=DEVICE)}
    options = cases(151936)["all"] | {"reduction": "sum"}
    expected = run(formula, {name: x[-4:] for name, x in tensors.items()}, dtype=torch.float64, **options)
    assert error(run(cross_entropy, tensors, inplace=True, **options)["logits"][-4:], expected["logits"]) <= 4e-3


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"reduction": "batchmean"}, ValueError, "one of mean, sum, none"),
        ({"smoothing": 0.1}, TypeError, "unknown option smoothing; the options are .*label_smoothing"),
        ({"label_smoothing": 1.1}, ValueError, r"label_smoothing must be in \[0, 1\]"),
        ({"z_loss": -1}, ValueError, "z_loss must be at least 0"),
        ({"softcap": 0}, ValueError, "softcap must be finite and positive"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an int"),
        ({"class_weight": torch.ones(4)}, ValueError, r"class_weight must have shape \[5\]"),
        ({"class_weight": [1.0] * 5}, TypeError, "class_weight must be a tensor"),
        ({"targets": torch.zeros(2).long()}, ValueError, r"targets must have shape \[3\]"),
        ({"targets": torch.zeros(3, 5)}, TypeError, "one of torch.int64, torch.int32"),
        ({"targets": torch.tensor([0, 5, -100])}, ValueError, r"in \[0, 5\) or equal ignore_index=-100, but 1"),
    ],
)
def test_bad_arguments(change, kind, message, linear):
    first = [torch.ones(3, 4), torch.ones(5, 4)] if linear else [torch.ones(3, 5)]
    with pytest.raises(kind, match=message):
        (linear_cross_entropy if linear else cross_entropy)(*first, **{"targets": torch.zeros(3).long()} | change)
