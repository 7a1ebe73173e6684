"""Patched trainers against stock ones, each in a process of its own, on one TRL release of each variant."""

import pytest
import torch

from tests.support import RELEASES, TRAINED, extended

from .contract import (
    BACKEND,
    assert_fused,
    assert_head_ran,
    assert_same_training,
    assert_sampled,
    assert_savings,
    error_ratios,
    over_padding,
    paths_of,
    whole,
)
from .launch import Workers
from .luck import assert_an_expert_is_unused
from .scenarios import FIRST, NEW, OLD, ONLY_SAMPLE, PRECISIONS, SCENARIOS, float32_twin

KNOWN_MISSES = {("triton", NEW, "rloo-lora-bf16", 3): 1.6}


def is_alike_in_both(scenario):
    """The older release should do just as the newest does, and no other has a reason to train it."""
    return scenario.releases == RELEASES and scenario.stock_runs.get(OLD) == scenario.stock_runs.get(NEW)


def only_samples(scenario):
    return scenario.trainer in ONLY_SAMPLE or scenario.only == ("sampling",)


def cases(wanted):
    return [
        extended(release, name)
        if release in s.extended or (release == OLD and is_alike_in_both(s))
        else (release, name)
        for release in TRAINED
        for name, s in SCENARIOS.items()
        if release in s.releases and wanted(s)
    ]


@pytest.mark.parametrize(("release", "name"), cases(lambda s: not (s.precision or s.fails or only_samples(s))))
def test_float32(runs, release, name):
    scenario = SCENARIOS[name]
    patched, stock = runs[release, "patched"].result(name), runs[release, "stock"].result(name)
    assert_same_training(patched, stock, over_padding(scenario, release))
    for run in stock, patched:
        assert tuple(i for i, step in enumerate(run["gradients"]) if not whole(step).any()) == scenario.zero_steps
    assert_sampled(patched, scenario)

    if release in scenario.stock_runs:
        status, reason = scenario.stock_runs[release]
        paths = paths_of(patched, "head")
        assert any(path[1] == status and reason == path[2] for path in paths), paths
        ran = {stage for stage, status, _ in paths if status == "ran"} - {"selective_log_softmax"}
        assert ("training" in ran) == (status == "not-needed")
        assert not ran or status == "not-needed"
    else:
        assert_head_ran(patched, scenario, BACKEND)
        assert_savings(patched, scenario)
    if scenario.model.startswith("moe-") and BACKEND == "triton" and not (scenario.only or scenario.stock_runs):
        assert_fused(patched, scenario)
    if scenario.model.endswith("-decisive"):
        assert_an_expert_is_unused(stock)
    if scenario.model.startswith("moe-"):
        assert ("aux_loss" in stock["logs"][0]) == name.endswith("-balanced")

    if scenario.differs_from:
        baseline = runs[release, "stock"].result(scenario.differs_from)
        moved, base = (torch.cat(list(map(whole, run["gradients"]))) for run in (stock, baseline))
        assert (moved - base).norm() > 1e-2 * base.norm(), "the options do nothing, so this scenario proves nothing"


@pytest.mark.parametrize(("release", "name"), cases(only_samples))
def test_the_sampler_alone(runs, release, name):
    patched, stock = runs[release, "patched"].result(name), runs[release, "stock"].result(name)
    assert_same_training(patched, stock)
    assert all(whole(step).any() for step in stock["gradients"])
    assert_sampled(patched, SCENARIOS[name])
    assert not paths_of(patched, "packing")


@pytest.mark.parametrize(("release", "name"), cases(lambda scenario: scenario.twist == "tools"))
def test_the_model_samples_again_after_a_tools_result(runs, release, name):
    patched = runs[release, "patched"].result(name)
    steps = [log for log in patched["logs"] if "tools/call_frequency" in log]
    assert steps and all(log["tools/call_frequency"] > 0 == log["tools/failure_frequency"] for log in steps)
    assert len(patched["samples"]) >= 2 * (len(steps) + 1)  # evaluation, too, has further turns


@pytest.mark.parametrize(("release", "name"), cases(lambda scenario: scenario.fails))
def test_stocks_error(runs, release, name):
    ours, theirs = (runs[release, mode].outcome(name)["error"].splitlines()[-1] for mode in ("patched", "stock"))
    assert ours == theirs and SCENARIOS[name].fails in ours


@pytest.mark.parametrize(("release", "name"), cases(lambda scenario: scenario.precision in PRECISIONS))
def test_half_precision(runs, release, name):
    patched, stock = runs[release, "patched"].result(name), runs[release, "stock"].result(name)
    exact = runs[release, "stock"].result(float32_twin(name))
    assert_head_ran(patched, SCENARIOS[name], BACKEND)
    assert_savings(patched, SCENARIOS[name])
    assert_sampled(patched, SCENARIOS[name])
    attention = "flash attention" if torch.cuda.is_available() else "dense attention"
    model = SCENARIOS[name].model
    is_wide = model in ("wide-heads", "qwen3.5", "gemma4") or model.startswith("moe-")
    if "deepseek" in model:  # its keys are wider than its values
        attention = "dense attention"
    elif is_wide and torch.cuda.is_available() and torch.cuda.get_device_capability()[0] in (8, 9, 12):
        attention = "Triton attention"
    assert {detail for *_, detail in paths_of(patched, "packing")} == {attention}
    if BACKEND == "triton":
        assert_fused(patched, SCENARIOS[name])
    for number, ratio in enumerate(error_ratios(patched, stock, exact), 1):
        if 1.5 < ratio < KNOWN_MISSES.get((BACKEND, release, name, number), 0):
            pytest.xfail(f"{ratio:.2f} times stock's error: a known miss in docs/internals/tests.md")
        assert ratio <= 1.5


@pytest.mark.skipif(BACKEND == "triton", reason="on a GPU every scenario runs the Triton kernels")
@pytest.mark.parametrize(
    ("release", "name"),
    [
        (NEW, "grpo-plain-on-policy-lora-no-sampler"),  # interpreted, sampling takes a minute
        extended(NEW, "grpo-plain-on-policy-lora"),
        (NEW, "sft-dora"),
        extended(NEW, "sft-rslora"),
        extended(NEW, "grpo-plain-filtered"),
        extended(NEW, "trainer-gemma3"),
        extended(FIRST, "trainer"),
        extended(NEW, "sft-moe-gpt-oss-experts-balanced"),
        extended(NEW, "sft-moe-qwen3-all-linear-balanced"),
        extended(NEW, "grpo-plain-moe-mixtral-replayed-reentrant-balanced"),
        extended(NEW, "dpo-moe-deepseek-experts"),
    ],
)
def test_through_the_triton_interpreter(runs, release, name, tmp_path):
    with Workers(tmp_path, release, "patched", [name], [{"TRITON_INTERPRET": 1}]) as interpreted:
        patched = interpreted.result(name)
    assert_same_training(patched, runs[release, "stock"].result(name))
    assert_head_ran(patched, SCENARIOS[name], "triton")
    assert_fused(patched, SCENARIOS[name])
    assert_sampled(patched, SCENARIOS[name])
    if paths_of(patched, "sampling") and "sampling" not in SCENARIOS[name].unsaved:
        chooser = "Triton's choice of tokens" if "filtered" in name else "transformers' processors"  # for a bias
        assert set(paths_of(patched, "sampling")) == {("sampling", "ran", each) for each in ("fused layer", chooser)}


@pytest.mark.parametrize(("release", "name"), [extended(OLD, "sft-dft")])
def test_a_loss_that_still_builds_logits_gets_the_log_softmax_kernel(runs, release, name, tmp_path):
    variables = {} if BACKEND == "triton" else {"TRITON_INTERPRET": 1}
    with Workers(tmp_path, release, "patched", [name], [variables]) as workers:
        patched = workers.result(name)
    assert_same_training(patched, runs[release, "stock"].result(name))
    assert ("head", "selective_log_softmax", "ran", "triton") in patched["paths"]
