"""The preference losses against float64 formulas, and against the methods of TRL's trainers."""

import functools
import math
from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import sigmoid
from torch.nn.functional import pad

from patchkit.kernels.losses import modules, preference, preference_formulas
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
from tests.kernels.reference import DEVICE, eager, error

OURS = {kind: getattr(preference, f"linear_{kind}_loss") for kind in ("dpo", "cpo", "simpo", "orpo", "kto")}
SPANS = [(1, 7), (2, 4), (3, 8), (1, 3), (2, 8), (3, 7)]  # of each completion; three pairs of 8, 8 and 9 tokens


def problem(kind, spans=SPANS, length=8, size=24, vocabulary=300, dtype=torch.float32, bias=True):
    torch.manual_seed(0)
    inputs = head((len(spans), length), size, vocabulary, dtype) | ({} if bias else {"bias": None})
    ids = torch.randint(vocabulary, (len(spans), length)).to(DEVICE)
    starts, stops = torch.tensor(spans, device=DEVICE).T[..., None]
    positions = torch.arange(length, device=DEVICE)
    with_prompt = ids.masked_fill(positions >= stops, -100)
    inputs["targets"] = with_prompt.masked_fill(positions < starts, -100)
    if kind == "orpo":
        inputs["nll_targets"] = with_prompt
    if kind in ("dpo", "kto"):
        inputs |= {f"ref_{name}": inputs[name] for name in LEAVES}
        inputs["ref_hidden"] = inputs["hidden"] + 0.2 * torch.randn(inputs["hidden"].shape).to(inputs["hidden"])
    if kind == "kto":
        inputs["desirable"] = torch.arange(len(spans), device=DEVICE) % 3 > 0
        inputs["kl"] = torch.tensor([3.0, -1.0], device=DEVICE)
    return inputs


def scores(x, prefix="", targets="targets"):
    transform = {name: x[name] for name in ("logit_scale", "softcap") if name in x}
    return eager(x[prefix + "hidden"], x[prefix + "weight"], x[targets], x[prefix + "bias"], **transform)


def mean_nll(x, targets="targets"):
    return -scores(x, targets=targets).logprobs.chunk(2)[0].sum() / (x[targets].chunk(2)[0] != -100).sum()


def smoothed(margin, epsilon=0):
    return -(1 - epsilon) * sigmoid(margin).log() - epsilon * sigmoid(-margin).log()


def dpo_formula(beta=0.1, loss_type="sigmoid", loss_weights=None, label_smoothing=0, discopop_tau=0.05, **x):
    policy, counts, e = scores(x), (x["targets"] != -100).sum(1), label_smoothing
    weights = torch.ones_like(policy.logprobs)
    for row in range(len(counts)) if "ld_alpha" in x else ():
        partner = counts[(row + len(counts) // 2) % len(counts)]
        weights[row, (x["targets"][row] != -100).nonzero()[partner:, 0]] = x["ld_alpha"]
    (pc, pr), (qc, qr) = ((y.logprobs * weights).sum(1).chunk(2) for y in (policy, scores(x, "ref_")))
    c, r, power = pc - qc, pr - qr, x.get("f_alpha_divergence_coef", 0.5) - 1
    f = {
        "reverse_kl": lambda t: t,
        "forward_kl": lambda t: 1 - 1 / t.exp(),
        "js_divergence": lambda t: (2 * t.exp() / (t.exp() + 1)).log(),
        "alpha_divergence": lambda t: (t.exp() ** power - 1) / power if power else t,
    }[x.get("f_divergence_type", "reverse_kl")]
    m, per_token = beta * (f(c) - f(r)), f(c) / counts.chunk(2)[0] - f(r) / counts.chunk(2)[1]
    gate, a = sigmoid(m / discopop_tau), e / (1 - e)
    losses = {
        "sigmoid": lambda: smoothed(m),
        "sigmoid_norm": lambda: smoothed(beta * per_token),
        "hinge": lambda: (1 - m).clamp(min=0),
        "ipo": lambda: (per_token - 1 / (2 * beta)) ** 2,
        "robust": lambda: ((1 - e) * smoothed(m) - e * smoothed(-m)) / (1 - 2 * e),
        "exo_pair": lambda: sigmoid(m) * (sigmoid(m) / (1 - e)).log() + sigmoid(-m) * (sigmoid(-m) / e).log(),
        "discopop": lambda: (1 - gate) * smoothed(m) + gate * (-m).exp(),
        "udpo": lambda: -(1 + a**0.5) / (1 - a**0.5) * ((m.exp() + a) / (m.exp() + 1)).log(),
        "nca_pair": lambda: smoothed(beta * c) + (smoothed(-beta * c) + smoothed(-beta * r)) / 2,
        "bco_pair": lambda: smoothed(beta * c) + smoothed(-beta * r),
        "sppo_hard": lambda: (c - 1 / (2 * beta)) ** 2 + (r + 1 / (2 * beta)) ** 2,
        "apo_zero": lambda: 1 - sigmoid(beta * c) + sigmoid(beta * r),
        "apo_down": lambda: 1 + sigmoid(beta * c) - sigmoid(beta * (c - r)),
        "aot": lambda: smoothed(beta * ((pc - pr).msort() - (qc - qr).msort()), e),
        "aot_unpaired": lambda: smoothed(beta * (c.msort() - r.msort()), e),
        "sft": lambda: mean_nll(x),
    }
    names = [loss_type] if isinstance(loss_type, str) else loss_type
    total = sum(w * losses[name]() for name, w in zip(names, loss_weights or [1] * len(names), strict=True))
    if x.get("use_weighting"):
        total = total * math.prod(((policy.logprobs - policy.log_sum_sq_probs).sum(1) / counts).exp().detach().chunk(2))
    return {"loss": total.mean(), "chosen_rewards": beta * c, "rejected_logprobs": pr, "nll": mean_nll(x)}


def cpo_formula(beta=0.1, loss_type="sigmoid", label_smoothing=0, cpo_alpha=1, simpo_gamma=0.5, alpha=0, **x):
    logprobs = scores(x).logprobs.sum(1) / ((x["targets"] != -100).sum(1) if loss_type in ("ipo", "simpo") else 1)
    c, r = (beta * ((1 - logprobs.exp() ** -alpha) / alpha if alpha else logprobs)).chunk(2)
    losses = {
        "sigmoid": smoothed(c - r, label_smoothing),
        "simpo": smoothed(c - r - simpo_gamma, label_smoothing),
        "hinge": (1 - c + r).clamp(min=0),
        "ipo": ((c - r - 0.5) / beta) ** 2,
    }[loss_type]
    return {"loss": losses.mean() + cpo_alpha * mean_nll(x), "chosen_rewards": c, "rejected_rewards": r}


def orpo_formula(beta=0.1, **x):
    p = (scores(x).logprobs.sum(1) / (x["targets"] != -100).sum(1)).exp()
    log_odds, nll = torch.div(*(p / (1 - p)).chunk(2)).log(), mean_nll(x, "nll_targets")
    logit = scores(x).mean_logits.chunk(2)[0].sum() / (x["targets"].chunk(2)[0] != -100).sum()
    found = {"log_odds": log_odds, "nll": nll, "chosen_mean_logit": logit}
    return found | {"loss": nll + beta * smoothed(log_odds).mean()}


def kto_formula(desirable, kl, beta=0.1, loss_type="kto", desirable_weight=1, undesirable_weight=1, **x):
    ratios = (scores(x).logprobs - scores(x, "ref_").logprobs).sum(1)
    point = kl.mean().clamp(min=0) * (loss_type == "kto")
    good = desirable_weight * (1 - sigmoid(beta * (ratios - point)))
    bad = undesirable_weight * (1 - sigmoid(beta * (point - ratios)))
    logits = scores(x).mean_logits.sum(1) / (x["targets"] != -100).sum(1)
    return {"loss": good.where(desirable, bad).mean(), "rewards": beta * ratios, "kl": point, "mean_logits": logits}


SIMPO = {"loss_type": "simpo", "cpo_alpha": 0.0}
FORMULAS = {"dpo": dpo_formula, "cpo": cpo_formula, "orpo": orpo_formula, "kto": kto_formula}
FORMULAS["simpo"] = functools.partial(cpo_formula, **SIMPO)


def stub(trainer, config, options, **attributes):
    """A trainer with its config's defaults, and no model or data."""
    self = trainer.__new__(trainer)
    defaults = {name: field.default for name, field in config.__dataclass_fields__.items()}
    self.__dict__.update(defaults | options, aux_loss_enabled=False, is_encoder_decoder=False, **attributes)
    self.accelerator = SimpleNamespace(device=DEVICE, gather=lambda x: x, gather_for_metrics=lambda x: x)
    self.model, self.args, self.precompute_ref_logps = mock.Mock(**{"modules.return_value": []}), self, True
    self._metrics, self._total_train_tokens, self._tp_size = {"train": defaultdict(list)}, 0, 1
    return self


def unshifted(targets):
    """TRL's labels have a first token, which nothing predicts."""
    return pad(targets, (1, 0), value=-100)


def fused_batch(x):
    """A batch, and a model that answers as TRL's fused head does."""
    labels, found = unshifted(x["targets"]), scores(x)
    batch = {"input_ids": labels.clamp(min=0), "completion_mask": (labels != -100).long(), "attention_mask": labels * 0}
    return batch, lambda **_: SimpleNamespace(log_probs=found.logprobs, **found._asdict())


def logged(metrics):
    names = {"accuracy": "rewards/accuracies", "margin": "rewards/margins", "nll": "nll_loss"}
    return {name: metrics[key] for name, key in names.items() if key in metrics}


def trl_dpo(x, options):
    from trl import DPOConfig, DPOTrainer

    types = options.get("loss_type", "sigmoid")
    types = [types] if isinstance(types, str) else types
    self = stub(DPOTrainer, DPOConfig, {"loss_weights": [1.0] * len(types)} | options, loss_types=types)
    self.precompute_ref_logps, self.gradient_checkpointing_kwargs = False, None
    self.ref_model = lambda **_: SimpleNamespace(log_probs=scores(x, "ref_").logprobs)
    batch, model = fused_batch(x)
    loss = self._compute_loss(model, batch, False)
    metrics = {name: values[0] for name, values in self._metrics["train"].items()}
    logits = {f"{side}_mean_logit": metrics[f"logits/{side}"] for side in ("chosen", "rejected")}
    return {"loss": loss} | logged(metrics) | logits


def trl_kto(x, options):
    from trl import KTOConfig, KTOTrainer

    self = stub(KTOTrainer, KTOConfig, options, calculate_KL=options.get("loss_type", "kto") == "kto")
    self._compute_kl_logps = lambda *_: x["kl"] - 20
    batch, model = fused_batch(x)
    batch |= {"label": x["desirable"], "ref_logps": scores(x, "ref_").logprobs.sum(1), "ref_KL_logps": -20}
    return {"loss": self._compute_loss(model, batch, False), "kl": self._metrics["train"]["kl"][0]}


def trl_on_logits(name, x, options):
    module = pytest.importorskip(f"trl.experimental.{name.lower()}")
    self = stub(getattr(module, f"{name}Trainer"), getattr(module, f"{name}Config"), options)
    self.padding_value = self.pad_token_id = 0
    ids = unshifted(x.get("nll_targets", x["targets"]))
    columns = {"input_ids": ids.clamp(min=0), "attention_mask": (ids != -100).long(), "labels": unshifted(x["targets"])}
    batch = {
        f"{side}_{key}": half
        for key, column in columns.items()
        for side, half in zip(("chosen", "rejected"), column.chunk(2), strict=True)
    }
    logits = logits_of(x["hidden"], x["weight"], x["bias"], x.get("logit_scale", 1), x.get("softcap"))
    outputs = SimpleNamespace(logits=pad(logits, (0, 0, 0, 1)))
    loss, metrics = self.get_batch_loss_metrics(lambda *_, **__: outputs, batch)
    if options.get("cpo_alpha") == 0:
        del metrics["nll_loss"]  # TRL logs 0
    return {"loss": loss} | logged(metrics)


TRL = {
    "dpo": trl_dpo,
    "kto": trl_kto,
    "cpo": functools.partial(trl_on_logits, "CPO"),
    "simpo": lambda x, options: trl_on_logits("CPO", x, SIMPO | options),
    "orpo": functools.partial(trl_on_logits, "ORPO"),
}


def cases(kind, *changes, **base):
    return [pytest.param(kind, base, change, id=f"{kind}-{[*base.values()]}-{change}") for change in changes]


SMOOTHING = {"label_smoothing": 0.2}
CASES = [
    *(x for kind in OURS for x in cases(kind, {}, {"beta": 0.3}, {"logit_scale": 0.6}, {"softcap": 4.0})),
    *cases(
        "dpo",
        *(
            {"loss_type": name}
            for name in [*preference_formulas.DPO_LOSSES, "sft"]
            if name not in ("sigmoid", "robust", "udpo", "exo_pair")
        ),
        {"loss_type": "exo_pair", **SMOOTHING},
        {"loss_type": ["sigmoid", "sft"]},
        {"ld_alpha": 0.3},
        {"ld_alpha": 0},
        {"use_weighting": True},
        *({"f_divergence_type": name} for name in ("forward_kl", "js_divergence", "alpha_divergence")),
        beta=0.5,
    ),
    *(x for name in ("robust", "udpo", "aot", "aot_unpaired") for x in cases("dpo", {}, SMOOTHING, loss_type=name)),
    *cases("dpo", {"discopop_tau": 0.5}, loss_type="discopop"),
    *cases("dpo", {"loss_weights": [0.5, 2, 0.1]}, {"use_weighting": True}, loss_type=("hinge", "ipo", "sft")),
    *cases("dpo", *({"f_alpha_divergence_coef": x} for x in (0.8, 1)), f_divergence_type="alpha_divergence"),
    *cases("dpo", {"f_divergence_type": "js_divergence"}, loss_type=["ipo", "sigmoid_norm", "discopop"]),
    *cases("cpo", *({"loss_type": x} for x in ("hinge", "ipo", "simpo")), SMOOTHING, {"cpo_alpha": 0.3}),
    *cases("cpo", {"alpha": -0.05}, {"cpo_alpha": 0}),
    *cases("simpo", SMOOTHING, {"simpo_gamma": 1.5}, {"cpo_alpha": 0.3}, {"alpha": 0.1}),
    *cases("kto", {"desirable_weight": 1.5}, {"undesirable_weight": 2}, {"loss_type": "apo_zero_unpaired"}, beta=0.5),
]


@pytest.fixture(autouse=True)
def torch_path_on_a_cpu(monkeypatch):
    if DEVICE == "cpu":
        use_path(monkeypatch, "torch")


def assert_exact(kind, inputs, *arguments, tolerance=5e-5, **options):
    found = run(OURS[kind], inputs, *arguments, **options)
    assert_matches(found, run(FORMULAS[kind], doubled(inputs), *arguments, **options), tolerance)
    return found


@pytest.mark.parametrize(("kind", "base", "change"), CASES)
def test_each_option_matches_float64_and_trl(monkeypatch, kind, base, change):
    pytest.importorskip("trl")
    use_tiles_of(monkeypatch, 5)
    inputs, options = problem(kind), base | change
    if "aot" in options.get("loss_type", ""):  # so that the reference sorts the pairs in another order
        inputs = problem(kind, [(1, 5)] * 8)
        inputs["ref_hidden"] = inputs["ref_hidden"].roll(1, 0)
    assert_exact(kind, inputs, train=["hidden"], **options)
    found = assert_exact(kind, inputs, **options)
    assert_matches(found, run(lambda **x: TRL[kind](x | options, options), inputs), 5e-5)
    if change:
        assert error(found["weight"], run(FORMULAS[kind], inputs, **base)["weight"]) > 1e-3


@pytest.mark.parametrize("kind", OURS)
def test_on_either_tile_implementation(backend, monkeypatch, kind):
    use_tiles_of(monkeypatch, 3)
    assert_exact(kind, problem(kind, [(1, 3), (2, 3), (1, 2), (0, 3)], 3), softcap=8.0)


@pytest.mark.parametrize("kind", OURS)
@pytest.mark.parametrize(("rows", "upstream"), [(1, -2.0), (2, 0.0), (3, 65536.0), (8, 1e-6), (16, 3.0), (64, 1.0)])
def test_any_chunk_size_and_upstream(monkeypatch, kind, rows, upstream):
    use_tiles_of(monkeypatch, rows)
    assert_exact(kind, problem(kind), upstream)


@pytest.mark.parametrize(
    ("rows", "train", "tokens"),
    [
        (64, LEAVES, 75),
        (8, LEAVES, 75),
        (7, LEAVES, 75),
        (3, LEAVES, 75),
        (2, LEAVES, 77),
        (1, LEAVES, 88),
        (7, ["bias"], 25),
        (7, [], 25),
    ],
)
def test_only_tiles_that_cannot_be_held_are_projected_twice(monkeypatch, rows, train, tokens):
    use_tiles_of(monkeypatch, rows)
    counted = count_products(monkeypatch)
    assert_exact("cpo", problem("cpo"), 1.0, train)
    assert sum(counted) == tokens


@pytest.mark.parametrize("kind", OURS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits(monkeypatch, kind, dtype):
    use_tiles_of(monkeypatch, 5)
    assert_as_good_as_eager(kind, problem(kind, dtype=dtype, bias=False), 1024.0)


def assert_as_good_as_eager(kind, inputs, upstream, **options):
    expected = run(FORMULAS[kind], doubled(inputs), upstream, **options)
    found, stock = (run(function[kind], inputs, upstream, **options) for function in (OURS, FORMULAS))
    for name in "loss", "hidden", "weight":
        assert error(found[name], expected[name]) <= 1.5 * error(stock[name], expected[name]) + 1e-5, name


@pytest.mark.parametrize("weights", [(1e-9, 1e-7), (1e-7, 1e-9), (1e6, 1e8)])
def test_float16_neither_underflows_nor_overflows(monkeypatch, weights):
    use_tiles_of(monkeypatch, 4)
    inputs, options = problem("kto"), {"desirable_weight": weights[0], "undesirable_weight": weights[1]}
    with torch.autocast(DEVICE, torch.float16):
        assert_exact("kto", inputs, tolerance=5e-3, **options)
        assert not run(OURS["kto"], inputs, torch.inf, **options)["weight"].isfinite().any()


@pytest.mark.parametrize("kind", ["dpo", "kto"])
@pytest.mark.parametrize("form", ["tokens", "sums", "narrower"])
def test_each_form_of_reference(kind, form):
    inputs = problem(kind) | head((6, 8), 16, 320, prefix="ref_")
    expected = run(FORMULAS[kind], doubled(inputs))
    if form != "narrower":
        logprobs = scores(inputs, "ref_").logprobs
        inputs = {name: x for name, x in inputs.items() if not name.startswith("ref_")}
        ignored = inputs["targets"] == -100
        inputs["ref_logprobs"] = logprobs.sum(1) if form == "sums" else logprobs.masked_fill(ignored, torch.nan)
    assert_matches(run(OURS[kind], inputs), expected)


@pytest.mark.parametrize("train", [LEAVES, ["hidden"]])
def test_dpo_starts_at_log_two(train):
    inputs = problem("dpo", dtype=torch.bfloat16)
    found = run(OURS["dpo"], inputs | {"ref_hidden": inputs["hidden"]}, train=train)
    assert found["loss"].item() == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize(("kl", "estimate"), [(2, 2), (-1.0, 0), ([1.0, -5.0], 0), ([1.0, 2.0], 1.5)])
def test_kl_estimate(kl, estimate):
    inputs = problem("kto")
    given = torch.tensor(kl, device=DEVICE) if isinstance(kl, list) else kl
    expected = run(kto_formula, inputs | {"kl": torch.tensor(float(estimate), device=DEVICE)})
    assert_matches(run(OURS["kto"], inputs | {"kl": given}), expected)


def test_orpo_nll_spans_what_it_is_given():
    inputs = problem("orpo")
    with_prompt = assert_exact("orpo", inputs)
    assert_matches(run(OURS["orpo"], inputs | {"nll_targets": inputs["nll_targets"][:3]}), with_prompt, 0)
    without = assert_exact("orpo", inputs | {"nll_targets": inputs["targets"]})
    assert with_prompt["hidden"][:3, 0].all()
    assert not without["hidden"][:, 0].any()


def test_orpo_is_finite_when_the_policy_is_certain():
    inputs = problem("orpo")
    inputs |= {name: inputs[name].clamp(max=0) for name in ("targets", "nll_targets")}
    inputs["bias"][0] = 500
    assert all(x.isfinite().all() for x in run(OURS["orpo"], inputs).values())


@pytest.mark.parametrize("kind", OURS)
@pytest.mark.parametrize("train", [LEAVES, ["hidden"]])
@pytest.mark.parametrize("length", [8, 0])
def test_fully_masked(kind, train, length):
    inputs = problem(kind, [(0, 0)] * 4, length)
    inputs |= {name: x.abs().int() for name, x in inputs.items() if name.endswith("targets")}
    found = run(OURS[kind], inputs, train=train, ignore_index=100)
    assert not any(x.any() for name, x in found.items() if name != "kl")


@pytest.mark.parametrize("kind", OURS)
@pytest.mark.parametrize("empty", [[0], [4], [2, 5]])
def test_some_sequences_masked(monkeypatch, kind, empty):
    use_tiles_of(monkeypatch, 4)
    inputs = problem(kind, [(0, 0) if row in empty else span for row, span in enumerate(SPANS)])
    found = run(OURS[kind], inputs)
    assert all(x.isfinite().all() for x in found.values())
    if kind == "simpo":  # TRL's is NaN; here the pair adds nothing
        rest = [row for row in range(6) if row % 3 != empty[0] % 3]
        others = run(OURS[kind], inputs | {name: inputs[name][rest] for name in ("hidden", "targets")}, 2 / 3)
        assert error(found["weight"], others["weight"]) < 1e-5
    elif kind != "orpo":
        assert_matches(found, run(lambda **x: {"loss": TRL[kind](x, {})["loss"]}, inputs), 5e-5)


@pytest.mark.parametrize("kind", OURS)
@pytest.mark.parametrize("train", [LEAVES, ["hidden"]])
def test_any_strides_and_inputs_untouched(backend, kind, train):
    inputs = {name: strided(x) for name, x in problem(kind, [(0, 2)] * 2, 2).items()}
    before = {name: x.clone() for name, x in inputs.items()}
    assert_exact(kind, inputs, 1.0, train)
    assert all(torch.equal(inputs[name], x) for name, x in before.items())


@pytest.mark.parametrize("name", ["DPO", "CPO", "SimPO", "ORPO", "KTO"])
def test_module_backward_twice_and_no_other_gradient(name):
    kind, module = name.lower(), getattr(modules, f"Linear{name}Loss")
    inputs = {key: x.clone().requires_grad_(x.is_floating_point()) for key, x in problem(kind).items()}
    output = module(beta=0.3)(**inputs)
    assert not any(x.requires_grad for x in output[1:] if x is not None)
    output.loss.mul_(3).backward(retain_graph=True)
    output.loss.backward()
    expected = run(FORMULAS[kind], doubled(inputs), 6.0, beta=0.3)
    assert_matches({key: inputs[key].grad for key in LEAVES}, {key: expected[key] for key in LEAVES})
    assert all(x.grad is None for key, x in inputs.items() if key not in LEAVES)
    with pytest.raises(TypeError, match=r"unknown option gamma; the options are .*beta"):
        module(gamma=1)


def test_no_grad_and_second_derivatives(monkeypatch):
    inputs, counted = problem("cpo"), count_products(monkeypatch)
    inputs["weight"].requires_grad_()
    with torch.inference_mode():
        assert error(OURS["cpo"](**inputs).loss, cpo_formula(**inputs)["loss"]) < 1e-5
    assert sum(counted) == 25
    (gradient,) = torch.autograd.grad(OURS["cpo"](**inputs).loss, inputs["weight"], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.square().sum().backward()


NO_HEAD = dict.fromkeys(["ref_hidden", "ref_weight", "ref_bias"])


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("dpo", {"loss_type": "simpo"}, "loss_type must be one of sigmoid, .*, sft, but is 'simpo'"),
        ("dpo", {"loss_type": []}, "loss_type must be one of"),
        ("dpo", {"loss_weights": [1, 2]}, r"one number for each of \['sigmoid'\]"),
        ("dpo", {"label_smoothing": 0.1}, "does nothing for loss_type sigmoid; it is for robust, exo_pair"),
        ("dpo", {"loss_type": "robust", "label_smoothing": 0.5}, r"must be in \[0, 0.5\)"),
        ("dpo", {"loss_type": "exo_pair"}, r"must be in \(0, 1\) for exo_pair"),
        ("dpo", {"f_divergence_type": "kl"}, "must be one of reverse_kl, forward_kl, js_divergence, alpha_divergence"),
        ("dpo", {"f_divergence_type": "forward_kl", "loss_type": "aot"}, "is for the loss types sigmoid, "),
        ("dpo", {"use_weighting": True, "loss_type": "aot"}, "every loss type but aot and aot_unpaired"),
        ("dpo", {"ld_alpha": 2}, r"ld_alpha must be in \[0, 1\]"),
        ("dpo", {"beta": 0}, "beta must be finite and positive"),
        ("dpo", NO_HEAD, "either as ref_logprobs, or as ref_hidden and ref_weight"),
        ("dpo", {"ref_logprobs": lambda x: x["hidden"][:, 0, 0]}, "either as ref_logprobs, or"),
        ("dpo", NO_HEAD | {"ref_logprobs": lambda x: x["hidden"][0, :, 0]}, r"shape \[6, 8\] or \[6\], but has \[8\]"),
        ("dpo", {"ref_hidden": lambda x: x["hidden"][:3]}, r"ref_hidden must have shape \[6, 8, 24\]"),
        ("cpo", {"loss_type": "robust"}, "must be one of sigmoid, hinge, ipo, simpo"),
        ("cpo", {"loss_type": "ipo", "label_smoothing": 0.1}, "it is for sigmoid, simpo"),
        ("cpo", {"hidden": lambda x: x["hidden"][:5], "targets": lambda x: x["targets"][:5]}, "has 5 in all"),
        ("cpo", {"hidden": lambda x: x["hidden"][0], "targets": lambda x: x["targets"][0]}, r"\[sequences, tokens, "),
        ("cpo", {"targets": lambda x: x["targets"] + 400}, r"targets must be in \[0, 300\)"),
        ("cpo", {"bias": lambda x: x["bias"].half()}, "outside autocast they must match"),
        ("simpo", {"simpo_gamma": math.nan}, "simpo_gamma must be finite"),
        ("orpo", {"nll_targets": lambda x: x["targets"][:2]}, r"nll_targets must have shape \[3, 8\] or \[6, 8\]"),
        ("orpo", {"nll_targets": lambda x: x["nll_targets"].roll(1, 1)}, "nll_targets must equal targets wherever"),
        ("kto", {"kl": None}, "needs kl"),
        ("kto", {"kl": lambda x: x["hidden"][0]}, r"kl must be a scalar or \[M\]"),
        ("kto", {"desirable": lambda x: x["desirable"].long()}, "must be one of torch.bool"),
        ("kto", {"desirable": lambda x: x["desirable"][:3]}, r"desirable must have shape \[6\]"),
        ("kto", {"loss_type": "sigmoid"}, "must be one of kto, apo_zero_unpaired"),
    ],
)
def test_bad_arguments(kind, changes, message):
    inputs = problem(kind)
    inputs["weight"].requires_grad_()
    with pytest.raises((TypeError, ValueError), match=message):
        OURS[kind](
            **inputs | {name: change(inputs) if callable(change) else change for name, change in changes.items()}
        )


@pytest.mark.gpu
@pytest.mark.parametrize("kind", OURS)
@pytest.mark.parametrize(("dtype", "upstream"), [(torch.bfloat16, 1.0), (torch.float16, 4096.0)])
def test_a_real_vocabulary(monkeypatch, kind, dtype, upstream):
    use_tiles_of(monkeypatch, 192)  # the second pair spans more tiles than are held
    spans = [(10, 150), (40, 450), (10, 170), (40, 440)]
    assert_as_good_as_eager(kind, problem(kind, spans, 450, 128, 151936, dtype, bias=False), upstream, beta=0.01)
