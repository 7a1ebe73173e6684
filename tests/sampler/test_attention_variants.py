"""The fused step of layers with sinks or a gate in their attention, a second input, or an earlier layer's keys."""

import pytest
import torch

from patchkit.kernels.decode.cache import Cache
from tests.support import extended
from tests.trainers import test_attention_variants as variants
from tests.trainers.test_planner import DEVICE

from . import graphs
from .support import FUSED, KERNEL, MODULES, PROCESSORS, as_ours, as_stock, assert_same_samples, prompts, ran
from .test_models import ON_GPU, SHORT, assert_same_logits

TWO_LAYERS = {"layer_types": [variants.FULL] * 2, "num_kv_shared_layers": 1}


@pytest.fixture
def caches(monkeypatch):
    made, make = [], Cache.__init__
    monkeypatch.setattr(Cache, "__init__", lambda own, *args: (made.append(own), make(own, *args))[1])
    return made


@pytest.mark.parametrize(
    "options",
    [
        {"name": "gated", "layer_types": [variants.FULL], "lora": {}},
        {"name": "sharing"},
        {"name": "sinks", "layer_types": [variants.SLIDING]},
        extended({"name": "spelt-out"}),
        extended({"name": "dense-sinks"}),
        extended({"name": "sharing", "lora": {}} | variants.KEYS_AS_VALUES),
        extended({"name": "sharing", "lora": variants.DORA} | TWO_LAYERS),
    ],
    ids=str,
)
def test_fused(options, journal, caches):
    model = variants.build(**options, checkpointing=False)
    assert_same_logits(model, (2, 1) if ON_GPU else (2,), **SHORT)
    assert ran(journal) == {FUSED, PROCESSORS}
    readers = getattr(model.config, "num_kv_shared_layers", 0)
    assert len(set(caches[0].layers)) == model.config.num_hidden_layers - readers


@pytest.mark.parametrize("index", [0, extended(1)])
@pytest.mark.parametrize("cause", ["adapter", extended("hook")])
def test_a_layer_with_no_fused_step_shares_keys_with_one_that_has(cause, index, journal):
    lora = {"lora_bias": True, "target_modules": ["o_proj"], "layers_to_transform": [index]}
    model = variants.build("sharing", False, lora if cause == "adapter" else None, attention_bias=True, **TWO_LAYERS)
    if cause == "hook":
        variants.hook(model.model.layers[index].self_attn.q_norm)
    assert_same_logits(model, (2,), **SHORT)
    assert ran(journal) == {FUSED if cause == "adapter" else "fused layer", MODULES, PROCESSORS}


def test_sinks_in_the_models_own_modules(journal):
    model = variants.build("sinks", False)
    for layer in model.model.layers:
        variants.hook(layer.input_layernorm)
    assert_same_logits(model, (2,), **SHORT)
    assert ran(journal) == {MODULES, "fused routed experts", PROCESSORS}


@pytest.mark.extended
def test_as_a_graph(journal, monkeypatch):
    model = variants.build("sharing", False, {}, **{} if ON_GPU else TWO_LAYERS)
    if not ON_GPU:
        graphs.emulate(monkeypatch)
    ends, count = ([1, 5], 150) if ON_GPU else (list(range(1, 20)), 5)
    assert_same_samples(model, prompts((2, 1)), seed=1, eos_token_id=ends, min_new_tokens=3, max_new_tokens=count)
    assert ran(journal) == {"fused layer, as a CUDA graph", KERNEL}


@pytest.mark.gpu
@pytest.mark.parametrize("name", variants.REAL_HEADS)
def test_wide_heads_in_half_precision(name, journal):
    model = variants.build(name, False, **variants.REAL_HEADS[name]).bfloat16().float()
    asked = prompts((3, 1)) | SHORT | {"return_dict_in_generate": True, "output_logits": True}
    asked["suppress_tokens"] = [token for token in range(67) if token != 9]
    exact = torch.stack(as_stock(model, **asked)[0].logits)
    with torch.autocast(DEVICE, torch.bfloat16):
        ours, theirs = (torch.stack(run(model.bfloat16(), **asked)[0].logits) - exact for run in (as_ours, as_stock))
    assert 0 < ours.norm() <= 1.5 * theirs.norm() and ran(journal) == {FUSED, PROCESSORS}
