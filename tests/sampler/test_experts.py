"""Mixtures of experts, in fused layers and among a layer's own modules, with the steps captured as a graph."""

import pytest
import torch

from tests.support import extended
from tests.trainers import test_attention_variants as variants
from tests.trainers import tiny
from tests.trainers.test_experts import ALONE, SIZES, STACKS, families, moe  # noqa: F401 - a fixture

from . import graphs
from .support import KERNEL, MODULES, PROCESSORS, as_ours, as_stock, assert_same_samples, prompts, ran
from .test_models import ON_GPU, assert_same_logits

GRAPH = "a CUDA graph"
WHOLE, OWN = {"fused layer, as a CUDA graph"}, {MODULES, ALONE, GRAPH}
STEPS = dict.fromkeys(("max_new_tokens", "min_new_tokens"), 80 if ON_GPU else 5)
ADAPTERS = {
    "plain": None,
    "lora": {"target_modules": ["o_proj"]},
    "on experts": {"target_modules": ["o_proj"], "target_parameters": STACKS},
}
QWEN3_5 = SIZES | {"num_experts": 4, "shared_expert_intermediate_size": 16}
MORE = {
    "qwen3.5-moe": ("qwen3_5_moe_text", tiny.MODELS["delta"][1] | QWEN3_5 | {"head_dim": 16}),
    "gemma4-moe": ("gemma4_text", tiny.MODELS["gemma4"][1] | variants.EXPERTS | {"num_kv_shared_layers": 0}),
    "phimoe": ("phimoe", {"num_local_experts": 4, "intermediate_size": 16}),
    "granite4-moe": ("granitemoehybrid", tiny.MODELS["granite4"][1] | {"num_local_experts": 4}),
}
MORE["gemma4-moe"][1].update(num_hidden_layers=2, layer_types=[variants.SLIDING, variants.FULL])
PATHS = dict.fromkeys(("qwen3_moe", "mixtral", "granitemoe", "qwen3.5-moe", "gpt_oss", "glm4_moe"), WHOLE)
PATHS |= dict.fromkeys(("deepseek_v3", "gemma4-moe"), OWN)
USUAL = ("qwen3_moe", "on experts"), ("deepseek_v3", "on experts")


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    for name, described in MORE.items():
        monkeypatch.setitem(tiny.MODELS, name, described)
    return None if ON_GPU else graphs.emulate(monkeypatch)


def shallow(name, **options):
    depth = {} if ON_GPU or name in MORE else {"num_hidden_layers": 1}
    return moe(name, checkpointing=False, **depth | options).eval()


@pytest.mark.parametrize(
    ("name", "adapter"), [(x, y) if (x, y) in USUAL else extended(x, y) for x in PATHS for y in ADAPTERS]
)
def test_a_family(name, adapter, journal):
    assert_same_logits(shallow(name, lora=ADAPTERS[adapter]), (2,), **STEPS)
    assert ran(journal) == PATHS[name] | {PROCESSORS}


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "options", "path"),
    [
        ("deepseek_v3", {"num_hidden_layers": 2, "first_k_dense_replace": 1}, OWN),
        ("phimoe", {}, OWN - {GRAPH} if ON_GPU else OWN),  # each step copies its rotary frequencies from the host
        ("qwen3_moe", {"lora": {"target_modules": "all-linear"}}, WHOLE),  # which adapts the router too
        ("granite4-moe", {}, {MODULES, ALONE}),  # whose states are in transformers' cache
        ("qwen3_moe", {"hidden_act": "relu"}, {MODULES}),
    ],
    ids=lambda value: "+".join(sorted(value)) if isinstance(value, set) else str(value),
)
def test_other_forms(name, options, path, journal):
    assert_same_logits(shallow(name, **options), (2,), **STEPS)
    assert ran(journal) == path | {PROCESSORS}


@pytest.mark.extended
@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3"])
def test_rows_that_end(name, replays, journal, monkeypatch):
    sizes, ends = ((40, 30, 1), [1, 5]) if ON_GPU else ((2, 1), list(range(1, 12)))
    if not ON_GPU:
        monkeypatch.setattr("patchkit.engine.sample.kernel_choice.BURST", 1)
        monkeypatch.setattr("patchkit.kernels.decode.products.ROWS", 2)
    assert_same_samples(shallow(name), prompts(sizes), seed=1, eos_token_id=ends, min_new_tokens=4, max_new_tokens=300)
    assert ran(journal) == PATHS[name] | {KERNEL}
    assert ON_GPU or (len(replays) == 2 and all(replays)), replays


@pytest.mark.extended
def test_a_config_that_asks_for_a_balancing_loss(journal):
    """In some releases, stock's own steps fail on that."""
    model, asked = shallow("mixtral", output_router_logits=True), prompts((2,)) | STEPS | {"do_sample": True}
    ours, _ = as_ours(model, **asked)
    model.config.output_router_logits = False
    assert torch.equal(ours, as_stock(model, **asked)[0]) and ran(journal) == WHOLE | {KERNEL}


@pytest.mark.extended
def test_the_steps_merge_no_adapter(journal, monkeypatch):
    model, asked = shallow("deepseek_v3", lora=ADAPTERS["on experts"]), prompts((2,)) | STEPS
    expected, _ = as_ours(model, **asked)  # the first call probes, on a twin
    monkeypatch.delattr(torch, "baddbmm")
    assert torch.equal(as_ours(model, **asked)[0], expected) and ALONE in ran(journal)


@pytest.mark.extended
def test_in_inference_mode(journal):
    model = shallow("deepseek_v3")
    with torch.inference_mode():
        assert_same_logits(model, (2,), **STEPS)
    assert ran(journal) == OWN | {PROCESSORS}


@pytest.mark.extended
def test_attention_in_torch_is_not_captured(journal, monkeypatch):
    monkeypatch.setattr("patchkit.kernels.decode.attention.supports", lambda _: False)
    assert_same_logits(shallow("deepseek_v3"), (2,), **STEPS)
    assert ran(journal) == {MODULES, ALONE, PROCESSORS}
