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
        ("llama4_text", "TextMoe"),
        ("deepseek_v3", "MoE"),
    ],
)
def test_no_kind_of_layer_is_lost(name, parts):
    classes = {type(module).__name__ for module in build(name).modules()}
    assert all(any(kind.endswith(part) for kind in classes) for part in parts.split()), classes


def test_gemma_4_has_shared_keys_wide_heads_and_embeddings_for_each_layer():
    model = build("gemma4_text").model
    kinds = [(layer.self_attn.head_dim, layer.self_attn.is_kv_shared_layer) for layer in model.layers]
    assert kinds == [(16, False), (32, False), (16, True), (32, True)]
    assert isinstance(model.embed_tokens_per_layer, torch.nn.Embedding)
