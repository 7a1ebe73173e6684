"""Quantised layers that have no fused form. They keep packing if they treat each token alone."""

import importlib.util
import sys
import types

import peft
import pytest
import torch
import transformers
from peft.tuners.lora.awq import AwqLoraLinear
from peft.tuners.lora.gptq import GPTQLoraLinear
from transformers.integrations import finegrained_fp8

import patchkit
from tests.support import extended, installed

from .contract import assert_contract, assert_savings, paths_of
from .launch import compared
from .setups import SCENARIOS
from .test_fused_layer import ATTENTION, KERNELS, MLP, assert_like_stock, build, details, patched  # noqa: F401
from .test_planner import DEVICE, outcomes

pytestmark = [pytest.mark.usefixtures("planner"), pytest.mark.filterwarnings("ignore:Unsupported layer type")]

# As the layers of GPT-QModel are: no nn.Linear, and with integers in a buffer.
STAND_IN = """
import torch

class QuantLinear(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.out_features, self.in_features = linear.weight.shape
        self.register_buffer("scales", linear.weight.detach().abs().amax(1) / 7)
        self.register_buffer("qweight", (linear.weight.detach().T / self.scales).round().int())

    def forward(self, x):
        return (x.reshape(-1, self.in_features) @ (self.qweight * self.scales)).reshape(*x.shape[:-1], -1)
"""
# What importing it does to transformers.
SHIMS = """
import torch

def _patch_transformers_remote_code_compat(stock):
    def __getattr__(self, name):
        return stock(self, name)

    def _compute_default_rope_parameters_compat(config):
        return 100.0 ** -torch.linspace(0, 1, config.head_dim // 2), 1.0

    return __getattr__, _compute_default_rope_parameters_compat
"""


def stand_in(module, tmp_path, monkeypatch, source=STAND_IN):
    (path := tmp_path / f"{module.replace('.', '/')}.py").parent.mkdir(parents=True)
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(module, path)
    monkeypatch.setitem(sys.modules, module, loaded := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(loaded)
    return loaded


def quantised(convert, wrappers=None):
    """Some of its layers have an adapter."""
    model = build("llama")
    for name, module in list(model.named_modules()):
        if name.endswith("_proj"):
            model.set_submodule(name, convert(module))
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    config._register_custom_module(wrappers or {})
    return peft.get_peft_model(model, config).to(DEVICE).train()


def assert_packed_through_its_own_modules(model, name, journal):
    assert_like_stock(model, seeds=[5])
    assert outcomes(journal, "packing") == outcomes(journal, "skip-zero") == {("ran", "")}
    assert details(journal) - KERNELS == {"unfused-weight", ATTENTION, MLP}
    assert all(name in path.reason for path in journal.paths() if path.code == "unfused-weight")


@pytest.mark.parametrize(("file", "wrapper"), [("tritonv2", GPTQLoraLinear), extended("gemm_awq", AwqLoraLinear)])
def test_gptq_and_awq(file, wrapper, journal, tmp_path, monkeypatch):
    kind = stand_in(f"gptqmodel.nn_modules.qlinear.{file}", tmp_path, monkeypatch).QuantLinear
    shims = stand_in("gptqmodel.utils.hf", tmp_path, monkeypatch, SHIMS)
    lookup, rope = shims._patch_transformers_remote_code_compat(torch.nn.Module.__getattr__)
    monkeypatch.setattr(transformers.PreTrainedModel, "__getattr__", lookup)
    monkeypatch.setitem(transformers.ROPE_INIT_FUNCTIONS, "default", rope)
    assert_packed_through_its_own_modules(quantised(kind, {kind: wrapper}), "QuantLinear", journal)


def test_the_other_layers_of_that_library_are_foreign(journal, tmp_path, monkeypatch):
    kind = stand_in("gptqmodel.nn_modules.qlinear.w4a_nvfp4", tmp_path, monkeypatch).QuantLinear
    with pytest.warns(patchkit.PatchkitWarning, match="QuantLinear.forward"):
        assert_like_stock(quantised(kind, {kind: GPTQLoraLinear}), seeds=[5])
    assert outcomes(journal, "packing") == {("declined", "foreign-layers")}


def test_nvfp4_gets_the_padded_batch(journal, tmp_path, monkeypatch):
    kind = stand_in("transformers.integrations.nvfp4", tmp_path, monkeypatch).QuantLinear
    assert_like_stock(quantised(kind, {kind: GPTQLoraLinear}), seeds=[5])
    assert outcomes(journal, "packing") == outcomes(journal, "skip-zero") == {("not-needed", "batch-rounding")}


@pytest.mark.skipif(not hasattr(finegrained_fp8, "FP8LinearFunction"), reason="these FP8 layers have no backward pass")
def test_fp8(journal, monkeypatch):
    """transformers' own layer, around a stand-in for its Hub kernel that leaves the input unrounded."""

    def matmul(x, weight, scale, *_, **__):
        return x @ (weight.float() * scale).T

    def convert(linear):
        layer = finegrained_fp8.FP8Linear(linear.in_features, linear.out_features).to(DEVICE)
        layer.weight_scale_inv.data = linear.weight.detach().abs().max() / 448
        layer.weight.data = (linear.weight / layer.weight_scale_inv).detach().to(layer.weight.dtype)
        return layer

    monkeypatch.setattr(finegrained_fp8, "_FINEGRAINED_FP8", types.SimpleNamespace(matmul=matmul))
    assert_packed_through_its_own_modules(quantised(convert), "FP8Linear", journal)


def test_trained_8_bit_weights_get_the_padded_batch(journal):
    model = build("llama")
    model.model.layers[0].mlp.up_proj.state = types.SimpleNamespace(threshold=0.0, has_fp16_weights=True)
    assert_like_stock(model, seeds=[5])
    assert outcomes(journal, "packing") == {("not-needed", "batch-rounding")}


EIGHT_BITS = ["sft-lora-int8-bf16", "sft-lora-int8-outliers-bf16"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    paths = [] if importlib.util.find_spec("bitsandbytes") else [installed("bitsandbytes==0.50.2")]
    return compared(tmp_path_factory, EIGHT_BITS, paths=paths, TRITON_INTERPRET=int(DEVICE == "cpu"))


@pytest.mark.parametrize("name", [*map(extended, EIGHT_BITS)])
def test_bitsandbytes_8_bit_layers_are_packed_unless_they_pick_outliers(trained, name):
    assert_contract(trained, name, SCENARIOS[name])
    (ours,) = trained["patched"][name]
    assert_savings(ours, SCENARIOS[name])
    if "outliers" not in name:
        assert {"unfused-weight", ATTENTION, MLP} <= {detail for *_, detail in paths_of(ours, "layers")}
