"""Fused layers with a gate on their attention, a second input, or an earlier layer's keys, against stock's code."""

import contextlib
import functools

import peft
import pytest
import torch
import transformers

import patchkit
from patchkit.engine.layers import fusion, runner
from patchkit.kernels.attention import tiled
from tests.support import extended

from . import test_states, tiny
from .test_fused_layer import (  # noqa: F401 - a fixture
    ATTENTION,
    DORA,
    KERNELS,
    MLP,
    assert_fused,
    assert_like_stock,
    details,
    gradients,
    half_errors,
    patched,
    stock_code,
)
from .test_planner import DEVICE, padded, planned

pytestmark = pytest.mark.usefixtures("planner")
SLIDING, FULL = "sliding_attention", "full_attention"
SHARING = {"layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
SHARING |= {"num_key_value_heads": 1, "global_head_dim": 16, "sliding_window": 3}
SHARING |= {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": tiny.VOCABULARY}
SINKS = {"layer_types": [SLIDING, FULL], "sliding_window": 3}
MODELS = {
    "gated": ("qwen3_5_text", {"layer_types": [FULL] * 2, "head_dim": 16}),
    "spelt-out": ("lfm2", {"layer_types": [FULL] * 2, "block_auto_adjust_ff_dim": False}),
    "sharing": ("gemma4_text", SHARING),
    "sinks": ("gpt_oss", SINKS | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "dense-sinks": ("granite_swa", SINKS),
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
ONE_SOURCE = {"layer_types": [FULL] * 4, "num_kv_shared_layers": 3}


def build(name, checkpointing=True, lora=None, **changes):
    model_type, fields = MODELS[name]
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    fields = tiny._COMMON | fields | changes
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **fields | {"num_hidden_layers": len(fields["layer_types"])})
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE)
    for label, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor += torch.randn_like(tensor) * 0.2
        if name == "sharing" and "q_norm" in label:  # its scores are not scaled, and would magnify every rounding
            tensor *= 0.3
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    if lora is not None:
        options = {"r": 4, "lora_alpha": 3, "target_modules": "all-linear", "init_lora_weights": False}
        model = peft.get_peft_model(model, peft.LoraConfig(**options | lora))
    return model.train()


def completions():
    """Only the ends of the rows are scored. Three share a prompt, and the third is idle."""
    ids = torch.randint(3, tiny.VOCABULARY, (4, 12), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    ids[1:3, :6] = ids[0, :6]
    targets = ids.roll(-1, 1)
    targets[:, :5] = targets[:, -1] = targets[3, 7] = targets[1, 9:] = -100
    return {"input_ids": ids}, targets, torch.tensor([False, False, True, False])


def assert_same_gradients(model, inputs, targets, idle):
    """By `backward`, which a reentrant checkpoint needs."""
    found = []
    for context, run in (contextlib.nullcontext, functools.partial(planned, idle=idle)), (stock_code, padded):
        model.zero_grad()
        with context():
            scores = run(model, inputs, targets)
            scores[~idle].sin().sum().backward()
        found.append((scores, {name: each.grad for name, each in model.named_parameters() if each.grad is not None}))
    (ours, mine), (theirs, expected) = found
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    floor = 1e-6 * torch.nn.utils.get_total_norm(expected.values())
    assert floor > 0 and mine.keys() == expected.keys()
    assert not [name for name, each in expected.items() if (mine[name] - each).norm() > 1e-4 * each.norm() + floor]


@pytest.mark.parametrize(
    "options",
    [
        {"name": "gated"},
        extended({"name": "gated", "checkpointing": False, "lora": {}, "attention_bias": True}),
        {"name": "spelt-out"},
        extended({"name": "sharing"}),
        {"name": "sharing", "checkpointing": False, "lora": {}} | KEYS_AS_VALUES,
        extended({"name": "sharing", "lora": DORA}),
        extended({"name": "sharing", "hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0} | KEYS_AS_VALUES),
    ],
    ids=str,
)
def test_the_fused_layer(options, journal):
    assert_like_stock(build(**options), seeds=[5])
    assert_fused(journal)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["gated", "sharing"])
@pytest.mark.parametrize("seed", [0, 7, 13])
def test_other_batches(name, seed, journal):
    assert_like_stock(build(name), seeds=[seed])
    assert "fused layer" in str(details(journal))


@pytest.mark.parametrize("checkpointing", [True, extended(False), "reentrant"])
def test_the_last_layers_skip_the_prompts(checkpointing, journal, monkeypatch):
    """Under a reentrant checkpoint, stock's keys and values get no gradient from the layers that read them."""
    counts, call = [], runner.Runner.__call__
    monkeypatch.setattr(runner.Runner, "__call__", lambda *args: (counts.append(args[3].shape[1]), call(*args))[1])
    assert_same_gradients(build("sharing", checkpointing), *completions())
    assert counts[0] == counts[1] > 5 + counts[2] == 5 + counts[3] and fusion.SKIPPED in details(journal)
    assert_fused(journal)


def hook(module):
    module.register_forward_hook(patchkit.tokenwise(lambda _module, _args, out: out * 1.5))


@pytest.mark.parametrize(
    ("index", "part"),
    [
        (1, "self_attn.k_norm"),
        extended(2, "self_attn.q_norm"),
        extended(0, "mlp.act_fn"),
        extended(3, "input_layernorm"),
    ],
)
@pytest.mark.parametrize("checkpointing", [True, extended(False), extended("reentrant")])
def test_fused_layers_and_others_share_keys(index, part, checkpointing, journal):
    model = build("sharing", checkpointing)
    hook(model.model.layers[index].get_submodule(part))
    assert_same_gradients(model, *completions())
    assert {"unfused-code", "fused layer"} <= details(journal) and fusion.SKIPPED not in details(journal)


@pytest.mark.parametrize("index", [extended(0), 2, extended(3)])
def test_an_unknown_adapter_among_the_layers_that_skip(index, journal):
    lora = {"lora_bias": True, "target_modules": ["o_proj"], "layers_to_transform": [index]}
    model = build("sharing", lora=lora, attention_bias=True, **ONE_SOURCE)
    assert_same_gradients(model.requires_grad_(), *completions())
    assert {"unfused-adapter", "fused layer", ATTENTION, fusion.SKIPPED} <= details(journal)


@pytest.mark.extended
def test_beside_experts_the_attention_and_the_mlp_are_fused(journal):
    assert_same_gradients(build("sharing", **EXPERTS), *completions())
    assert details(journal) - KERNELS == {"unfused-form", ATTENTION, MLP, "fused routed experts"}


@pytest.mark.extended
@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
def test_through_the_class_with_a_tower(name, journal):
    assert_same_gradients(tiny.with_tower(name).to(DEVICE).train(), *completions())
    assert_fused(journal)
    assert (fusion.SKIPPED in details(journal)) == (name == "gemma4")


@pytest.mark.extended
@pytest.mark.parametrize("name", ["gated", "sharing"])
def test_four_bit_weights(name, journal, tmp_path):
    pytest.importorskip("bitsandbytes")
    wider = {"hidden_size": 64, "intermediate_size": 64, "hidden_size_per_layer_input": 64, "head_dim": 16}
    build(name, False, **wider, layer_types=[FULL] * 2, num_kv_shared_layers=1).save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config, device_map=DEVICE)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    assert_same_gradients(model.train(), *completions())
    assert_fused(journal)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["gated", "sharing"])
def test_a_pass_that_also_runs_its_padding(name, journal):
    """As for a loss that reads every logit."""
    model, inputs, found = build(name, sliding_window=8), test_states.batch("right"), []
    del inputs["labels"]
    for context in test_states.packing(model), stock_code():
        with context:
            states = model.model(**inputs).last_hidden_state
            found.append((states, torch.autograd.grad(states.sin().mean(), list(model.model.parameters()))))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
    assert_fused(journal)


def test_a_layers_factor_is_read_in_each_pass(journal):
    model, (inputs, targets, _) = build("sharing", layer_types=[FULL] * 2, num_kv_shared_layers=1), completions()
    first, second = model.model.layers
    with torch.no_grad():
        before = planned(model, inputs, targets)
        first.layer_scalar.mul_(0.3)
        second.layer_scalar = -second.layer_scalar
        after = planned(model, inputs, targets)
        with stock_code():
            torch.testing.assert_close(after, padded(model, inputs, targets), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(before, after, atol=1e-2)
    assert_fused(journal)


def test_the_second_inputs_get_their_gradient_in_one_piece():
    model, (inputs, targets, _) = build("sharing", layer_types=[FULL] * 2, num_kv_shared_layers=1), completions()
    nodes = [planned(model, inputs, targets).grad_fn]
    for node in nodes:
        nodes += {parent for parent, _ in node.next_functions if parent is not None and parent not in nodes}
    names = [type(node).__name__ for node in nodes]
    assert names.count("UnbindBackward0") == 1 and "SelectBackward0" not in names


def test_the_single_kernels(journal):
    model, ids, found = build("sharing", False), completions()[0]["input_ids"][:1], []
    for context in contextlib.nullcontext, stock_code:
        with context():
            logits = model(ids, use_cache=False).logits
            found.append((logits, torch.autograd.grad(logits.sin().sum(), list(model.parameters()))))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
    assert details(journal) == KERNELS


def test_the_single_kernels_in_a_vision_tower(journal):
    """It rotates each half of a head by the angles of one axis."""
    module = pytest.importorskip("transformers.models.gemma4.modeling_gemma4")
    x, (cos, sin) = torch.randn(2, 5, 3, 16, device=DEVICE).requires_grad_(), torch.randn(2, 2, 5, 16, device=DEVICE)
    found = []
    for context in contextlib.nullcontext, stock_code:
        with context():
            out = module.apply_multidimensional_rope(x, cos, sin, torch.zeros(2, 5, 2))
            found.append((out, torch.autograd.grad(out.sin().sum(), x)))
    torch.testing.assert_close(*found)
    assert details(journal) == {"rope"}


def in_half_precision(model, dtype=torch.bfloat16):
    for label, parameter in model.named_parameters():
        parameter.data = parameter.data if "lora_" in label else parameter.data.to(dtype)
    return model


REAL_HEADS = {
    "gated": {"head_dim": 256, "num_attention_heads": 8},
    "sharing": {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 8, "hidden_size_per_layer_input": 256},
}


@pytest.mark.parametrize(
    ("name", "weights", "changes"),
    [
        extended("gated", "half", {}),
        extended("sharing", "half", {"lora": {}, "head_dim": 16}),
        extended("sharing", "float32", {"head_dim": 16}),
        *(pytest.param(name, "half", x | {"lora": {}}, marks=pytest.mark.gpu) for name, x in REAL_HEADS.items()),
    ],
    ids=str,
)
def test_under_autocast_the_error_is_no_more_than_stocks(name, weights, changes, journal, monkeypatch):
    half = torch.float16 if DEVICE == "cpu" else torch.bfloat16  # the interpreter's attention takes only the first
    if DEVICE == "cpu":
        monkeypatch.setattr(tiled, "_is_tuned_for", lambda _: True)
    model, (inputs, targets, idle) = build(name, **changes).bfloat16().float(), completions()
    with stock_code():
        truth = gradients(model, padded(model, inputs, targets), idle)
    model = in_half_precision(model, half) if weights == "half" else model
    errors = half_errors(model, inputs, targets, idle, half, truth)
    assert errors[0] <= 1.5 * errors[1]
    assert_fused(journal)
