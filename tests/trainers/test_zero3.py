"""Real DeepSpeed with ZeRO-3, against stock: two gloo ranks on CPUs, and one or two ranks on a GPU."""

import functools
import re

import pytest

from tests.support import extended, with_deepspeed

from .contract import (
    assert_contract,
    assert_declined,
    assert_fused,
    assert_head_ran,
    assert_no_more_traffic,
    assert_sampled,
    paths_of,
)
from .launch import compared
from .ranks import ranks, two_ranks_on_one_gpu, two_zero_ranks
from .scenarios import NEW, OLD
from .setups import SCENARIOS

# A star stands for "-partitioned".
GROUPS = {
    "usual": "grpo* dpo-lora*-by-name sft*-declining",
    "trainers": "grpo-lora* rloo* dpo*-by-name sft-lora* trainer* kto* orpo* gkd* reward*",
    "models": """
        sft-tied* sft-lora-tied* sft-hybrid* sft-moe-balanced* trainer*-adapted-head dpo-lora*-saved-head sft*-bf16
    """,
    "settings": """
        sft*-unchecked dpo-lora*-unchecked sft-lora*-reentrant sft*-offloaded dpo-lora*-offloaded sft-lora*-persistent
        sft*-leaves
    """,
    "uneven": "sft-masked-rank* grpo-plain-on-policy-lora-mostly-tied* dpo*-declining grpo*-declining",
    "older": "grpo* dpo-lora* sft*-declining",
    "interpreted": "sft-tied*-brief dpo-lora*-unfused-brief sft-moe-mixtral-full-balanced*-brief",
    "declined": "sft-watched-rank* sft*-coarse",
    "one-gpu-rank": "sft*-offloaded grpo-plain-on-policy-lora* dpo*-bf16",
    "two-gpu-ranks": "sft*-declining dpo-lora*-unfused",
}
GROUPS = {group: names.replace("*", "-partitioned").split() for group, names in GROUPS.items()}
RANKS = {"one-gpu-rank": functools.partial(ranks, 1), "two-gpu-ranks": two_ranks_on_one_gpu}
VOTE = ("allreduce", 12)


def cases(*groups):
    return [(group, name) for group in groups for name in GROUPS[group]]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def train(group):
        setup = RANKS.get(group, two_zero_ranks), OLD if group == "older" else NEW, with_deepspeed()
        variables = {"TRITON_INTERPRET": 1} if group == "interpreted" else {}
        return compared(tmp_path_factory, GROUPS[group], *setup, **variables)

    return train


def assert_fast(results, name, backend):
    scenario, every = SCENARIOS[name], results["patched"][name]
    assert_contract(results, name, scenario)
    for patched, stock in zip(every, results["stock"][name], strict=True):
        assert patched["wrapper"] == "DeepSpeedEngine" and patched["traffic"] == every[0]["traffic"]
        assert patched["samples"] == stock["samples"] or scenario.precision
        assert 0 < patched["tokens"]["run"] < patched["tokens"]["stock"]
        assert_sampled(patched, scenario)
        if "declining" in name:
            reason = "foreign-layers" if patched is every[0] else "other-rank"
            assert {("training", "ran", backend), ("training", "declined", reason)} <= {*paths_of(patched, "head")}
        else:
            assert_head_ran(patched, scenario, backend)
        if len(every) > 1 and not re.search("declining|persistent", name):  # as planner.md lists
            assert_no_more_traffic(patched, stock)
        if backend == "triton" and "unfused" in name:
            outcomes = {(status, detail.partition(",")[0]) for _, status, detail in paths_of(patched, "layers")}
            assert {("ran", "fused layer"), ("not-needed", "unfused-ranks")} <= outcomes
        elif backend == "triton" and "mixtral" in name:  # DeepSpeed has a backward hook on its block of experts
            assert {"fused attention", "fused routed experts"} <= {path[2] for path in paths_of(patched, "layers")}
        elif backend == "triton":
            assert_fused(patched, scenario)


@pytest.mark.parametrize(
    ("group", "name"),
    [*cases("usual"), *(extended(*case) for case in cases("trainers", "models", "settings", "uneven", "older"))],
)
def test_two_ranks(trained, group, name):
    assert_fast(trained(group), name, "torch")


def test_a_step_in_which_one_rank_declines_takes_one_vote(trained):
    patched = trained("usual")["patched"]["sft-partitioned-declining"][0]
    assert [step.count(VOTE) for step in patched["traffic"]] == [2, 1, 2]


@pytest.mark.extended
def test_each_layer_is_gathered_once_a_pass_and_the_head_once_for_both(trained):
    patched = trained("settings")["patched"]["sft-partitioned-unchecked"][0]
    names = [[call.name for call in step] for step in patched["traffic"]]
    gathers = [step.count("allgather_base") for step in names]
    units = 2 + 2  # the layers, the embeddings and the last norm
    assert gathers[2] == 2 * (2 * units + 1), names


@pytest.mark.extended
@pytest.mark.parametrize(("group", "name"), cases("interpreted"))
def test_the_fused_layer(trained, group, name):
    assert_fast(trained(group), name, "triton")


@pytest.mark.extended
def test_what_runs_as_stock_costs_one_vote_a_step(trained):
    results = trained("declined")
    for name in GROUPS["declined"]:
        assert_contract(results, name, SCENARIOS[name])
        (patched, _), (stock, _) = results["patched"][name], results["stock"][name]
        assert not patched["tokens"]
        for ours, theirs in zip(patched["traffic"], stock["traffic"], strict=True):
            assert sorted(ours) == sorted([*theirs, VOTE])
    assert_declined(patched, SCENARIOS[name])


@pytest.mark.gpu
@pytest.mark.parametrize(("group", "name"), cases(*RANKS))
def test_on_a_gpu(trained, group, name):
    assert_fast(trained(group), name, "triton")
    if SCENARIOS[name].precision:
        (patched,) = trained(group)["patched"][name]
        assert ("training", "ran", "fused layer, as a CUDA graph") in paths_of(patched, "layers")
