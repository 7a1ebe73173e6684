"""Each trainer's samples on two ranks. Only the sampler is on, so that no other saving can hide its collectives."""

import functools

import pytest
import torch

from patchkit.engine.sample.ranks import GATHERED, IN_STEP
from tests.support import with_deepspeed

from .contract import assert_no_more_traffic, assert_same_gradients, assert_sampled, paths_of
from .launch import compared
from .ranks import two_checked_ranks, two_zero_ranks
from .setups import SAMPLING, SCENARIOS

APART = SAMPLING[:4]
GROUPS = {
    "fsdp": [f"{name}-sampling-fsdp" for name in SAMPLING] + [f"{name}-sampling-fsdp-apart" for name in APART],
    "zero3": [f"{name}-sampling-zero3" for name in ("grpo-plain", "online-dpo", "gkd-on-policy", "distillation")]
    + ["online-dpo-sampling-zero3-apart"],  # stock GRPO fails there on TRL 1.20, in its own head's backward pass
    "zero": ["distillation-sampling-zero1", "online-dpo-sampling-zero2"],
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, request):
    """The selected scenarios of a group."""

    @functools.cache
    def results(group):
        selected = [item.callspec.params for item in request.session.items if item.path == request.path]
        names = [params["name"] for params in selected if params["group"] == group]
        if group == "fsdp":
            return compared(tmp_path_factory, names, two_checked_ranks)
        return compared(tmp_path_factory, names, two_zero_ranks, paths=with_deepspeed())

    return results


@pytest.mark.extended
@pytest.mark.parametrize(("group", "name"), [(group, name) for group, names in GROUPS.items() for name in names])
def test_each_rank_has_stocks_samples(trained, group, name):
    results = trained(group)
    for patched, stock in zip(results["patched"][name], results["stock"][name], strict=True):
        assert patched["samples"] == stock["samples"]
        assert torch.equal(patched["random_state"], stock["random_state"])
        assert_sampled(patched, SCENARIOS[name])
        assert_same_gradients(patched, stock)
        assert_no_more_traffic(patched, stock)
        ways = {way for _, _, way in paths_of(patched, "sampling")} & {GATHERED, IN_STEP}
        is_gathered = group == "fsdp" and "seq-kd" not in name  # whose teacher is not sharded
        assert ways == ({IN_STEP} if "apart" in name else {GATHERED} if is_gathered else set())
