"""Real DeepSpeed with ZeRO-1 and ZeRO-2, against stock: two gloo ranks on CPUs, and one or two ranks on a GPU."""

import functools

import pytest
import torch

from tests.support import extended, with_deepspeed

from .contract import (
    assert_contract,
    assert_declined,
    assert_fused,
    assert_head_ran,
    assert_no_more_traffic,
    assert_sampled,
    assert_savings,
    assert_spread_groups_share,
    paths_of,
    whole,
)
from .launch import compared
from .ranks import ranks, two_ranks_on_one_gpu, two_zero_ranks
from .scenarios import NEW, OLD
from .setups import SCENARIOS, TUNED, UNSTUDIED

SPREAD = "grpo-plain-on-policy-spread-zero2"
GROUPS = {
    "usual": f"{SPREAD} grpo-plain-on-policy-lora-zero-rank-zero2 dpo-zero2-offload sft-lora-zero1",
    "stages": " ".join(f"{name}-zero{kind}" for name in TUNED for kind in ("1", "2", "1-offload", "2-offload")),
    "uneven": """
        grpo-plain-zero-rank-zero2 grpo-plain-zero-rank-zero1-overlapped grpo-plain-zero-rank-zero2-offload
        grpo-plain-zero-rank-no-checkpointing-zero2 grpo-plain-on-policy-lora-two-passes-zero2 sft-masked-rank-zero2
        sft-watched-rank-zero2 sft-watched-layer-zero2
    """,
    "others": """
        grpo-zero0 grpo-lora-zero2 sft-tied-zero2 grpo-plain-on-policy-lora-reentrant-zero2 sft-zero2-unaccumulated
        rloo-zero2 kto-zero2 gkd-zero2 reward-zero2
    """,
    "halves": """
        grpo-plain-zero2-bf16 dpo-lora-zero1-bf16 sft-zero2-offload-bf16 sft-zero2-scaled-fp16 sft-zero2-autocast-bf16
        grpo-plain-on-policy-lora-zero2-scaled-fp16 grpo-plain-on-policy-lora-two-passes-zero2-autocast-bf16
    """,
    "interpreted": """
        sft-watched-layer-zero2 sft-watched-layer-zero2-one-bucket sft-watched-rank-zero2 dpo-lora-zero1-offload
        grpo-plain-on-policy-lora-zero-rank-zero2 sft-moe-mixtral-full-balanced-zero2
    """,
    "older": "grpo-plain-zero-rank-zero2 dpo-zero1 sft-lora-zero2",
    "declined": " ".join(f"sft-zero2-{name}" for name in (*UNSTUDIED, "watched-engine")),
    "one-gpu-rank": "sft-zero2-offload grpo-plain-on-policy-lora-zero1 dpo-zero2-bf16",
    "two-gpu-ranks": "sft-watched-layer-zero2 grpo-plain-on-policy-lora-zero-rank-zero2",
}
RANKS = {"one-gpu-rank": functools.partial(ranks, 1), "two-gpu-ranks": two_ranks_on_one_gpu}


def cases(*groups):
    return [(group, name) for group in groups for name in GROUPS[group].split()]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def train(group):
        setup = RANKS.get(group, two_zero_ranks), OLD if group == "older" else NEW, with_deepspeed()
        variables = {"TRITON_INTERPRET": 1} if group == "interpreted" else {}
        return compared(tmp_path_factory, GROUPS[group].split(), *setup, **variables)

    return train


def assert_as_stock(results, name):
    assert_contract(results, name, SCENARIOS[name])
    for patched, stock in zip(results["patched"][name], results["stock"][name], strict=True):
        assert patched["wrapper"] == "DeepSpeedEngine"
        assert patched["samples"] == stock["samples"] or SCENARIOS[name].precision
        assert_no_more_traffic(patched, stock)


def assert_fast(results, name, backend):
    """The last rank is never the one that is watched."""
    scenario, every = SCENARIOS[name], results["patched"][name]
    assert_head_ran(last := every[-1], scenario, backend)
    assert_sampled(last, scenario)
    assert 0 < last["tokens"]["run"] < last["tokens"]["stock"]
    assert (last["tokens"]["backward"] == 0) == ("zero-rank" in name or "masked-rank" in name)
    if "watched" in name:
        assert ("training", "ran") not in {path[:2] for path in paths_of(every[0], "packing")}
    elif scenario.trainer in ("GRPO", "DPO", "SFT") and name != SPREAD:
        assert_savings(every[0], scenario)
    if backend == "triton":
        assert_fused(last, scenario)


@pytest.mark.parametrize(
    ("group", "name"),
    [*cases("usual"), *(extended(*case) for case in cases("stages", "uneven", "others", "halves", "older"))],
)
def test_two_ranks(trained, group, name):
    assert_as_stock(trained(group), name)
    assert_fast(trained(group), name, "torch")


def test_the_recorded_gradients_are_those_that_deepspeed_steps_with(trained):
    for name in GROUPS["usual"].split():
        stock = trained("usual")["stock"][name][0]
        norms = [float(whole(gradients).norm()) for gradients in stock["gradients"]]
        assert norms == pytest.approx([log["grad_norm"] for log in stock["logs"][:3]], rel=1e-4)
        size = whole(stock["gradients"][0]).numel() * torch.float32.itemsize
        assert all(sum(call.bytes for call in step) >= 2 * size for step in stock["traffic"])  # reduced, and gathered


def test_a_group_that_lies_on_both_ranks_shares_its_prompt_on_each(trained):
    assert_spread_groups_share(trained("usual")["patched"][SPREAD])


@pytest.mark.extended
@pytest.mark.parametrize(("group", "name"), cases("interpreted"))
def test_the_fused_layer(trained, group, name):
    assert_as_stock(trained(group), name)
    assert_fast(trained(group), name, "triton")


@pytest.mark.extended
@pytest.mark.parametrize(("group", "name"), cases("declined"))
def test_what_changes_the_engines_forward_runs_as_stock(trained, group, name):
    assert_as_stock(trained(group), name)
    assert_declined(trained(group)["patched"][name][0], SCENARIOS[name])


@pytest.mark.gpu
@pytest.mark.parametrize(("group", "name"), cases(*RANKS))
def test_on_a_gpu(trained, group, name):
    assert_as_stock(trained(group), name)
    assert_fast(trained(group), name, "triton")
    if SCENARIOS[name].precision:
        (patched,) = trained(group)["patched"][name]
        assert ("training", "ran", "fused layer, as a CUDA graph") in paths_of(patched, "layers")
