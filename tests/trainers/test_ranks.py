"""DDP and FSDP against stock: two gloo ranks on loopback, and one or two ranks on a GPU where there is one."""

import functools

import pytest
import torch

from tests.support import extended

from .contract import (
    assert_contract,
    assert_declined,
    assert_fused,
    assert_head_ran,
    assert_no_more_traffic,
    assert_same_training,
    assert_sampled,
    assert_spread_groups_share,
    paths_of,
    whole,
)
from .launch import compared
from .ranks import ranks, two_checked_ranks, two_cpu_ranks, two_ranks_on_one_gpu
from .scenarios import NEW, OLD, SAMPLERS
from .setups import SCENARIOS

REPLICATED = """
    grpo grpo-plain-zero-rank grpo-plain-on-policy-lora-zero-rank grpo-plain-zero-rank-no-checkpointing dpo dpo-lora sft
    sft-lora sft-masked-rank sft-watched-rank sft-saving rloo-lora kto grpo-plain-stream
    grpo-plain-zero-rank-static-graph grpo-plain-on-policy-spread
""".split()  # noqa: SIM905
# Without checkpointing, DDP looks for the parameters in use.
REPLICATED += [f"{name}-no-checkpointing" for name in ("orpo", "online-dpo", "gkd", "distillation", "reward")]
SHARDED = """
    grpo-fsdp grpo-lora-fsdp grpo-plain-zero-rank-fsdp grpo-plain-on-policy-mostly-tied-fsdp
    grpo-plain-on-policy-lora-mostly-tied-fsdp dpo-fsdp dpo-lora-fsdp
    dpo-fsdp-kept dpo-fsdp-wrapped sft-tied-fsdp sft-lora-tied-fsdp sft-fsdp-masked-rank sft-fsdp-watched-rank
    sft-fsdp sft-fsdp-bf16 gkd-fsdp sft-fsdp-finer
""".split()  # noqa: SIM905
# The default run trains these apart from the rest.
USUAL = """
    grpo grpo-plain-on-policy-lora-zero-rank grpo-plain-zero-rank-no-checkpointing dpo-lora sft sft-masked-rank
    sft-watched-rank sft-saving rloo-lora grpo-plain-on-policy-spread grpo-fsdp
    grpo-plain-on-policy-lora-mostly-tied-fsdp dpo-fsdp-wrapped sft-lora-tied-fsdp sft-fsdp-masked-rank
    sft-fsdp-watched-rank sft-fsdp sft-fsdp-bf16 sft-fsdp-finer
""".split()  # noqa: SIM905
OLDER = [
    "grpo-plain-zero-rank",
    "dpo-lora",
    "sft",
    "grpo-plain-on-policy-mostly-tied-fsdp",
    "dpo-fsdp",
    "sft-lora-fsdp",
]
INTERPRETED = ["sft-tied-fsdp", "grpo-plain-on-policy-lora-mostly-tied-fsdp", "sft-moe-mixtral-full-balanced-fsdp"]
TUNED = "grpo-plain", "grpo-plain-on-policy-lora", "dpo", "dpo-lora", "sft", "sft-lora"
ON_A_GPU = {
    "ddp": [f"{name}-bf16" for name in TUNED] + ["sft", "grpo-plain-on-policy-zero-step"],
    "fsdp": [f"{name}-fsdp-bf16" for name in TUNED],
    "other-fsdp": ["sft-tied-fsdp", *INTERPRETED[1:], "sft-fsdp-offloaded", "dpo-fsdp-wrapped", "sft-fsdp1"],
}
SHARING_A_GPU = "grpo-plain-on-policy-lora-zero-rank", "sft", "sft-watched-rank"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """`compared`, once for each group of scenarios."""
    return functools.cache(functools.partial(compared, tmp_path_factory))


def cases(names):
    return [name if name in USUAL else extended(name) for name in names]


def beside(name, names):
    return tuple(each for each in names if (each in USUAL) == (name in USUAL))


def assert_in_step(results, name):
    scenario, (first, second) = SCENARIOS[name], results["patched"][name]
    assert_contract(results, name, scenario)
    assert all(map(torch.equal, map(whole, first["gradients"]), map(whole, second["gradients"])))
    assert first["collectives"] == second["collectives"] > 0
    assert first["wrapper"].startswith("FSDP" if "fsdp" in name else "DistributedDataParallel")
    assert second["samples"] == results["stock"][name][1]["samples"] or scenario.precision
    for patched in first, second:
        if "watched-rank" in name and scenario.trainer in SAMPLERS and patched is first:
            assert {status for _, status, _ in paths_of(patched, "sampling")} == {"declined"}
        else:
            assert_sampled(patched, scenario)
    if scenario.stock_runs.get(NEW):
        assert_declined(second, scenario)
        return
    feature = "packing" if scenario.trainer == "Reward" else "head"
    assert ("training", "ran") in {path[:2] for path in paths_of(second, feature)}
    if "watched-rank" in name:
        assert not first["tokens"]
    else:
        assert 0 < first["tokens"]["run"] < first["tokens"]["stock"] and first["tokens"] != second["tokens"]


@pytest.mark.parametrize("name", cases(REPLICATED))
def test_ddp(trained, name):
    results = trained(beside(name, REPLICATED), two_cpu_ranks)
    assert_in_step(results, name)
    first, second = results["patched"][name]
    assert_head_ran(second, SCENARIOS[name], "torch")
    assert (second["tokens"]["backward"] == 0) == ("zero-rank" in name or "masked-rank" in name)
    assert_no_more_traffic(first, results["stock"][name][0])


def test_a_group_that_lies_on_both_ranks_shares_its_prompt_on_each(trained):
    name = "grpo-plain-on-policy-spread"
    assert_spread_groups_share(trained(beside(name, REPLICATED), two_cpu_ranks)["patched"][name])


@pytest.mark.parametrize("name", cases(SHARDED[:-1]))
def test_fsdp(trained, name):
    results = trained(beside(name, SHARDED), two_checked_ranks)
    assert_in_step(results, name)
    first, second = results["patched"][name]
    if not SCENARIOS[name].stock_runs:
        assert_head_ran(second, SCENARIOS[name], "torch")
    if "mostly-tied" in name:
        assert ("training", "not-needed", "ranks-in-step") in paths_of(first, "skip-zero")
    assert_no_more_traffic(first, results["stock"][name][0])


def test_a_head_that_is_sharded_alone(trained):
    """There TRL 1.20's own head gives a wrong gradient, so the yardstick is stock as it is sharded by default."""
    results = trained(beside("sft-fsdp", SHARDED), two_checked_ranks)
    assert_same_training(results["patched"]["sft-fsdp-finer"][0], results["stock"]["sft-fsdp"][0])
    assert_head_ran(results["patched"]["sft-fsdp-finer"][0], SCENARIOS["sft-fsdp"], "torch")


@pytest.mark.extended
@pytest.mark.parametrize("name", OLDER)
def test_on_an_older_trl(trained, name):
    assert_in_step(trained(tuple(OLDER), two_cpu_ranks, OLD), name)


@pytest.mark.extended
@pytest.mark.parametrize("name", INTERPRETED)
def test_the_fused_layer_under_fsdp(trained, name):
    results = trained(tuple(INTERPRETED), two_checked_ranks, TRITON_INTERPRET=1)
    assert_in_step(results, name)
    for patched in results["patched"][name]:
        assert_head_ran(patched, SCENARIOS[name], "triton")
        assert_fused(patched, SCENARIOS[name])


def one_rank():
    return ranks(1)


@pytest.mark.gpu
@pytest.mark.parametrize(("group", "name"), [(group, name) for group, names in ON_A_GPU.items() for name in names])
def test_the_triton_path_under_each_wrapper(trained, group, name):
    results, scenario = trained(tuple(ON_A_GPU[group]), one_rank), SCENARIOS[name]
    assert_contract(results, name, scenario)
    (patched,) = results["patched"][name]
    assert patched["wrapper"].startswith("DistributedDataParallel" if group == "ddp" else ("FSDP", "FullySharded"))
    if scenario.stock_runs:
        assert_declined(patched, scenario)
        return
    assert_head_ran(patched, scenario, "triton")
    assert patched["tokens"]["run"] < patched["tokens"]["stock"]
    assert_fused(patched, scenario)
    if scenario.precision:
        assert ("training", "ran", "fused layer, as a CUDA graph") in paths_of(patched, "layers")


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHARING_A_GPU)
def test_ddp_on_two_gloo_ranks_that_share_the_gpu(trained, name):
    results = trained(SHARING_A_GPU, two_ranks_on_one_gpu)
    assert_in_step(results, name)
    first, second = results["patched"][name]
    for patched in (second,) if "watched-rank" in name else (first, second):
        assert_head_ran(patched, SCENARIOS[name], "triton")
        assert_fused(patched, SCENARIOS[name])
    assert (second["tokens"]["backward"] == 0) == ("zero-rank" in name)
    assert_no_more_traffic(first, results["stock"][name][0])
