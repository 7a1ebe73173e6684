from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from patchkit.cli.verification.contract import Outcome, changed_the_steps, judge, why_stock_trained
from patchkit.cli.verification.output import findings
from patchkit.cli.verification.records import Cost, Run, Sample, Step
from patchkit.patcher.report import PathOutcome, Report
from patchkit.replacements import FEATURES

PASSED, MISMATCH, INCONCLUSIVE = Outcome


def step(large=1.0, small=0.01, **changes):
    gradients = {name: np.float32([value]) for name, value in {"large": large, "small": small}.items()}
    cost = Cost(defaultdict(float, update=1.0, sampling=1.0), peak_bytes=2**30)
    return replace(Step("weights", "batches", (2.0,), gradients, False, cost), **changes)


def run(*steps, **fields):
    return Run(list(steps), **{"fast_paths": ["head"]} | fields)


def assert_verdict(stock, patched, reference, outcome, reason):
    verdict = judge(stock, patched, reference)
    assert verdict.outcome == outcome and reason in verdict.reason, verdict.reason
    assert ("OVER" in findings(stock, patched, verdict)) == verdict.reason.startswith("at step")


@pytest.mark.parametrize(
    ("stock", "patched", "outcome", "reason"),
    [
        (step(), step(large=1 + 9e-5, small=0.01 + 1.9e-6), PASSED, "every step, with head"),
        (step(), step(small=0.01 + 2.2e-6), MISMATCH, "gradient of small differs by 1.1 times"),
        (step(), step(large=1 + 2e-4), MISMATCH, "gradient of large"),
        (step(), step(large=np.nan), MISMATCH, "not finite"),
        (step(small=0), step(gradients={"large": np.float32([1])}), MISMATCH, "only one side has a gradient for small"),
        (step(), step(losses=(1.0, 1.0)), PASSED, ""),
        (step(), step(losses=(2.01,)), MISMATCH, "the loss is 2.01"),
        (step(), step(losses=(np.nan,)), MISMATCH, "the loss is nan"),
        (step(), step(batches="other"), MISMATCH, "other batches at step 1"),
        (step(), step(weights="other"), MISMATCH, "other weights at step 1"),
        (step(0, 0), step(0, 0), INCONCLUSIVE, "all gradients are zero"),
        (step(0, 0), step(0, 1e-9), MISMATCH, "gradient of small"),
        (step(np.nan), step(np.nan), INCONCLUSIVE, "stock's gradient is not finite"),
        (step(overflowed=True), step(), INCONCLUSIVE, "overflowed"),
        (step(), step(overflowed=True), MISMATCH, "overflowed at every step"),
    ],
)
def test_float32(stock, patched, outcome, reason):
    assert_verdict(run(stock), run(patched), None, outcome, reason)


@pytest.mark.parametrize(
    ("stock_error", "errors", "outcome", "reason"),
    [
        (0.02, (-0.029, 0.01, 0.029), PASSED, "every step"),
        (0.02, (0.032, 0.032, 0.032), MISMATCH, "1.60 times stock's"),
        (0.02, (0.01, 0.01, 0.07), MISMATCH, "at step 3"),
        (0.02, (0.02, 0.032, 0.02), INCONCLUSIVE, "at step 2"),
        (0.0, (1e-6, 0.0, 0.0), PASSED, "every step"),
        (0.0, (1e-3, 0.0, 0.0), MISMATCH, "at step 1"),
        (0.9, (1.0, 1.0, 1.0), INCONCLUSIVE, "stock itself is 90% from float32"),
    ],
)
def test_half_precision(stock_error, errors, outcome, reason):
    stock = run(*[step(1 + stock_error)] * 3, precision="bfloat16")
    assert_verdict(stock, run(*(step(1 + error) for error in errors)), run(*[step()] * 3), outcome, reason)


@pytest.mark.parametrize(
    ("patched", "reference", "outcome", "reason"),
    [
        (run(step(), fast_paths=[]), None, INCONCLUSIVE, "no fast path ran"),
        (run(), None, MISMATCH, "ended after 0 of 1 steps"),
        (run(diverged="generate"), None, MISMATCH, "called generate with other inputs at step 1"),
        (run(step()), run(step(weights="other")), INCONCLUSIVE, "the float32 run had other weights"),
    ],
)
def test_runs_that_cannot_be_compared(patched, reference, outcome, reason):
    assert_verdict(run(step()), patched, reference, outcome, reason)


@pytest.mark.parametrize(
    ("state", "by_sampler", "outcome", "reason"),
    [
        ("state", True, PASSED, "every step"),
        ("state", False, PASSED, "every step"),
        ("other", True, MISMATCH, "in sampling, call 2 left torch's generator"),
    ],
)
def test_sampling_decides_the_verdict_too(state, by_sampler, outcome, reason):
    sample = Sample(np.int64([[5, 6]]), 1, 0, "state", np.float32([[-1]]), False, False)
    stock = run(step(), samples=[None, sample])
    patched = run(step(), samples=[None, replace(sample, state=state, by_sampler=by_sampler)], changed_steps=False)
    assert_verdict(stock, patched, None, outcome, reason)
    shown = findings(stock, patched, judge(stock, patched))
    assert ("OTHER" in shown) == (outcome == MISMATCH)
    assert ("whole step" in shown) == ("not patched" in shown) == by_sampler


SAMPLER = "sampling", "sampling", "ran", ""
DATA, KERNEL = ("dataset", "Tokenizing", "ran", ""), ("layers", "rms_norm", "ran", "")
DECLINED, FAST = ("head", "training", "declined", "virtual tokens"), ("head", "training", "ran", "")


@pytest.mark.parametrize(
    ("paths", "active", "has_trainer", "outcome", "reason", "is_timed"),
    [
        ([DATA, KERNEL, DECLINED], FEATURES, True, INCONCLUSIVE, "ran as stock: virtual tokens", False),
        ([("head", "no-grad", "ran", "")], FEATURES, True, INCONCLUSIVE, "never reached a fast path", False),
        ([DATA], FEATURES, False, INCONCLUSIVE, "Only dataset ran", False),
        ([DATA, DECLINED, FAST], FEATURES, True, PASSED, "with dataset, head", True),
        ([KERNEL], FEATURES, False, PASSED, "with layers", True),
        ([KERNEL], ["layers"], True, PASSED, "with layers", True),
        ([DATA], ["dataset"], True, PASSED, "with dataset", False),
        ([SAMPLER], ["sampling"], True, PASSED, "with sampling", False),
        ([SAMPLER], FEATURES, False, PASSED, "with sampling", False),
        ([SAMPLER], FEATURES, True, INCONCLUSIVE, "Only sampling ran", False),
        ([SAMPLER, FAST], FEATURES, True, PASSED, "with head, sampling", True),
        ([], ["layers"], True, INCONCLUSIVE, "no fast path ran", False),
    ],
)
def test_only_what_was_asked_for_and_ran_passes(paths, active, has_trainer, outcome, reason, is_timed):
    rows = tuple(PathOutcome(feature, "any", stage, status, "", "", why, 1) for feature, stage, status, why in paths)
    report = Report((), rows, {})
    patched = run(
        step(),
        fast_paths=sorted({row.feature for row in rows if row.status == "ran"}),
        changed_steps=changed_the_steps(report),
        as_stock=why_stock_trained(report, active, has_trainer=has_trainer),
    )
    assert_verdict(run(step()), patched, None, outcome, reason)
    assert ("patched is" in findings(run(step()), patched, judge(run(step()), patched))) == is_timed
