"""Regrouping leaves the logged means, and the report's count of stock's tokens, as an unpatched run has them."""

import functools

import pytest
import trl

import patchkit
from patchkit.replacements.groups import regroup

from . import tiny
from .contract import assert_same_training, paths_of
from .launch import compared
from .ranks import two_cpu_ranks
from .scenarios import NEW, OLD
from .test_allow_lists import generation_batch

ALONE = "tokens", "sequences", "cispo", "vespo", "padded", "two-steps", "rloo"
TWO_RANKS = "tokens", "tokens-one-rank", "rloo-one-rank"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return functools.cache(functools.partial(compared, tmp_path_factory, module="tests.trainers.uneven"))


def regrouped(result):
    return ("regrouping", "ran", "by prompt") in paths_of(result, "shared-prompt")


@pytest.mark.parametrize("name", ALONE)
def test_the_logs_and_the_count_are_stocks(trained, name):
    (patched,), (stock,) = (workers[name] for workers in map(trained(ALONE).get, ("patched", "stock")))
    assert regrouped(patched)
    assert_same_training(patched, stock)
    assert patched["tokens"]["stock"] == stock["positions"]
    if name == "tokens":
        means = [key for key in stock["logs"][0] if key.endswith("mean") or "frac_modified" in key]
        assert all(any(log[key] for log in stock["logs"][:3]) for key in ["kl", *means])


@pytest.mark.extended
@pytest.mark.parametrize("release", [NEW, OLD])
@pytest.mark.parametrize("name", TWO_RANKS)
def test_on_two_ranks_of_which_one_may_not_regroup(trained, name, release):
    results = trained(TWO_RANKS, two_cpu_ranks, release)
    assert list(map(regrouped, results["patched"][name])) == ["one-rank" not in name, True]
    for patched, stock in zip(results["patched"][name], results["stock"][name], strict=True):
        assert_same_training(patched | {"paths": results["patched"][name][1]["paths"]}, stock)
        assert patched["tokens"]["stock"] == stock["positions"]


@pytest.mark.usefixtures("planner")
def test_a_mean_that_the_rules_have_not_weighted_keeps_the_rows_in_place(tmp_path):
    """This process has stock's loss."""
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "num_generations": 2}
    args = trl.GRPOConfig(str(tmp_path), bf16=False, use_cpu=True, report_to="none", **sizes)
    data = tiny.dataset("GRPO", 8)
    trainer = trl.GRPOTrainer(tiny.model("llama"), tiny.reward, args, data, processing_class=tiny.tokenizer())
    with pytest.warns(patchkit.PatchkitWarning, match="loss-trial]"):
        assert regroup.regroup_rows(trainer, generation_batch())["notes"] == list("abcdefgh")
