"""A model that transformers has given Hub kernels, as it does by default on a GPU."""

import types
import warnings

import pytest
import transformers
from packaging.version import Version

from patchkit.engine.provenance.description import description_of
from patchkit.engine.provenance.hub import has_default_kernel
from tests.sampler.support import assert_same_samples, ran
from tests.support import extended

from . import hub
from .contract import BACKEND, assert_contract, assert_fused, assert_sampled, assert_savings, paths_of
from .launch import compared
from .setups import SCENARIOS
from .test_fused_layer import assert_fused as assert_only_fused
from .test_fused_layer import assert_like_stock, build, details, patched  # noqa: F401
from .test_planner import DEVICE, assert_like_padded, outcomes, planned, random_batch

if Version(transformers.__version__) < Version("5.27"):
    pytest.skip("needs a transformers that loads Hub kernels by default", allow_module_level=True)

import kernels

pytestmark = pytest.mark.usefixtures("planner")
FOREIGN = "declined", "foreign-layers"


@pytest.fixture
def served(monkeypatch, request):
    kernel, mapping = hub.serve(monkeypatch.setattr, getattr(request, "param", "kernels-community"))
    with kernels.use_kernel_mapping(mapping):  # so that what transformers registers ends with the test
        yield kernel


def kernelised(name="llama"):
    model = build(name)
    model.set_use_kernels(True)
    hub.CALLS.clear()
    return model


@pytest.mark.parametrize(("name", "outside"), [("llama", {"norm"}), ("tied", {"norm"}), ("gemma3", set())])
def test_the_default_kernels_leave_the_layers_fused(served, name, outside, journal):
    model = kernelised(name)
    planned(model, *random_batch(5)[:2]).sum().backward()
    assert hub.CALLS.keys() == outside
    assert_like_stock(model, seeds=[5])
    assert hub.CALLS.keys() == outside | {"activation", "rope"}
    assert_only_fused(journal)


def test_the_sampler_takes_its_fused_steps(served, journal):
    assert_same_samples(kernelised().eval(), max_new_tokens=3)
    assert {detail.partition(",")[0] for detail in ran(journal)} == {"fused layer", "Triton's choice of tokens"}


def test_a_change_of_mode_puts_the_kernels_in_anew_and_costs_no_survey(served):
    model = kernelised()
    planned(model, *random_batch(5))
    survey, forward = description_of(model).survey, model.model.norm.forward
    planned(model.eval().train(), *random_batch(5))
    assert model.model.norm.forward is not forward and description_of(model).survey is survey


def test_another_layer_of_a_known_kernel_runs_itself(served, journal):
    model = kernelised()
    planned(model, *random_batch(5))
    activation = model.model.layers[1].mlp.act_fn
    activation.forward = types.MethodType(served.GeluTanh.forward, activation)
    assert_like_stock(model, seeds=[5])
    assert {"unfused-code", "other-kernels", "fused attention"} <= details(journal)


def test_a_kernel_that_is_bound_to_another_module_runs_itself(served, journal):
    model = kernelised()
    model.model.layers[1].input_layernorm.forward = model.model.norm.forward
    with warnings.catch_warnings(action="ignore"):
        assert_like_padded(model, *random_batch(5))
    assert outcomes(journal, "packing") == {FOREIGN}


def test_a_kernel_does_not_stand_for_the_formula_of_a_subclass(served):
    model = build("llama")
    norm = model.model.norm
    norm.__class__ = type("Doubled", (type(norm),), {"forward": lambda _self, x: 2 * x})
    model.set_use_kernels(True)
    assert "forward" in vars(norm) and not has_default_kernel(norm)
    assert has_default_kernel(model.model.layers[0].input_layernorm)


def test_a_users_function_in_a_kernels_class_is_foreign(served, journal):
    served.Silu.forward = lambda _self, x: x.sin()
    with warnings.catch_warnings(action="ignore"):
        assert_like_padded(kernelised(), *random_batch(5))
    assert outcomes(journal, "packing") == {FOREIGN}


@pytest.mark.parametrize("served", ["someone"], indirect=True)
@pytest.mark.parametrize("formula", ["RMSNorm", "SiLU", "rotary_pos_emb"])
def test_another_publishers_kernel_is_foreign(served, formula, journal):
    model, mapping = build("llama"), transformers.integrations.hub_kernels.get_kernel_mapping_transformers()
    planned(model, *random_batch(5))
    with kernels.use_kernel_mapping({formula: mapping[formula]}, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING, device=DEVICE)
    with warnings.catch_warnings(action="ignore"):
        assert_like_padded(model, *random_batch(5))
    assert FOREIGN in outcomes(journal, "packing")


@pytest.mark.parametrize("base", ["sft", extended("dpo"), extended("grpo-plain-on-policy-lora")])
def test_training_against_stock(tmp_path_factory, base):
    name = f"{base}-hub-kernels"
    results = compared(tmp_path_factory, [name], **{} if BACKEND == "triton" else {"TRITON_INTERPRET": 1})
    assert_contract(results, name, SCENARIOS[name])
    for check in assert_savings, assert_fused, assert_sampled:
        check(results["patched"][name][0], SCENARIOS[name])
    assert "the model's modules" not in {detail for *_, detail in paths_of(results["patched"][name][0], "sampling")}
