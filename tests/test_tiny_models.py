"""The models behind docs/reference/models.md have the kinds of layer that their families have."""

import pytest
import torch

from tools import tiny_models


def build(name):
    return tiny_models.build(name, tiny_models.depth(name))


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("lfm2", "ShortConv Attention"),
        ("jamba", "MambaMixer Attention SparseMoeBlock"),
        ("nemotron_h", "Mamba2Mixer Attention MoE"),
        ("nemotron_h/nano-9b", "Mamba2Mixer Attention MLP"),
        ("granitemoehybrid", "MambaLayer Attention MoE"),
        ("falcon_h1", "Mixer Attention RMSNormGated"),
        ("qwen3_5", "ForConditionalGeneration VisionModel GatedDeltaNet Attention"),
        ("qwen3_5_moe", "ForConditionalGeneration GatedDeltaNet Attention SparseMoeBlock"),
        ("qwen3_5_text", "ForCausalLM GatedDeltaNet Attention"),
        ("gemma4", "ForConditionalGeneration VisionModel AudioModel"),
        ("llama4_text", "TextMoe"),
        ("deepseek_v3", "MoE"),
    ],
)
def test_no_kind_of_layer_is_lost(name, parts):
    classes = {type(module).__name__ for module in build(name).modules()}
    assert all(any(kind.endswith(part) for kind in classes) for part in parts.split()), classes


def test_gemma_4_e2b_has_shared_keys_wide_heads_and_embeddings_for_each_layer():
    model = build("gemma4_text").model
    kinds = [(layer.self_attn.head_dim, layer.self_attn.is_kv_shared_layer) for layer in model.layers]
    assert kinds == [(size, is_shared) for is_shared in (False, True) for size in (16, 16, 32)]
    assert {layer.self_attn.num_key_value_groups for layer in model.layers} == {8}
    assert isinstance(model.embed_tokens_per_layer, torch.nn.Embedding)


@pytest.mark.parametrize(
    ("name", "has_experts", "has_keys_as_values"),
    [("gemma4", False, False), ("gemma4/31b", False, True), ("gemma4/26b-a4b", True, True)],
)
def test_gemma_4s_variants(name, has_experts, has_keys_as_values):
    layers = build(name).model.language_model.layers
    assert {hasattr(layer, "experts") for layer in layers} == {has_experts}
    first_global = next(layer.self_attn for layer in layers if not layer.self_attn.is_sliding)
    assert (first_global.v_proj is None) == has_keys_as_values


def test_a_variant_that_does_not_exist_is_not_taken_for_the_default():
    with pytest.raises(ValueError, match="no variant"):
        tiny_models.build("gemma4/e3b")
