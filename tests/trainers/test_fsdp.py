"""FSDP2 with its own activation checkpointing, with 4-bit weights and beside a teacher."""

import functools
import importlib.util
import re

import pytest

from tests.support import extended, installed, with_deepspeed

from .contract import assert_contract, assert_fused, assert_head_ran, assert_no_more_traffic, paths_of
from .launch import compared
from .ranks import two_checked_ranks, two_ranks_on_one_gpu, two_zero_ranks
from .scenarios import NEW, OLD
from .setups import SCENARIOS
from .test_ranks import one_rank

GKD, DISTILLATION, QLORA = "gkd-fsdp-given", "distillation-replayed-fsdp", "sft-lora-fsdp-quantised"
FEW = f"{QLORA}-watched-rank-wrapped", f"{GKD}-teacher-watched-rank"
TAUGHT = tuple(
    f"{name}{variant}"
    for name in (GKD, DISTILLATION)
    for variant in ("", "-lora", "-tied", "-watched-rank", "-teacher", "-teacher-lora", "-teacher-bf16")
)
TAUGHT += f"{DISTILLATION}-teacher-watched-rank", f"{GKD}-teacher-finer"
QUANTISED = f"{QLORA}-bytes", f"{QLORA}-bf16", "dpo-lora-fsdp-quantised", "grpo-plain-on-policy-lora-fsdp-quantised"
QUANTISED += ("sft-lora-tied-fsdp-watched-rank",)
INTERPRETED = "dpo-fsdp-wrapped", *(f"sft-fsdp-wrapped-{x}" for x in ("watched-rank", "unfused-rank", "to-host"))
INTERPRETED += f"{QLORA}-wrapped", f"{GKD}-teacher", f"{DISTILLATION}-teacher"
PARTITIONED = tuple(f"gkd-partitioned-given{x}" for x in ("", "-lora", "-declining", "-watched-teacher"))
ON_A_GPU = "sft-lora-fsdp-wrapped-bf16", f"{GKD}-teacher-bf16", f"{DISTILLATION}-teacher-bf16"
SHARING_A_GPU = "sft-fsdp-wrapped-watched-rank", f"{GKD}-teacher"
HAS_BITSANDBYTES = importlib.util.find_spec("bitsandbytes") is not None


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def train(names, ranks=two_checked_ranks, **options):
        needs_it = not HAS_BITSANDBYTES and any("quantised" in name for name in names)
        paths = [installed("bitsandbytes==0.50.2")] if needs_it else with_deepspeed() if names is PARTITIONED else []
        return compared(tmp_path_factory, names, ranks, paths=paths, **options)

    return train


def assert_as_stock(results, name, backend):
    """On a rank that is watched the head must decline, and on the last it must run."""
    scenario, patched = SCENARIOS[name], results["patched"][name]
    assert_contract(results, name, scenario)
    assert_head_ran(patched[-1], scenario, backend)
    assert patched[-1]["wrapper"].startswith("FSDP")
    assert 0 < patched[-1]["tokens"]["run"] < patched[-1]["tokens"]["stock"]
    assert bool(patched[0]["tokens"]["run"]) != ("watched-rank" in name)
    if backend == "triton":
        assert_fused(patched[-1], scenario)
    if len(patched) > 1:
        assert patched[0]["traffic"] == patched[1]["traffic"]
        assert_no_more_traffic(patched[0], results["stock"][name][0])


@pytest.mark.parametrize(
    ("group", "name"),
    [*((FEW, name) for name in FEW), *(extended(group, name) for group in (TAUGHT, QUANTISED) for name in group)],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_on_two_ranks(trained, group, name):
    assert_as_stock(trained(group), name, "torch")


@pytest.mark.extended
@pytest.mark.parametrize("release", [NEW, OLD])
def test_with_a_head_that_is_sharded_alone_all_ranks_decline_together(trained, release):
    results = trained((name := "sft-fsdp-finer-watched-rank",), release=release)
    assert_contract(results, name, SCENARIOS[name])
    codes = [{path[2] for path in paths_of(each, "head") if path[0] == "training"} for each in results["patched"][name]]
    assert codes == [{"foreign-head"}, {"other-rank"}]


@pytest.mark.extended
@pytest.mark.parametrize("name", [*INTERPRETED, FEW[0]])
def test_through_the_triton_interpreter(trained, name):
    results = trained((*INTERPRETED, FEW[0]), TRITON_INTERPRET=1)
    assert_as_stock(results, name, "triton")
    if "unfused-rank" in name:
        assert ("training", "not-needed", "unfused-code") in paths_of(results["patched"][name][0], "layers")


@pytest.mark.extended
@pytest.mark.parametrize("name", [f"{GKD}-teacher", f"{DISTILLATION}-teacher"])
def test_on_an_older_trl(trained, name):
    assert_as_stock(trained((f"{GKD}-teacher", f"{DISTILLATION}-teacher"), release=OLD), name, "torch")


@pytest.mark.extended
@pytest.mark.parametrize("name", PARTITIONED)
def test_gkd_under_zero_3(trained, name):
    results = trained(PARTITIONED, two_zero_ranks)
    assert_contract(results, name, SCENARIOS[name])
    first, second = results["patched"][name]
    assert first["traffic"] == second["traffic"]
    ran = {stage for stage, status, _ in paths_of(second, "head") if status == "ran"}
    assert "training" in ran and ("teacher" in ran) != ("watched" in name)
    if name in PARTITIONED[:2]:
        assert_no_more_traffic(first, results["stock"][name][0])


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*ON_A_GPU, f"{QLORA}-wrapped-bf16"])
def test_on_one_nccl_rank(trained, name):
    if "quantised" in name and not HAS_BITSANDBYTES:
        pytest.skip("needs bitsandbytes")
    results = trained(ON_A_GPU + (f"{QLORA}-wrapped-bf16",) * HAS_BITSANDBYTES, one_rank)
    assert_as_stock(results, name, "triton")
    assert ("training", "ran", "fused layer, as a CUDA graph") in paths_of(results["patched"][name][0], "layers")


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHARING_A_GPU)
def test_on_two_gloo_ranks_that_share_the_gpu(trained, name):
    results = trained(SHARING_A_GPU, two_ranks_on_one_gpu)
    log = (results["stock"].folder / "log").read_text()
    if not results["stock"].succeeded() and (
        lacking := re.search(r"(?i)Error: (?=.*gloo).*(support|cannot use).*", log)
    ):
        pytest.skip(f"stock cannot run so: {lacking[0]}")
    assert_as_stock(results, name, "triton")
