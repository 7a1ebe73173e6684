"""Saved and adapted heads under DDP and FSDP, on two ranks."""

import pytest
import torch

from .contract import assert_head_ran
from .ranks import two_checked_ranks, two_cpu_ranks
from .scenarios import SCENARIOS
from .test_ranks import assert_in_step, trained  # noqa: F401

REPLICATED = "grpo-plain-saved-zero-rank", "trainer-on-head-no-checkpointing", "dpo-saved"
SHARDED = "trainer-saved-fsdp", "trainer-on-head-fsdp", "sft-tokens-fsdp", "dpo-saved-fsdp"


@pytest.mark.extended
@pytest.mark.parametrize("name", REPLICATED + SHARDED[:-1])
def test_in_step_and_as_stock(trained, name):  # noqa: F811
    results = trained(SHARDED, two_checked_ranks) if name in SHARDED else trained(REPLICATED, two_cpu_ranks)
    assert_in_step(results, name)
    assert_head_ran(results["patched"][name][1], SCENARIOS[name], "torch")


@pytest.mark.extended
def test_a_saved_head_that_is_sharded_alone(trained):  # noqa: F811
    """There TRL 1.20's own head gives a wrong gradient, so the yardstick is stock under DDP."""
    ours = trained(SHARDED, two_checked_ranks)["patched"]["dpo-saved-fsdp"][0]
    theirs = trained(REPLICATED, two_cpu_ranks)["stock"]["dpo-saved"][0]
    torch.testing.assert_close(ours["gradients"], theirs["gradients"], rtol=1e-3, atol=1e-5)
    assert_head_ran(ours, SCENARIOS["dpo-saved-fsdp"], "torch")
