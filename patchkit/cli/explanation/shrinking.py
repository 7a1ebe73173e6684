"""Make a model's config narrow, and leave all that the engine decides by.

The layers stay, as do the width of a head, windows and RoPE. A width keeps its remainder by a 4-bit block, of which
every alignment that a kernel asks for is a factor, and a stream that is too wide for the norm's kernel stays so.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from patchkit.kernels.layers.api import WIDEST_NORM

# What transformers' families call each size.
VOCABULARIES = "vocab_size vocab_size_per_layer_input"
STREAMS = "hidden_size n_embd d_model embed_dim word_embed_proj_dim embedding_size"
MLPS = "intermediate_size ffn_dim n_inner ffn_hidden_size intermediate_size_mlp dense_intermediate_size"
EXPERT_MLPS = "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"
HEADS = "num_attention_heads n_head num_heads"
EXPERTS = "num_experts num_local_experts n_routed_experts moe_num_experts"
CHOSEN_EXPERTS = "num_experts_per_tok moe_k moe_topk"
SCANS = "mamba_chunk_size chunk_size mamba_d_state ssm_state_size"
DEPTHS = "num_hidden_layers n_layer num_layers n_layers depth decoder_layers"

VOCABULARY, PAD, EOS = 320, 0, 1
_BLOCK, _HEADS = 64, 4
_KEY_HEADS = "num_key_value_heads num_global_key_value_heads num_kv_heads"
_MOST = {
    32: "hidden_size_per_layer_input",
    8: f"{EXPERTS} {SCANS}",
    _HEADS: "mamba_num_heads num_attention_heads_per_layer index_n_heads",
    2: f"{CHOSEN_EXPERTS} top_k_experts experts_per_token n_group linear_num_key_heads",
    1: "topk_group n_groups mamba_n_groups",
}
_WIDTHS = f"{MLPS} {EXPERT_MLPS} block_ff_dim moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank"

Fields = dict[str, Any]


def auto_class(model_type: str) -> Any:
    """That of the family's checkpoints, which is the one that TRL builds from a name."""
    has_towers = model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    has_towers &= model_type != "emu3"  # whose default config lacks the map of its image tokens
    return transformers.AutoModelForImageTextToText if has_towers else transformers.AutoModelForCausalLM


def parts_of(config: Any) -> Fields:
    """The configs inside it, by name."""
    return {name: each for name, each in vars(config).items() if isinstance(each, transformers.PretrainedConfig)}


def rebuilt(config: Any, fields: Fields) -> Any:
    """One of its class, which derives anew what it derives."""
    kept = {name: value for name, value in fields.items() if name not in ("model_type", "transformers_version")}
    return type(config)(**copy.deepcopy(kept))


def narrowed(config: Any, is_tower: bool = False) -> Any:
    """A tower, which text never reaches, also keeps just one layer."""
    fields, text = config.to_dict(), config.get_text_config()
    fields = {name: value for name, value in fields.items() if name not in ("auto_map", "quantization_config")}
    small = _narrow(fields) | {"pad_token_id": PAD, "bos_token_id": EOS, "eos_token_id": EOS}
    if layers := fields.get("per_layer_config"):
        small["per_layer_config"] = {
            key: {name: _narrow(fields | own).get(name, value) for name, value in own.items()}
            for key, own in layers.items()
        }
    if is_tower and not fields.get("layer_types"):
        small |= _each(fields, DEPTHS, lambda _: 1)
    small |= {name: narrowed(part, is_tower or text not in (part, config)) for name, part in parts_of(config).items()}
    return rebuilt(config, fields | small)


def _each(fields: Fields, names: str, change: Callable[[int], int]) -> Fields:
    """Those that are sizes, or lists with one for each layer."""
    changed: Fields = {}
    for name in names.split():
        if type(value := fields.get(name)) is int:
            changed[name] = min(value, change(value))
        elif isinstance(value, list) and all(type(each) is int for each in value):
            changed[name] = [min(each, change(each)) for each in value]
    return changed


def _first(fields: Fields, names: str) -> int:
    return next((fields[name] for name in names.split() if type(fields.get(name)) is int), 0)


def _narrow(fields: Fields) -> Fields:
    heads, stream = _first(fields, HEADS), _first(fields, STREAMS)
    small = {name: VOCABULARY for name in VOCABULARIES.split() if fields.get(name)}
    small |= _each(fields, _WIDTHS, lambda width: 2 * _BLOCK + width % _BLOCK)
    for most, names in _MOST.items():
        small |= _each(fields, names, functools.partial(min, most))
    if keys := fields.get("linear_num_key_heads"):
        small |= _each(fields, "linear_num_value_heads", lambda values: values * small["linear_num_key_heads"] // keys)
    if heads > _HEADS:
        small |= _each(fields, HEADS, lambda _: _HEADS)
        small |= _each(fields, _KEY_HEADS, lambda count: _HEADS if count == heads else 2)
    if heads and not (fields.get("head_dim") or fields.get("qk_rope_head_dim")):  # the heads divide the stream
        small |= _each(fields, STREAMS, lambda width: width // heads * min(heads, _HEADS))
    elif stream <= WIDEST_NORM:
        small |= _each(fields, STREAMS, lambda width: _BLOCK + width % _BLOCK)
    if "mamba_n_heads" in fields:  # which divide a multiple of the stream
        small |= _each(fields, "mamba_d_ssm", lambda _: _BLOCK)
        inner = small.get("mamba_d_ssm") or int(fields["mamba_expand"] * _first(fields | small, STREAMS))
        small |= {"mamba_n_heads": _HEADS, "mamba_d_head": inner // _HEADS}
    if fields.get("expand") and heads and fields.get("head_dim"):  # as Mamba 2 names those
        small["head_dim"] = fields["expand"] * small["hidden_size"] // min(heads, _HEADS)
    return small
