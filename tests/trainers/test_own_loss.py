"""Whole runs against stock: a user's loss on logits, and offloaded activations."""

import pytest

from tests.support import extended

from .contract import BACKEND, assert_contract, assert_fused, assert_head_ran, assert_savings, paths_of
from .launch import compared
from .own_losses import SCENARIOS
from .ranks import two_cpu_ranks


@pytest.fixture(scope="module")
def results(tmp_path_factory, request):
    items = [item for item in request.session.items if item.path == request.path and "results" in item.fixturenames]
    names = [
        item.callspec.params["name"] for item in items if BACKEND == "triton" or not item.get_closest_marker("gpu")
    ]
    return compared(tmp_path_factory, names, module="tests.trainers.own_losses")


def in_training(patched, feature):
    return {(status, detail) for stage, status, detail in paths_of(patched, feature) if stage == "training"}


@pytest.mark.parametrize(
    "name",
    [
        "sft-lora-weighted",
        "sft-left",
        *map(extended, ["sft-smoothed", "sft-nll-loss-function", "sft-lora-weighted-bf16"]),
        extended("sft-lora-weighted-noisy"),
        pytest.param("sft-lora-weighted-offloading", marks=pytest.mark.gpu),
    ],
)
def test_a_loss_on_logits_gets_the_layers(results, name):
    assert_contract(results, name, SCENARIOS[name])
    (patched,) = results["patched"][name]
    assert {status for status, _ in in_training(patched, "packing")} == {"ran"}
    assert {status for status, _ in in_training(patched, "head")} <= {"not-needed"}
    if BACKEND == "triton":
        assert all(detail.startswith("fused layer") for _, detail in in_training(patched, "layers"))
        assert ("ran", "padding forward only") in in_training(patched, "skip-zero")


@pytest.mark.extended
def test_a_loss_on_logits_on_two_ranks(tmp_path_factory):
    names = "sft-lora-weighted", "sft-lora-weighted-fsdp"
    found = compared(tmp_path_factory, names, two_cpu_ranks, module="tests.trainers.own_losses")
    for name in names:
        assert_contract(found, name, SCENARIOS[name])
        assert all(in_training(each, "packing") == {("ran", "dense attention")} for each in found["patched"][name])


@pytest.mark.parametrize("name", ["sft-penalty"])
def test_a_second_derivative_runs_as_stock(results, name):
    assert_contract(results, name, SCENARIOS[name])
    assert in_training(results["patched"][name][0], "packing") == {("declined", "second-derivative")}


@pytest.mark.parametrize("name", ["sft-anchored"])
def test_a_policy_runs_as_its_reference_does(results, name):
    assert_contract(results, name, SCENARIOS[name])
    assert in_training(results["patched"][name][0], "packing") == {("not-needed", "own-reference")}


ON_GPU = "sft-lora-offloading", "sft-lora-offloading-bf16", "sft-lora-checkpoints-offloaded"


@pytest.mark.parametrize("name", ["sft-exempt-head", *(pytest.param(x, marks=pytest.mark.gpu) for x in ON_GPU)])
def test_offloading_keeps_every_saving(results, name):
    assert_contract(results, name, SCENARIOS[name])
    (patched,) = results["patched"][name]
    assert_head_ran(patched, SCENARIOS[name], BACKEND)
    assert_savings(patched, SCENARIOS[name])
    if BACKEND == "triton":
        assert_fused(patched, SCENARIOS[name])
