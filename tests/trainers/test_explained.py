"""`patchkit explain` against the report of a real run, on every scenario that a config can describe.

Left out are those with `only`, which explain has no option for, and those with a twist, which is Python code: a hook,
a subclass or other data. Scenarios of images and of several ranks are in tables of their own.
"""

import contextlib

import pytest
import torch

from tests.support import TRAINED, extended

from .contract import BACKEND
from .launch import Workers
from .scenarios import NEW, SCENARIOS, Scenario

USUAL = "grpo-plain-on-policy-lora", "dpo-moe-deepseek-experts"
INTERPRETED = """
    sft-dora sft-rslora grpo-plain-filtered grpo-plain-on-policy-lora trainer-gemma3 sft-moe-gpt-oss-experts-balanced
    dpo-moe-deepseek-experts sft-qwen3.5-full sft-gemma4-full sft-absolute grpo-plain-bamba
"""
GPU = torch.cuda.get_device_name() if torch.cuda.is_available() else "H100"
GRAPH = ", as a CUDA graph"
# What the rows of one batch happen to offer, and the way in which each is taken where they do.
BY_CHANCE = {"no-shared-prefix": "by token ids", "no-idle-rows": "forward only"}


def can_be_told(scenario):
    is_plain = type(scenario) is Scenario and not (scenario.only or scenario.intrusions)
    return is_plain and scenario.twist in (None, "plain_trainer")


def cases():
    return [
        (release, name) if release == NEW and name in USUAL else extended(release, name)
        for release in TRAINED
        for name, scenario in SCENARIOS.items()
        if release in scenario.releases and can_be_told(scenario)
    ]


def explainer(folder, release, names):
    variables = {"TRITON_INTERPRET": 1, "CUDA_VISIBLE_DEVICES": "", "EXPLAINED_GPU": GPU}
    return Workers(folder, release, "explained", names, [variables], module="tests.trainers.explainer")


@pytest.fixture(scope="module")
def sides(tmp_path_factory, request):
    """By release: the real runs and the explanations, of the scenarios that are selected."""
    items = (each for each in request.session.items if getattr(each, "function", None) is test_the_paths_of_a_real_run)
    selected = [item.callspec.params for item in items]
    with contextlib.ExitStack() as stack:
        found = {}
        for release in {params["release"] for params in selected}:
            names = [params["name"] for params in selected if params["release"] == release]
            real = Workers(tmp_path_factory.mktemp("real"), release, "patched", names)
            told = explainer(tmp_path_factory.mktemp("told"), release, names)
            found[release] = stack.enter_context(real), stack.enter_context(told)
        yield found


def compared(result, scenario, machine):
    """Each row's feature, stage, status, and code or back end, as far as the real run's machine shows them."""
    found = set()
    for feature, stage, status, detail in result["paths"]:
        if detail in BY_CHANCE:
            status, detail = "ran", BY_CHANCE[detail]
        if feature == "layers" or machine != "GPU":  # an update's graph depends on the batch's size
            detail = detail.removesuffix(GRAPH)
        has_kernel = feature == "packing" or (machine == "CPU" and feature in ("head", "sampling"))
        if status == "ran" and has_kernel and machine != "GPU":
            detail = ""
        is_tritons = feature == "layers" or stage == "selective_log_softmax" or detail == "padding forward only"
        is_replayed = stage == "sampling" and scenario.precision  # then the real run has a `generate` of its own
        if not (is_replayed or (is_tritons and machine == "CPU") or (detail == "a CUDA graph" and machine != "GPU")):
            found.add((feature, stage, status, detail))
    return found


@pytest.mark.parametrize(("release", "name"), cases())
def test_the_paths_of_a_real_run(sides, release, name):
    scenario, machine = SCENARIOS[name], "GPU" if BACKEND == "triton" else "CPU"
    if scenario.fails:
        assert all(scenario.fails in side.outcome(name)["error"] for side in sides[release])
        return
    real, told = (compared(side.result(name), scenario, machine) for side in sides[release])
    if scenario.model == "longrope":  # the real run also has calls with only short prompts
        real.discard(("sampling", "sampling", "ran", ""))
    assert told == real and real


@pytest.mark.extended
@pytest.mark.skipif(BACKEND == "triton", reason="on a GPU every scenario runs the Triton kernels")
@pytest.mark.parametrize("name", INTERPRETED.split())
def test_the_fused_paths_of_a_run_that_launches_its_kernels(name, tmp_path_factory):
    with (
        Workers(tmp_path_factory.mktemp("real"), NEW, "patched", [name], [{"TRITON_INTERPRET": 1}]) as trained,
        explainer(tmp_path_factory.mktemp("told"), NEW, [name]) as explained,
    ):
        real, told = (compared(side.result(name), SCENARIOS[name], "interpreter") for side in (trained, explained))
    assert told == real and any(feature == "layers" for feature, *_ in real)
