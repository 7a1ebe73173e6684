"""Libraries and options that change a model, or the whole process, against stock."""

import functools
import importlib.util

import pytest

from tests.support import extended, installed

from .contract import (
    BACKEND,
    assert_contract,
    assert_declined,
    assert_fused,
    assert_head_ran,
    assert_sampled,
    assert_savings,
    paths_of,
)
from .launch import compared
from .setups import SCENARIOS

QUANTISED = [f"{name}-lora-quantised" for name in ("grpo-plain-on-policy", "dpo", "sft")]
QUANTISED += [f"{name}-bf16" for name in (QUANTISED if BACKEND == "triton" else QUANTISED[-1:])]
RARER = ["sft-lora-fp4", "sft-lora-quantised-dora", "grpo-plain-on-policy-lora-quantised-dora"]
RARER += ["sft-lora-quantised-experts"]
QUANTISED += RARER * (BACKEND == "triton")
COMPILED = ["sft-compiled"]
OFFLOADING = ["sft-offloading", "dpo-offloading", "sft-offloading-no-checkpointing"]
OFFLOADING += ["reward-no-checkpointing-offloading"]
LIGER = ["sft-liger", "dpo-liger", "grpo-plain-liger"]
FLEX = ["sft-packed-flex"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def train(*names, needs=None, **variables):
        missing = needs and importlib.util.find_spec(needs.partition("==")[0].replace("-", "_")) is None
        return compared(tmp_path_factory, names, paths=[installed(needs)] if missing else [], **variables)

    return train


@pytest.mark.parametrize("name", QUANTISED)
def test_qlora(trained, name):
    results = trained(*QUANTISED, needs="bitsandbytes==0.50.2")
    assert_contract(results, name, SCENARIOS[name])
    assert_head_ran(results["patched"][name][0], SCENARIOS[name], BACKEND)
    assert_savings(results["patched"][name][0], SCENARIOS[name])
    if BACKEND == "triton":
        assert_fused_in_four_bits(results["patched"][name][0], SCENARIOS[name])


def assert_fused_in_four_bits(patched, scenario):
    assert_fused(patched, scenario)
    assert_sampled(patched, scenario)
    assert "the model's modules" not in {detail for *_, detail in paths_of(patched, "sampling")}


@pytest.mark.skipif(BACKEND == "triton", reason="on a GPU every scenario runs the Triton kernels")
@pytest.mark.parametrize("name", ["sft-lora-quantised", *map(extended, [QUANTISED[0], *RARER])])
def test_qlora_through_the_triton_interpreter(trained, name):
    results = trained(name, needs="bitsandbytes==0.50.2", TRITON_INTERPRET=1)
    assert_contract(results, name, SCENARIOS[name])
    assert_fused_in_four_bits(results["patched"][name][0], SCENARIOS[name])


@pytest.mark.extended
@pytest.mark.parametrize("name", COMPILED)
def test_a_compiled_model_runs_as_stock(trained, name):
    results = trained(*COMPILED)
    assert_contract(results, name, SCENARIOS[name])
    assert_declined(results["patched"][name][0], SCENARIOS[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", OFFLOADING)
def test_activation_offloading(trained, name):
    results = trained(*OFFLOADING)
    assert_contract(results, name, SCENARIOS[name])
    (patched,) = results["patched"][name]
    assert_head_ran(patched, SCENARIOS[name], "triton")
    assert_savings(patched, SCENARIOS[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", FLEX)
def test_flex_attention(trained, name):
    results = trained(*FLEX)
    assert_contract(results, name, SCENARIOS[name])
    assert_head_ran(results["patched"][name][0], SCENARIOS[name], "triton")
    assert_savings(results["patched"][name][0], SCENARIOS[name])


@pytest.mark.gpu
@pytest.mark.parametrize("name", LIGER)
def test_liger_keeps_its_layers(trained, name):
    results = trained(*LIGER, needs="liger-kernel==0.8.7")
    assert_contract(results, name, SCENARIOS[name])
    (patched,) = results["patched"][name]
    assert_head_ran(patched, SCENARIOS[name], "triton")
    assert patched["tokens"]["run"] < patched["tokens"]["stock"]
    assert any(detail == "other-kernels" for *_, detail in paths_of(patched, "layers"))
