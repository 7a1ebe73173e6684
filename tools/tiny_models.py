"""Shrink any of transformers' language models to a few hundred thousand random parameters."""

import copy
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY = 128
_MOST_PARAMETERS = 20_000_000
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size n_embd d_model embed_dim word_embed_proj_dim embedding_size",
    96: "intermediate_size ffn_dim n_inner ffn_hidden_size intermediate_size_mlp dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size",
    16: "head_dim global_head_dim kv_lora_rank q_lora_rank v_head_dim hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_chunk_size chunk_size mamba_d_state ssm_state_size",
    4: "num_attention_heads n_head num_heads num_experts num_local_experts n_routed_experts moe_num_experts",
    3: "sliding_window",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group first_k_dense_replace",
    0: "pad_token_id bos_token_id eos_token_id num_kv_shared_layers",
}
_OPTIONAL = ("head_dim", "num_key_value_heads", "num_experts_per_tok")  # None by default, which some models cannot run
_IMAGE = VOCABULARY - 1
_SIGLIP = {"image_size": 8, "patch_size": 4}
_QWEN_TOKENS = {"image_token_id": _IMAGE, "video_token_id": _IMAGE - 1, "vision_start_token_id": _IMAGE - 2}
_QWEN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
_QWEN_VISION = {"patch_size": 2, "out_hidden_size": 64, "fullatt_block_indexes": [1], "window_size": 4}
# Those that `batch` gives an image of four tokens, and what else they need: at the top, in the tower, and in the text.
_WITH_IMAGES: dict[str, tuple[dict[str, Any], ...]] = {
    "gemma3": ({"image_token_index": _IMAGE, "mm_tokens_per_image": 4}, _SIGLIP, {}),
    "paligemma": ({"image_token_index": _IMAGE, "projection_dim": 64}, _SIGLIP, {}),
    "qwen2_vl": (_QWEN_TOKENS, _QWEN_VISION, _QWEN_ROPE),
    "qwen2_5_vl": (_QWEN_TOKENS, _QWEN_VISION, _QWEN_ROPE),
}


def model_types() -> list[str]:
    return sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *_WITH_IMAGES})


def _shrunk(config: Any, layers: int, changes: dict[str, Any]) -> Any:
    fields = config.to_dict()
    sizes = {name: size for size, names in _SIZES.items() for name in names.split()}
    small: dict[str, Any] = {name: size for name, size in sizes.items() if type(fields.get(name)) is int}
    if fields.get("num_attention_heads"):
        small |= {name: sizes[name] for name in _OPTIONAL if name in fields and fields[name] is None}
    if "qk_rope_head_dim" in small:  # latent attention derives the rest
        small |= {"num_key_value_heads": 4}
        small.pop("head_dim", None)
        fields = {name: value for name, value in fields.items() if name not in ("head_dim", "qk_head_dim")}
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in fields.items():
        if name in ("num_hidden_layers", "n_layer", "num_layers", "n_layers", "depth", "decoder_layers"):
            small[name] = layers
        elif isinstance(value, list) and len(value) == depth:  # one entry a layer: keep every kind
            kinds = [kind for i, kind in enumerate(value) if kind not in value[:i]]
            small[name] = (kinds * layers)[-layers:]
        elif isinstance(nested := vars(config).get(name), transformers.PretrainedConfig):
            small[name] = _shrunk(nested, layers, changes.get(name, {}))
    dropped = "model_type", "transformers_version", "per_layer_config"
    fields = {name: value for name, value in fields.items() if name not in dropped}
    return type(config)(**copy.deepcopy(fields | changes | small | {"initializer_range": 0.1}))


def build(model_type: str, layers: int = 4) -> Any:
    """Raises whatever the model does if this recipe does not suit it."""
    top, vision, text = _WITH_IMAGES.get(model_type, ({}, {}, {}))
    changes = top | {"vision_config": vision, "text_config": text} if top else {}
    config = _shrunk(transformers.AutoConfig.for_model(model_type), layers, changes)
    auto = transformers.AutoModelForImageTextToText if top else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        size = auto.from_config(copy.deepcopy(config)).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"{model_type} still has {size:,} parameters")
    torch.manual_seed(0)
    return auto.from_config(config)


def batch(model_type: str) -> dict[str, Any]:
    """Two labelled rows, one of them padded. If the model takes images, the first has one."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(3, _IMAGE - 2, (2, 9), generator=generator)
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(9) < torch.tensor([[9], [6]])).long()}
    if model_type in _WITH_IMAGES:
        ids[0, 1], ids[0, 2:6] = _IMAGE - 2, _IMAGE
        is_image = (ids == _IMAGE).long()
        if model_type.startswith("qwen"):
            inputs |= {"pixel_values": torch.randn(16, 24, generator=generator), "mm_token_type_ids": is_image}
            inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]])
        else:
            inputs["pixel_values"] = torch.randn(1, 3, 8, 8, generator=generator)
            inputs["token_type_ids"] = is_image if model_type == "gemma3" else (torch.arange(9) > 5).long().repeat(2, 1)
    return inputs | {"labels": ids.masked_fill((inputs["attention_mask"] == 0) | (ids == _IMAGE), -100)}
