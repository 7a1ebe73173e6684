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
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_attention_heads n_head num_heads num_experts num_local_experts n_routed_experts moe_num_experts",
    3: "sliding_window",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group first_k_dense_replace",
    0: "pad_token_id bos_token_id eos_token_id num_kv_shared_layers",
}
_LAYERS = 4


def causal_model_types() -> list[str]:
    return sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def _shrunk(config: Any) -> Any:
    fields = config.to_dict()
    sizes = {name: size for size, names in _SIZES.items() for name in names.split()}
    small: dict[str, Any] = {name: size for name, size in sizes.items() if type(fields.get(name)) is int}
    if "qk_rope_head_dim" in small:  # latent attention derives the rest
        small |= {"num_key_value_heads": 4}
        small.pop("head_dim", None)
        fields = {name: value for name, value in fields.items() if name not in ("head_dim", "qk_head_dim")}
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in fields.items():
        if name in ("num_hidden_layers", "n_layer", "num_layers", "n_layers", "depth", "decoder_layers"):
            small[name] = _LAYERS
        elif isinstance(value, list) and len(value) == depth:  # one entry a layer: keep every kind
            kinds = [kind for i, kind in enumerate(value) if kind not in value[:i]]
            small[name] = (kinds * _LAYERS)[-_LAYERS:]
        elif isinstance(nested := getattr(config, name, None), transformers.PretrainedConfig):
            small[name] = _shrunk(nested)
    fields = {name: value for name, value in fields.items() if name not in ("model_type", "transformers_version")}
    return type(config)(**copy.deepcopy(fields | small | {"initializer_range": 0.1}))


def build(model_type: str) -> Any:
    """Raises whatever the model does if this recipe does not suit it."""
    config = _shrunk(transformers.AutoConfig.for_model(model_type))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > _MOST_PARAMETERS:
        raise ValueError(f"{model_type} still has {size:,} parameters")
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config)
