"""The check of the sampler: its sides take turns in this process, and its judging is given figures."""

import functools
import itertools
import pkgutil
import re
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers

import patchkit
from patchkit.cli.verification import hooks, models, sampling, tape
from patchkit.cli.verification.agreement import agreement
from patchkit.cli.verification.contract import TIMES_STOCKS
from patchkit.cli.verification.meter import Meter
from patchkit.cli.verification.records import Run, Sample
from patchkit.engine.request import Caller
from patchkit.engine.sample import entry, ranks
from patchkit.patcher.report import JOURNAL
from tests.cli.scripts import wrong_samplers
from tests.support import extended
from tests.trainers import tiny

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BOTH = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])


def faults(stock, patched, exact=None):
    return "; ".join(agreement(stock, patched, exact, TIMES_STOCKS).faults())


@pytest.fixture
def sides(tmp_path, monkeypatch):
    """Each side's samples of two calls. It checks that all went on with stock's results and random numbers."""
    if DEVICE == "cpu":  # Triton's interpreter would take minutes
        for module in "sample.loop", "tokens":
            monkeypatch.setattr(f"patchkit.engine.{module}.backend_for", lambda _: "torch")

    def run(side, dtype, prepare, options):
        model, samples = prepare(tiny.model("llama").to(DEVICE, dtype).eval()), []
        if side == "float32":
            models.widen(model)
        ids = torch.randint(3, tiny.VOCABULARY, (8, 6), generator=torch.Generator().manual_seed(1))
        ids[:3, :2] = tiny.PAD
        ids = ids.repeat_interleave(4, 0).to(DEVICE)
        arguments = {"attention_mask": (ids != tiny.PAD).long(), "do_sample": True, "max_new_tokens": 12} | options()
        caller = Caller(name="verified", stage="sampling", features=())
        with pytest.MonkeyPatch.context() as patch:

            def intercept(target, wrapper):
                path, _, name = target.replace(":", ".").rpartition(".")
                owner = pkgutil.resolve_name(path)
                patch.setattr(owner, name, getattr(owner, name))
                hooks.around(owner, name, wrapper)

            for module in tape, sampling:
                patch.setattr(module, "intercept", intercept)
            meter = Meter()
            recorder = sampling.Sampling(Run(samples=samples), meter)
            tape.Tape(tmp_path / "tape", side == "stock", meter, pytest.fail).install(recorder)
            generate = functools.partial(entry.generate, model, caller) if side == "patched" else model.generate
            results = [generate(input_ids=ids, **arguments) for _ in range(2)]
        assert not all(samples) or meter.cost.columns == sum(each.tokens.shape[1] - each.start for each in samples)
        return samples, ([getattr(x, "sequences", x).tolist() for x in results], torch.rand(1, device=DEVICE).item())

    def sides(dtype=torch.float32, prepare=lambda model: model, options=dict):
        names = ("stock", "patched", "float32")[: 2 if dtype == torch.float32 else 3]
        samples, seen = zip(*(run(side, dtype, prepare, options) for side in names), strict=True)
        assert all(each == seen[0] for each in seen)
        return samples

    return sides


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()


@BOTH
def test_the_sampler_passes_and_only_the_scripts_calls_are_reported(sides, dtype):
    counted, rows = JOURNAL.tokens["sampled"], {path: path.calls for path in patchkit.report().paths}
    stock, patched, *exact = sides(dtype, with_lora, lambda: {"temperature": 0.7, "top_p": 0.9})
    found = agreement(stock, patched, *exact or [None], TIMES_STOCKS)
    assert not list(found.faults()) and found.by_sampler == 2 and found.rows > 60 and found.tokens > 500
    assert (found.errors.stock > 1e-3) == (found.parted.stock > 0) == bool(exact)
    assert {path.status for path in patchkit.report().paths if path not in rows} == {"ran"}
    new = [np.concatenate([np.full((32, 1), -1), each.tokens[:, each.start : -1]], 1) for each in patched]
    assert JOURNAL.tokens["sampled"] - counted == sum(((each == tiny.EOS).cumsum(1) == 0).sum() for each in new)


def test_the_log_probs_are_those_of_stocks_tokens(sides):
    (sample, _), _ = sides(options=lambda: {"temperature": 0.5, "num_return_sequences": 2, "max_new_tokens": 36})
    ids = torch.tensor(sample.tokens[-8:, : sample.start + sampling.FORCED_TOKENS])
    logprobs = tiny.model("llama")(ids).logits[:, sample.start - 1 : -1].log_softmax(-1)
    new = ids[:, sample.start :]
    is_real = (new == tiny.PAD).cumsum(1) == 0
    expected = logprobs.gather(2, new[..., None])[..., 0]
    torch.testing.assert_close(torch.tensor(sample.logprobs[-8:])[is_real], expected[is_real], atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, extended(torch.bfloat16)], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("temperature", "^[0-9]+ of 6. rows leave float32's tokens"),
        ("positions", "^the log-probs are"),
        ("draw", "^call 1 left torch's generator in another state"),
    ],
)
def test_a_wrong_sampler_fails(sides, monkeypatch, dtype, fault, expected):
    monkeypatch.setattr(ranks, "sample", functools.partial(wrong_samplers.FAULTS[fault], ranks.sample))
    assert re.match(expected, faults(*sides(dtype, options=lambda: {"temperature": 0.7})))


class Remembering(transformers.LogitsProcessor):
    """What it bans depends on every token that it has seen, in this call and before."""

    total = 0

    def __call__(self, input_ids, scores):
        self.total += int(input_ids[:, -1].sum())
        torch.rand(self.total % 3, device=scores.device)
        return scores.index_fill(1, input_ids.new_tensor([3 + self.total % 5]), -torch.inf)


class EveryTenth(transformers.StoppingCriteria):
    calls = 0

    def __call__(self, input_ids, scores):
        self.calls += 1
        return torch.full([len(input_ids)], self.calls % 10 == 0, device=input_ids.device)


@BOTH
def test_the_scripts_processors_and_criteria_see_only_its_own_calls(sides, dtype):
    made = []

    def options():
        made.append(EveryTenth())
        return {"logits_processor": [Remembering()], "stopping_criteria": [made[-1]]}

    samples = sides(dtype, options=options)
    assert not faults(*samples) and all(each.by_sampler for each in samples[1])
    assert {criterion.calls for criterion in made} == {20}


def test_a_hook_that_counts_and_draws_sees_the_same_on_each_side(sides):
    def with_hook(model):
        calls = itertools.count()
        model.model.norm.register_forward_hook(lambda _, __, x: x + next(calls) / 50 * torch.rand_like(x))
        return model

    with pytest.warns(patchkit.PatchkitWarning, match="sampling"):
        stock, patched = sides(prepare=with_hook)
    assert not faults(stock, patched) and not any(each.by_sampler for each in patched)


@pytest.mark.parametrize(
    ("prepare", "options"),
    [(lambda model: model, {"num_beams": 2}), (lambda _: tiny.model("llama", attention_dropout=0.1).to(DEVICE), {})],
    ids=["beams", "dropout"],
)
def test_calls_that_need_not_agree_are_only_replayed(sides, prepare, options):
    stock, patched = sides(prepare=prepare, options=lambda: options | {"max_new_tokens": 3})
    assert stock == patched == [None, None] and agreement(stock, patched, None, TIMES_STOCKS) is None


def test_the_tape_keeps_no_cache(sides, tmp_path):
    samples = sides(options=lambda: {"return_dict_in_generate": True, "max_new_tokens": 3})
    assert not faults(*samples) and b"Cache" not in (tmp_path / "tape").read_bytes()


def sample(parted=0, error=0.0, rows=64, **changes):
    """Of 20 new tokens a row."""
    tokens = np.arange(1, rows * 24 + 1).reshape(rows, 24)
    logprobs = (-tokens[:, 4:] / 1000 + error).astype(np.float32)
    tokens[:parted, 14:] *= 2
    return replace(Sample(tokens, 4, 0, "state", logprobs, False, True), **changes)


@pytest.mark.parametrize(
    ("patched", "expected"),
    [
        (sample(parted=1, error=5e-5), "$"),
        (sample(parted=2), "2 of 64 rows leave float32's tokens, where rounding explains 1$"),
        (sample(error=2e-4), "the log-probs are 2.0e-04 from float32's, where the bound is 1.2e-04$"),
        (sample(error=np.eye(64, 20) * (np.arange(20) < 8)), "$"),
        (sample(error=np.eye(64, 20)), "the log-probs are 1.6e-02"),
        (sample(error=-np.inf), "the log-probs are inf"),
        (sample(error=np.nan), "the log-probs are nan"),
        (sample(logprobs=None), "$"),
        (sample(state="other"), "call 1 left torch's generator"),
        (sample(parted=1, state="other"), "call 1 left torch's generator"),
        (sample(tokens=sample(parted=1).tokens[:, :-1], state="other"), "$"),
        (sample(tokens=sample().tokens[:, :-1]), "call 1 gave 23 columns, and stock's 24$"),
    ],
)
def test_float32(patched, expected):
    assert re.match(expected, faults([sample()], [patched]))


@pytest.mark.parametrize(
    ("stock", "patched", "expected"),
    [
        (sample(10, 0.01), sample(30, -0.016), "$"),
        (sample(10, 0.01), sample(10, 0.018), "the log-probs are 1.8e-02"),
        (sample(2, 0.01, rows=2), sample(2, 0.018, rows=2), "$"),
        (sample(10, 0.01), sample(50, 0.01), "50 of 64 rows"),
        (sample(), sample(9, 5e-5), "$"),
        (sample(), sample(12), "12 of 64 rows"),
    ],
)
def test_half_precision(stock, patched, expected):
    assert re.match(expected, faults([stock], [patched], [sample(rows=len(stock.tokens))]))


def test_equal_rows_meet_one_near_tie():
    stock, patched = (sample(tokens=sample(parted).tokens.repeat(8, 0), logprobs=None) for parted in (0, 1))
    assert agreement([stock], [patched], None, TIMES_STOCKS).parted == (0, 1, 1)


@pytest.mark.parametrize(("first", "has_callbacks", "passes"), [(1, True, True), (0, True, False), (1, False, False)])
def test_a_callback_that_has_seen_other_tokens_may_choose_others(first, has_callbacks, passes):
    stock = [sample(has_callbacks=has_callbacks)] * 2
    assert (not faults(stock, [sample(first), sample(64)])) == passes
