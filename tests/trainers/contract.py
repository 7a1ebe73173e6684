"""Hold workers' results to the contract in docs/reference/contract.md."""

import math
import re

import pytest
import torch
from packaging.version import Version

from tests.trainers import luck
from tests.trainers.scenarios import (
    DISTILLERS,
    MEAN_LOGITS,
    NEW,
    NO_CALL,
    SAMPLERS,
    float32_twin,
)

BACKEND = "triton" if torch.cuda.is_available() else "torch"
WITH_REFERENCE = ("GRPO", "RLOO", "DPO", "KTO", "OnlineDPO")
CHOOSERS = {"transformers' processors", "Triton's choice of tokens"}
TIMINGS = ("time", "per_second")
# Averages of each micro-batch's minimum or maximum, which regrouping moves as another shuffle would.
BY_MICRO_BATCH = re.compile(r"(clip_ratio|sampling)/.*(min|max)")


def whole(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients.values()]).double()


def over_padding(scenario, release):
    """The logged keys that stock takes over padding too."""
    sums_all_logits = scenario.trainer == "KTO" and Version(release) < Version("1.9")
    is_padded = scenario.twist != "even_rows" and not scenario.stock_runs
    return MEAN_LOGITS if sums_all_logits and is_padded else scenario.over_padding


def assert_same_gradients(patched, stock):
    assert len(patched["gradients"]) == len(stock["gradients"]) == 3
    for ours, theirs in zip(patched["gradients"], stock["gradients"], strict=True):
        assert ours.keys() == theirs.keys()
        floor = 1e-6 * whole(theirs).norm()
        for name, gradient in theirs.items():
            assert (ours[name] - gradient).norm() <= 1e-4 * gradient.norm() + floor, name


def assert_same_training(patched, stock, over_padding=()):
    """The float32 contract."""
    assert_same_gradients(patched, stock)
    regrouped = any(path[1:3] == ("regrouping", "ran") for path in patched["paths"])
    for ours, theirs in zip(patched["logs"], stock["logs"], strict=True):
        assert ours.keys() == theirs.keys()
        for key, value in theirs.items():
            if value is None:
                assert ours[key] is None, key
            elif key in over_padding or (regrouped and BY_MICRO_BATCH.fullmatch(key)):
                assert math.isfinite(ours[key]) == math.isfinite(value), key  # other scenarios check more
            elif not any(word in key for word in TIMINGS):
                assert ours[key] == pytest.approx(value, rel=1e-4, abs=1e-5, nan_ok=True), key
    assert patched["table"] == stock["table"]
    assert patched["samples"] == stock["samples"]
    assert torch.equal(patched["random_state"], stock["random_state"])
    assert patched["checkpoint"] == stock["checkpoint"]
    assert not patched["checkpoint_names_patchkit"]


def error_ratios(patched, stock, exact):
    """At each step, the patched gradient's error against float32 over stock's own."""
    assert [entry.keys() for entry in patched["logs"]] == [entry.keys() for entry in stock["logs"]]
    if exact["routing"]:
        luck.assert_no_near_ties(stock, exact)
    if exact["weights"]:
        luck.assert_many_tokens_count(exact)
    ratios = []
    for steps in zip(patched["gradients"], stock["gradients"], exact["gradients"], strict=True):
        ours, theirs, truth = map(whole, steps)
        assert 0 < (theirs - truth).norm() < 0.5 * truth.norm(), "the runs are not comparable"
        ratios.append(float((ours - truth).norm() / (theirs - truth).norm()))
    return ratios


def assert_contract(results, name, scenario):
    """On the first rank's results, in the scenario's precision."""
    patched, stock = results["patched"][name][0], results["stock"][name][0]
    if scenario.precision in ("bf16", "fp16"):
        assert max(error_ratios(patched, stock, results["stock"][float32_twin(name)][0])) <= 1.5
    else:
        assert_same_training(patched, stock, scenario.over_padding)


def assert_declined(patched, scenario):
    status, reason = scenario.stock_runs[NEW]
    paths = paths_of(patched, "head")
    assert any(path[1] == status and reason == path[2] for path in paths), paths
    assert not any(path[:2] == ("training", "ran") for path in paths), paths


def stages_of(scenario):
    """The passes that go through the engine."""
    stages = {"training", "no-grad"}
    if scenario.config.get("label_smoothing_factor") or scenario.twist == "own_loss_function":
        return {"no-grad"}  # TRL takes that loss from the logits, and only its metrics from the head
    if scenario.trainer in WITH_REFERENCE and scenario.lora is None and scenario.config.get("beta") != 0:
        stages |= set() if scenario.config.get("precompute_ref_log_probs") else {"reference model"}
        stages -= {"no-grad"} if scenario.trainer == "OnlineDPO" else set()  # it has no evaluation
    return stages | ({"teacher"} if scenario.trainer in DISTILLERS else set())


def assert_head_ran(patched, scenario, backend):
    """In every pass."""
    stages = set() if scenario.trainer == "Reward" else stages_of(scenario)
    assert set(paths_of(patched, "head")) == {(stage, "ran", backend) for stage in stages}


def assert_fused(patched, scenario):
    """In every pass."""
    stages = stages_of(scenario)
    paths = [path for path in paths_of(patched, "layers") if path[0] in stages]
    assert {stage for stage, *_ in paths} == stages, paths
    if scenario.model.startswith("moe-") and "deepseek" in scenario.model:  # latent attention has no fused form
        assert {stage for stage, _, detail in paths if detail == "fused routed experts"} == stages, paths
        assert {detail for _, status, detail in paths if status == "declined"} == {"unfused-form"}, paths
    else:
        assert {stage for stage, _, detail in paths if detail.startswith("fused layer")} == stages, paths
        assert all(detail.startswith(("fused layer", "last layers on the scored")) for *_, detail in paths), paths


def assert_sampled(patched, scenario):
    """Each call of `generate` went through the sampler, or each gave the reason that the scenario expects."""
    paths, reason = paths_of(patched, "sampling"), scenario.unsaved.get("sampling")
    generates = scenario.trainer in SAMPLERS or scenario.twist == "generates_to_log"
    if not generates or reason == NO_CALL or (scenario.only and "sampling" not in scenario.only):
        assert not paths, paths
    elif reason := "own-generate" if scenario.precision else reason:
        assert {detail for _, status, detail in paths if status != "ran"} == {reason}, paths
        is_of_some_calls = reason in ("neftune", "rope-rescales")  # in training only, or for long prompts only
        assert bool(patched["tokens"]["sampled"]) <= is_of_some_calls
    else:
        assert {path[:2] for path in paths} == {("sampling", "ran")}, paths
        calls = sum(count for key, count in patched["calls"].items() if key[-1] in CHOOSERS)
        assert patched["tokens"]["sampled"] > calls >= len(patched["samples"]) > 0


def assert_no_more_traffic(patched, stock):
    """In each step, at most stock's collective calls and bytes."""
    for ours, theirs in zip(patched["traffic"], stock["traffic"], strict=True):
        assert 0 < len(ours) <= len(theirs)
        assert sum(call.bytes for call in ours) <= sum(call.bytes for call in theirs)


def assert_spread_groups_share(ranks):
    """The last generation batch, which is the evaluation's, is one prompt for all ranks, as each before it was."""
    for patched in ranks:
        assert len(set(map(str, patched["table"][0]))) == 1
        outcomes = {path[1:] for path in paths_of(patched, "shared-prompt") if path[0] == "training"}
        assert outcomes == {("ran", "by token ids")}


def paths_of(patched, feature):
    return [path[1:] for path in patched["paths"] if path[0] == feature]


def assert_savings(patched, scenario):
    """Each saving ran, or gave the reason that the scenario expects, and the tokens bear that out."""
    savings = {"GRPO": 4, "RLOO": 4, "SFT": 1, "GKD": 1}.get(scenario.trainer, 2)
    stages = stages_of(scenario)
    ran = set()
    for saving in ("packing", "shared-prompt", "skip-zero", "regrouping")[:savings]:
        feature = "shared-prompt" if saving == "regrouping" else saving
        wanted = {"regrouping": {"regrouping"}, "skip-zero": {"training"}}.get(saving, stages)
        paths = [path for path in paths_of(patched, feature) if path[0] in wanted]
        ran_in = {stage for stage, status, _ in paths if status == "ran"}
        if scenario.only and feature not in scenario.only:
            assert not paths, paths
        elif saving in scenario.unsaved:
            assert any(scenario.unsaved[saving] == reason for *_, reason in paths), paths
            by_chance = scenario.unsaved[saving] in ("no-idle-rows", "no-shared-prefix")
            assert not ran_in & {"training", "regrouping"} or by_chance, paths
        else:
            assert ran_in == wanted and all(status != "declined" for _, status, _ in paths), (saving, paths)
            ran.add(saving)
    if (
        scenario.model.startswith("moe-")
        and savings == 4
        and "skip-zero" not in ran
        and not (scenario.config["beta"] or scenario.only)
    ):
        assert ("head", "ran", "forward only") in paths_of(patched, "skip-zero")
    tokens = patched["tokens"]
    assert tokens["backward"] <= tokens["run"] <= tokens["stock"]
    needs_all = scenario.twist == "even_rows" or tokens["projected"] == tokens["stock"]  # as for an old SFT's entropy
    assert tokens["run"] < tokens["stock"] or "packing" not in ran or needs_all
