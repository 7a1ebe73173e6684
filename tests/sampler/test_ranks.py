"""`patchkit.generate` on sharded models, with ranks that differ. sharded.py says what each word of a case means."""

import contextlib
import re

import pytest
import torch

from patchkit.engine.run.steps import IMAGES
from patchkit.engine.sample.ranks import GATHERED, IN_STEP
from tests.support import with_deepspeed
from tests.trainers.launch import Workers
from tests.trainers.ranks import ranks, two_ranks_on_one_gpu, two_zero_ranks
from tests.trainers.scenarios import NEW

from .support import KERNEL, MODULES, PROCESSORS

PLAIN, GRAPH = {MODULES, PROCESSORS}, {"fused layer, as a CUDA graph", KERNEL}
WHOLE, APART, FUSED = PLAIN | {GATHERED}, PLAIN | {IN_STEP}, GRAPH | {GATHERED}
# What runs on the first rank, and on the second if that differs.
USUAL = {
    "fsdp-twice": [WHOLE],
    "fsdp-tied-lora-fused": [FUSED],
    "fsdp-crowded1": [APART],
    "fsdp-hook1": [APART, {"foreign-layers"}],
    "fsdp-replaced1": [APART, {"own-generate"}],
    "fsdp-crowded-starved1": [APART, {"sampler-memory"}],
    "fsdp-absent-lone": [set(), {"own-generate"}],
    "fsdp-error": [set()],
    "synced-hook1": [PLAIN, {"foreign-layers"}],
    "lone": [set(), PLAIN],
}
MORE = {
    "fsdp-twice-fused": [FUSED],
    "fsdp-wrapped-fused": [FUSED],
    "fsdp-finer-fused": [FUSED],
    "fsdp-bf16-lora-fused": [FUSED],
    "fsdp-moe-fused": [FUSED],
    "fsdp-offloaded": [WHOLE],
    "fsdp-bare": [WHOLE],
    "fsdp-single": [WHOLE],
    "fsdp-delta": [WHOLE],
    "fsdp-images": [WHOLE | {IMAGES}],
    "fsdp-processor1": [WHOLE],
    "fsdp-mixed": [APART],
    "fsdp-unsynced": [{"sharded-sampling"}],
    "fsdp-states1": [APART, {"generate-options"}],
    "fsdp-bare-beams1": [APART, {"decoding-strategy"}],
    "fsdp-crowded-single1": [APART],
    "fsdp-crowded-tied-lora-wrapped": [APART],
    "fsdp-crowded-moe": [APART],
    "fsdp-crowded-processor1": [APART, {"out-of-step"}],
    "fsdp-crowded-delta": [{"out-of-step"}],
    "fsdp-images-beams1": [{"out-of-step"}, {"decoding-strategy"}],
    "fsdp-kept": [WHOLE],
    "fsdp-waves1": [WHOLE],
    "fsdp-crowded-waves1": [APART],
    "fsdp-starved1": [WHOLE, {"sampler-memory"}],
    "fsdp-beams1": [APART, {"decoding-strategy"}],
    "fsdp-crowded-torn": [set()],
}
ZERO = {
    "zero3-twice-fused": [GRAPH],
    "zero3-capped-fused": [GRAPH],  # whose head ends the forward early
    "zero2-fused": [GRAPH],
    "zero3-lora": [PLAIN],
    "zero3-single1": [PLAIN],
    "zero3-hook1": [PLAIN, {"foreign-layers"}],
    "zero3-replaced1": [PLAIN, {"own-generate"}],
    "zero3-starved1": [PLAIN, {"sampler-memory"}],
    "zero3-apart-twice": [APART],
    "zero3-apart-tied-lora": [APART],
    "zero3-apart-hook1": [APART, {"foreign-layers"}],
    "zero3-apart-beams1": [APART, {"decoding-strategy"}],
    "zero3-apart-waves1": [APART],
    "zero3-apart-starved1": [APART, {"sampler-memory"}],
}
ON_A_GPU = {
    "fsdp-twice-fused": [FUSED],
    "fsdp-wrapped-fused": [FUSED],  # not offloaded: stock would move the ids to the host, where the shards are
    "fsdp-crowded": [APART],
    "zero3-twice-fused": [GRAPH],
    "zero2-fused": [GRAPH],
    "zero3-apart": [APART],
}
SHARING_A_GPU = {"fsdp-fused": [FUSED], "fsdp-hook1": [APART, {"foreign-layers"}], "zero3-fused": [GRAPH]}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    """Gives each rank's results. One group of processes for each test runs all its selected cases."""
    with contextlib.ExitStack() as stack:
        groups = {}

        def results(test, case, environments, paths=()):
            if (name := test.node.originalname) not in groups:
                cases = [
                    item.callspec.params["case"] for item in request.session.items if item.function is test.function
                ]
                arguments = tmp_path_factory.mktemp("ranks"), NEW, "patched", cases, environments, paths
                groups[name] = stack.enter_context(Workers(*arguments, "tests.sampler.sharded"))
            if environments[0].get("CUDA_VISIBLE_DEVICES") is None and not groups[name].succeeded():
                log = (groups[name].folder / "log").read_text()
                if lacking := re.search(r"(?i)Error: (?=.*gloo).*(support|cannot use).*", log):
                    pytest.skip(f"gloo lacks a collective for CUDA tensors: {lacking[0]}")
            return [groups[name].outcome(case, rank) for rank in range(len(environments))]

        yield results


def interpreted():
    return [each | {"TRITON_INTERPRET": 1} for each in two_zero_ranks()]


def assert_as_stock(results, case, expected):
    words = set(case.replace("1", "").split("-"))
    for result, ran in zip(results, expected * 2, strict=False):
        ours, stock = result["ours"], result["stock"]
        assert ours["ran"] == ran
        if "torn" in words:  # memory ran out inside a pass, and that is raised
            assert ours["tokens"] is None
            continue
        if "bf16" not in words:
            assert ours["tokens"] == stock["tokens"]
        assert torch.equal(ours["random_state"], stock["random_state"])
        assert not (ours["was_timed"] and KERNEL in ran)
        assert ours["state"] == stock["state"]
        torch.testing.assert_close(ours["gradients"], stock["gradients"])
        if words.isdisjoint({"waves", "starved"}) or words.isdisjoint({"crowded", "apart"}):  # else passes are added
            votes = "fsdp" in words and "replaced" in words  # whose loop may not be spared its first question
            assert len(ours["calls"]) <= len(stock["calls"]) + votes
            assert sum(call.bytes for call in ours["calls"]) <= sum(call.bytes for call in stock["calls"]) + 4 * votes
        if GATHERED in ran or ("zero3" in words and expected in ([PLAIN], [GRAPH])):
            assert sum(call.name == "allreduce" for call in ours["calls"]) == (len(results) > 1 or "zero3" in words)
            assert len(ours["calls"]) <= 1 + (len(ours["state"][0]) if ours["state"] else 0)  # and one for each unit


@pytest.mark.parametrize("case", USUAL)
def test_ranks_that_differ(runs, request, case):
    assert_as_stock(runs(request, case, interpreted()), case, USUAL[case])


@pytest.mark.extended
@pytest.mark.parametrize("case", MORE)
def test_more_forms_of_fsdp(runs, request, case):
    assert_as_stock(runs(request, case, interpreted()), case, MORE[case])


@pytest.mark.extended
@pytest.mark.parametrize("case", ZERO)
def test_zero_3(runs, request, case):
    assert_as_stock(runs(request, case, interpreted(), with_deepspeed()), case, ZERO[case])


@pytest.mark.gpu
@pytest.mark.parametrize("case", ON_A_GPU)
def test_one_nccl_rank(runs, request, case):
    assert_as_stock(runs(request, case, ranks(1), with_deepspeed()), case, ON_A_GPU[case])


@pytest.mark.gpu
@pytest.mark.parametrize("case", SHARING_A_GPU)
def test_two_gloo_ranks_on_one_gpu(runs, request, case):
    assert_as_stock(runs(request, case, two_ranks_on_one_gpu(), with_deepspeed()), case, SHARING_A_GPU[case])
