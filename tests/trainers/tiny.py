"""Tiny random models, a one-token-a-word tokenizer, and data to match."""

import copy
import itertools
import random
import types

import datasets
import tokenizers
import torch
import transformers

VOCABULARY, PAD, EOS = 67, 0, 1

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": PAD,
    "bos_token_id": EOS,
    "eos_token_id": EOS,
    "initializer_range": 0.2,  # logits of a few units, so that scales and caps matter
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_LFM2 = {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
_QWEN3_5 = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "head_dim": 32}
_QWEN3_5 |= {"linear_value_head_dim": 16, "rope_parameters": _MROPE, "tie_word_embeddings": True}
# A first token's gated norm is of q.k times v, and jumps where that is 0. Otherwise bfloat16's gradient is 30% noise.
_QWEN3_5 |= {"initializer_range": 0.05, "rms_norm_eps": 1e-3}
_QWEN3_5 |= {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_GEMMA4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 3}
_GEMMA4 |= {"num_key_value_heads": 1, "head_dim": 16, "global_head_dim": 32, "num_kv_shared_layers": 2}
_GEMMA4 |= {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCABULARY, "use_double_wide_mlp": True}
_GEMMA4 |= {"final_logit_softcapping": 30.0, "hidden_size": 64}
_GRANITE4 = {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 48}
_NEMOTRON = {"hybrid_override_pattern": "M-*M", "num_hidden_layers": 4, "mamba_num_heads": 4, "mamba_head_dim": 16}
_NEMOTRON |= {"ssm_state_size": 8, "n_groups": 2, "chunk_size": 8}
_LATENT = {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
_LATENT |= {"qk_nope_head_dim": 16, "first_k_dense_replace": 2}
_BLOCKS = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "initializer_range": 0.14}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": False}),
    "tied": ("qwen3", {"tie_word_embeddings": True}),
    "capped": ("gemma2", {"final_logit_softcapping": 1.5, "attn_logit_softcapping": None}),
    "multiplied": ("cohere", {"logit_scale": 0.3}),
    "divided": ("granite", {"logits_scaling": 4.0}),
    "biased": ("phi", {}),
    "dropout": ("gpt2", {}),
    "bare-decoder": ("opt", {"ffn_dim": 48}),  # its forward skips its base model
    "moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    "balanced-moe": ("mixtral", {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}),
    "sampling-router": ("phimoe", {"num_local_experts": 4, "router_jitter_noise": 0.0, "input_jitter_noise": 0.0}),
    # Has a scale in its config that its forward never applies.
    "unused-scale": ("llama", {"logit_scale": 0.5}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
    "mistral": ("mistral", {"sliding_window": None}),
    "windowed": ("mistral", {"sliding_window": 3}),
    "gemma2": ("gemma2", {"sliding_window": 3, "query_pre_attn_scalar": 4, "attn_logit_softcapping": None}),
    "softcapped": ("gemma2", {"sliding_window": 3, "query_pre_attn_scalar": 4, "attn_logit_softcapping": 1.0}),
    "gemma3": ("gemma3_text", {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}),
    "phi3": ("phi3", {"sliding_window": 5}),
    # Some micro-batches are wider than 15 and some are not.
    "longrope": (
        "phi3",
        {
            "original_max_position_embeddings": 15,
            "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4},
        },
    ),
    "olmo2": ("olmo2", {}),
    "absolute": ("gpt2", dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)),
    "convolutional": ("lfm2", _LFM2),
    "biased-convolutional": ("lfm2", _LFM2 | {"conv_bias": True}),
    "falcon-h1": ("falcon_h1", _MAMBA | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5}),
    "bamba": ("bamba", _MAMBA | {"attn_layer_indices": [1]}),
    "delta": ("qwen3_5_text", _DELTA | {"layer_types": ["linear_attention", "full_attention"]}),
    "qwen3.5": ("qwen3_5_text", _QWEN3_5),
    "gemma4": ("gemma4_text", _GEMMA4),
    "granite4": ("granitemoehybrid", _MAMBA | _GRANITE4),
    "nemotron-h": ("nemotron_h", _NEMOTRON),
    "latent": ("deepseek_v3", _LATENT),
    "no-experts": (
        "granitemoehybrid",
        _MAMBA | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 48},
    ),
    "many-experts": ("qwen3_moe", {"num_experts": 32, "num_experts_per_tok": 1, "moe_intermediate_size": 16}),
    "partly-rotary": ("phi3", {"head_dim": 80, "hidden_size": 320, "partial_rotary_factor": 0.4}),
    "wide-heads": ("llama", {"head_dim": 16}),  # the least that flex attention and Triton's take
    "blocks": ("llama", _BLOCKS),
    "biased-blocks": ("qwen2", _BLOCKS),
    "interleaved": ("glm4", {}),
    "dynamic": ("llama", {"max_position_embeddings": 14, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
    "no-scale": ("llama", {"logit_scale": None}),
    "tuned-temperature": (
        "llama4_text",
        {"floor_scale": 20, "no_rope_layers": [1, 0], "layer_types": ["full_attention"] * 2, "moe_layers": []}
        | {"attn_scale": 1.0, "intermediate_size_mlp": 48},
    ),
}

# Mixtures of experts, all of the same widths, so that a GPU compiles each kernel once.
_ROUTED = {"head_dim": 16, "intermediate_size": 32, "num_experts_per_tok": 2}
_SPARSE = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0, "head_dim": 8}
MIXTURES = {
    "qwen3": ("qwen3_moe", _ROUTED | {"num_experts": 8, "moe_intermediate_size": 32, "norm_topk_prob": True}),
    "gpt-oss": ("gpt_oss", _ROUTED | {"num_local_experts": 8, "sliding_window": 3}),
    "mixtral": ("mixtral", _ROUTED | {"num_local_experts": 8}),
    "granite": (
        "granitemoe",
        _ROUTED | {"num_local_experts": 8, "attention_multiplier": 0.25, "residual_multiplier": 0.7},
    ),
    "deepseek": ("deepseek_v3", _ROUTED | _LATENT | _SPARSE | {"moe_intermediate_size": 32}),
}
MODELS["moe-blocks"] = ("qwen3_moe", MODELS["blocks"][1] | MODELS["moe"][1])
MODELS |= {f"moe-{family}": each for family, each in MIXTURES.items()}  # each may also end in "-decisive"


def auto_class(reward):
    return transformers.AutoModelForSequenceClassification if reward else transformers.AutoModelForCausalLM


def model(name, attention=None, reward=False, **changes):
    model_type, fields = MODELS[name.removesuffix("-decisive")]
    if is_decisive := name.endswith("-decisive"):
        fields = fields | {"initializer_range": 0.1}
    torch.manual_seed(0)
    changes |= {"num_labels": 1} if reward else {}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(_COMMON | fields | changes))
    built = auto_class(reward).from_config(config, attn_implementation=attention)
    for label, parameter in built.named_parameters() if model_type == "gemma4_text" else ():
        if "k_norm" in label:  # its attention has no other scale, and would be nearly one-hot
            parameter.data *= len(parameter) ** -0.5
    if name.startswith("moe-"):
        _vary_biases(built, clamped=not is_decisive)  # rounding can tip a value over a clamp, too
    if is_decisive:
        _make_decisive(built)
    return built


@torch.no_grad()
def _vary_biases(built, clamped):
    """They start at zero, as does the one by which DeepSeek chooses."""
    for label, tensor in built.state_dict().items():
        if "bias" in label:
            tensor.normal_(std=0.1)
        if label.endswith("gate_up_proj_bias") and clamped:
            tensor[:, 0], tensor[:, 3] = 7.0, -7.0  # a gate and an up, each beyond gpt-oss's limit half the time


@torch.no_grad()
def _make_decisive(built):
    """Each token's id picks two experts by a wide margin, other ones in each layer, and one expert gets no token.

    The first 8 numbers of the embedding name them. The routers read just those, and no layer adds to them.
    """
    pairs = [
        pair for group in (range(4), range(4, 7)) for pair in itertools.permutations(group, 2)
    ]  # DeepSeek's groups
    code = built.get_input_embeddings().weight[:, :8].fill_(-1.25)
    for token, row in enumerate(code):
        row[list(pairs[token % len(pairs)])] = torch.tensor([1.75, 1.25])
    for number, layer in enumerate(built.model.layers):
        for label, parameter in layer.named_parameters():
            if label.endswith(("gate.weight", "router.weight")):
                parameter.zero_()[torch.arange(8) ^ (5 * number % 8), torch.arange(8)] = 1.0
            elif label.endswith(("o_proj.weight", "down_proj.weight", "experts.down_proj")):
                is_transposed = parameter.ndim == 3 and built.config.model_type == "gpt_oss"
                parameter.narrow(-1 if is_transposed else -2, 0, 8).zero_()


def with_tower(name):
    """As the family's checkpoints are: the class for conditional generation, with a vision tower."""
    text = (alone := model(name)).config.to_dict()
    tower = {"hidden_size": 16, "intermediate_size": 16}
    if name == "gemma4":
        tower |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
        tower |= {"position_embedding_size": 16}
    else:
        tower |= {"depth": 1, "num_heads": 2, "out_hidden_size": text["hidden_size"], "num_position_embeddings": 16}
    model_type = MODELS[name][0].removesuffix("_text")
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=tower)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(alone.model.state_dict())
    if name == "gemma4":  # or it would only repeat its input, and a group's gradients would cancel
        whole.model.language_model.norm.weight.data *= 0.2
    return whole


def tokenizer(last_word=f"w{VOCABULARY - 1}"):
    words = ["<pad>", "<eos>", "<unk>", *(f"w{i}" for i in range(3, VOCABULARY - 1)), last_word]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        eos_token="<eos>",
        unk_token="<unk>",
        model_input_names=["input_ids", "attention_mask"],
        chat_template="{% for message in messages %}{{ message.content }}{% endfor %}",
    )


def dataset(trainer, rows):
    rng = random.Random(rows)
    paired = dict.fromkeys(("DPO", "ORPO", "CPO", "Reward"), ("chosen", "rejected"))
    chatting = "GKD", "GOLD", "IWOPD"
    columns = "prompt", *(paired | dict.fromkeys(("SFT", "KTO", *chatting), ("completion",))).get(trainer, ())

    def text():
        return "".join(f" w{rng.randrange(3, VOCABULARY)}" for _ in range(rng.randint(2, 9)))

    table = {column: [text() for _ in range(rows)] for column in columns}
    if trainer == "KTO":
        table["label"] = [row % 3 != 1 for row in range(rows)]
    if trainer == "SDFT":
        table["privileged_context"] = [text() for _ in range(rows)]
    if trainer in (*chatting, "Distillation"):
        roles = {"prompt": "user", "completion": "assistant"}
        chats = [[{"role": roles[c], "content": table[c][row]} for c in columns] for row in range(rows)]
        table = {"messages" if trainer in chatting else "prompt": chats}
    return datasets.Dataset.from_dict(table)


def reward(completion_ids, **_):
    """Groups of four take turns: one row at the group's mean, all four tied, and then no ties.

    The ties are exact. Otherwise their advantages would be rounding errors, whose signs decide the logged clip ratios.
    """
    untied = [sum(ids) % 7 / 7 + row / 100 for row, ids in enumerate(completion_ids)]
    return [[(0.0, 0.5, 0.625, 0.875)[row % 4], 0.5, value][row // 4 % 3] for row, value in enumerate(untied)]


def replayed_generate(input_ids, return_dict_in_generate=False, **_):
    """Completions that depend on the prompts alone, for comparing runs whose weights are rounded differently."""
    rng = random.Random(int(input_ids.sum()))
    rows = [[rng.randrange(3, VOCABULARY) for _ in range(rng.randint(1, 7))] + [EOS] for _ in input_ids]
    ids = torch.cat([input_ids, input_ids.new_tensor([row + [PAD] * (8 - len(row)) for row in rows])], dim=1)
    return types.SimpleNamespace(sequences=ids) if return_dict_in_generate else ids
