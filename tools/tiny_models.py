"""Shrink any of transformers' language models to a few hundred thousand random parameters.

A name is a model type, or that and a variant: "gemma4/31b" is in checkpoints.toml, and "gemma3/image" gets an image.
"""

import copy
import tomllib
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from patchkit.cli.explanation import shrinking

VOCABULARY = 128
_MOST_PARAMETERS, _MOST_LAYERS = 20_000_000, 8
_SIZES = {
    VOCABULARY: shrinking.VOCABULARIES,
    64: shrinking.STREAMS,
    96: shrinking.MLPS,
    32: shrinking.EXPERT_MLPS,
    16: "head_dim kv_lora_rank q_lora_rank v_head_dim hidden_size_per_layer_input",
    8: f"qk_rope_head_dim qk_nope_head_dim rotary_dim {shrinking.SCANS}",
    4: f"{shrinking.HEADS} {shrinking.EXPERTS}",
    3: "sliding_window",
    2: f"num_key_value_heads {shrinking.CHOSEN_EXPERTS}",
    1: "n_group topk_group first_k_dense_replace",
    0: "pad_token_id bos_token_id eos_token_id num_kv_shared_layers",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_OPTIONAL = ("head_dim", "num_key_value_heads", "num_experts_per_tok")  # None by default, which some models cannot run
_IMAGE = VOCABULARY - 1
_SIGLIP = {"image_size": 8, "patch_size": 4}
_QWEN_TOKENS = {"image_token_id": _IMAGE, "video_token_id": _IMAGE - 1, "vision_start_token_id": _IMAGE - 2}
_QWEN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
_QWEN_VISION = {"patch_size": 2, "out_hidden_size": 64, "fullatt_block_indexes": [1], "window_size": 4}
# Those that can get an image of four tokens, and what else they need: at the top, in the tower, and in the text.
_WITH_IMAGES: dict[str, tuple[dict[str, Any], ...]] = {
    "gemma3": ({"image_token_index": _IMAGE, "mm_tokens_per_image": 4}, _SIGLIP, {}),
    "paligemma": ({"image_token_index": _IMAGE, "projection_dim": 64}, _SIGLIP, {}),
    "qwen2_vl": (_QWEN_TOKENS, _QWEN_VISION, _QWEN_ROPE),
    "qwen2_5_vl": (_QWEN_TOKENS, _QWEN_VISION, _QWEN_ROPE),
    "qwen3_vl": (_QWEN_TOKENS, _QWEN_VISION | {"deepstack_visual_indexes": [0]}, _QWEN_ROPE),
    "llava": ({"image_token_index": _IMAGE}, _SIGLIP, {}),
}
# Families that have no class for text alone, besides those.
_ONLY_WITH_TOWERS = "lfm2_vl", "mistral3", "qwen3_vl_moe"

_CHECKPOINTS = tomllib.loads(Path(__file__).with_name("checkpoints.toml").read_text(encoding="utf-8"))
_CHECKPOINTS |= {
    each["text_type"]: each for name, each in _CHECKPOINTS.items() if "text_type" in each and "/" not in name
}
_COMMON = "vocab_size", "hidden_size", "intermediate_size", "pad_token_id", "bos_token_id", "eos_token_id"

_BOTH = ["sliding_attention", "full_attention"]
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_INDEXER = {"index_n_heads": 2, "index_head_dim": 16, "index_block_size": 2, "index_topk_blocks": 2}
_SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": _BOTH * 2, "num_kv_shared_layers": 2}
# Kinds of layer that a family has, and that its default config or the shrinking leaves out: their names, and the fields
# that put them in. By the text config's model type.
_ADDED: dict[str, tuple[str, dict[str, Any]]] = {
    "bamba": ("attention", _MAMBA | {"attn_layer_indices": [1]}),
    "cohere2_moe": (
        "a dense layer, shared experts",
        {"mlp_layer_types": ["dense", "sparse"], "prefix_dense_intermediate_size": 96, "num_shared_experts": 1},
    ),
    "dots1": ("experts", {"n_routed_experts": 4, "n_shared_experts": 1}),
    "gemma3n_text": (
        "shared keys",
        _SHARED_KEYS | {"intermediate_size": 96, "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0]},
    ),
    "laguna": ("sliding windows", {"layer_types": _BOTH[::-1], "num_attention_heads_per_layer": [4, 6]}),
    "llama4_text": ("a dense layer", {"moe_layers": [1]}),
    "mellum": ("sliding windows", {"layer_types": _BOTH}),
    "minimax_m3_vl_text": (
        "sparse attention, a dense layer",
        _INDEXER | {"layer_types": ["full_attention", "indexed_attention"], "mlp_layer_types": ["dense", "sparse"]},
    ),
    "ministral": ("full attention", {"layer_types": _BOTH}),
}


def model_types() -> list[str]:
    """Every name that this transformers has a model type for."""
    names = {*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *_WITH_IMAGES, *_ONLY_WITH_TOWERS, *_CHECKPOINTS}
    names |= {f"{name}/image" for name in _WITH_IMAGES}
    return sorted(name for name in names if _type_of(name) in transformers.CONFIG_MAPPING)


def _type_of(name: str) -> str:
    return name.partition("/")[0]


def _shrunk(config: Any, layers: int | None, changes: dict[str, Any]) -> Any:
    """With `layers=None` it is only made narrow."""
    added = _ADDED.get(config.model_type, ("", {}))[1]
    layers = added.get("num_hidden_layers", 2) if added else layers  # for which those fields are written
    fields = config.to_dict()
    small: dict[str, Any] = {name: size for name, size in _SIZE_OF.items() if type(fields.get(name)) is int}
    if fields.get("num_attention_heads"):
        small |= {name: _SIZE_OF[name] for name in _OPTIONAL if name in fields and fields[name] is None}
    if "qk_rope_head_dim" in small:  # latent attention derives the rest
        small |= {"num_key_value_heads": 4}
        small.pop("head_dim", None)
        fields = {name: value for name, value in fields.items() if name not in ("head_dim", "qk_head_dim")}
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in fields.items():
        if name in shrinking.DEPTHS.split():
            small[name] = layers or value
        elif layers and isinstance(value, list) and len(value) == depth:  # one entry a layer: keep every kind
            kinds = [kind for i, kind in enumerate(value) if kind not in value[:i]]
            small[name] = (kinds * layers)[-layers:]
        elif (nested := shrinking.parts_of(config).get(name)) is not None:
            small[name] = _shrunk(nested, layers, changes.get(name, {}))
    fields.pop("per_layer_config", None)
    return shrinking.rebuilt(config, fields | changes | small | added | {"initializer_range": 0.1})


def _empty(config: Any) -> Any:
    with torch.device("meta"):
        return shrinking.auto_class(config.model_type).from_config(copy.deepcopy(config))


def _published(name: str) -> Any:
    entry, model_type = _CHECKPOINTS[name], _type_of(name)
    fields = {field: _SIZE_OF[field] for field in _COMMON} | {"initializer_range": 0.1} | copy.deepcopy(entry["config"])
    text = transformers.AutoConfig.for_model(entry.get("text_type", model_type), **fields)
    if text.model_type == model_type:
        return text
    whole = transformers.CONFIG_MAPPING[model_type]
    given = whole(**{tower: {} for tower in entry.get("towers", ())})
    towers = {tower: _shrunk(getattr(given, tower), 1, {}) for tower in entry.get("towers", ())}
    return whole(text_config=text, tie_word_embeddings=text.tie_word_embeddings, **towers)


def _config(name: str, layers: int | None) -> Any:
    if name in _CHECKPOINTS:
        return _published(name)
    if name != (model_type := _type_of(name)) and name not in model_types():
        raise ValueError(f"{model_type} has no variant {name}")
    top, vision, text = _WITH_IMAGES.get(model_type, ({}, {}, {}))
    changes = top | {"vision_config": vision, "text_config": text} if top else {}
    return _shrunk(transformers.AutoConfig.for_model(model_type), layers, changes)


def build(name: str, layers: int = 4) -> Any:
    """A recipe with its own pattern of layers ignores `layers`. Raises whatever a model does that it does not suit."""
    config = _config(name, layers)
    if (size := _empty(config).num_parameters()) > _MOST_PARAMETERS:
        raise ValueError(f"{name} still has {size:,} parameters")
    torch.manual_seed(0)
    return shrinking.auto_class(config.model_type).from_config(config)


def _parts(model: Any) -> set[str]:
    """The classes of its own modules, and the types of its layers."""
    classes = {type(module) for module in model.modules() if not type(module).__module__.startswith("torch.")}
    return {kind.__name__ for kind in classes} | set(getattr(model.config.get_text_config(), "layer_types", None) or ())


def depth(name: str) -> int:
    """The fewest layers, from two, that keep every part that the model has at its full depth."""
    if name in _CHECKPOINTS:
        return int(_published(name).get_text_config().num_hidden_layers)
    wanted = _parts(_empty(_config(name, None)))
    for layers in range(2, _MOST_LAYERS + 1):
        if not (lost := wanted - _parts(_empty(_config(name, layers)))):
            return layers
    raise ValueError(f"with {_MOST_LAYERS} layers, {name} still has no {', '.join(sorted(lost))}")


def checkpoint(name: str) -> tuple[str, str] | None:
    """The one whose structure it has, and what that is."""
    return (entry["checkpoint"], entry["has"]) if (entry := _CHECKPOINTS.get(name)) else None


def additions(model: Any) -> str:
    """The kinds of layer that were put into its default config."""
    return _ADDED.get(model.config.get_text_config().model_type, ("", {}))[0]


def batch(name: str) -> dict[str, Any]:
    """Two labelled rows that begin alike, one of them padded. For an image's variant, the first has one instead."""
    model_type, generator = _type_of(name), torch.Generator().manual_seed(0)
    ids = torch.randint(3, _IMAGE - 2, (2, 9), generator=generator)
    ids[1, :4] = ids[0, :4]
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(9) < torch.tensor([[9], [6]])).long()}
    if name.endswith("/image"):
        ids[0, 1], ids[0, 2:6] = _IMAGE - 2, _IMAGE
        is_image = (ids == _IMAGE).long()
        if model_type.startswith("qwen"):
            inputs |= {"pixel_values": torch.randn(16, 24, generator=generator), "mm_token_type_ids": is_image}
            inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]])
        else:
            inputs["pixel_values"] = torch.randn(1, 3, 8, 8, generator=generator)
        if model_type in ("gemma3", "paligemma"):
            inputs["token_type_ids"] = is_image if model_type == "gemma3" else (torch.arange(9) > 5).long().repeat(2, 1)
    return inputs | {"labels": ids.masked_fill((inputs["attention_mask"] == 0) | (ids == _IMAGE), -100)}
