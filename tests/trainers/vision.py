"""Tiny vision-language models, their families' own processors, and pictures.

A processor needs torchvision, so it is for a process that has `support.with_torchvision()` on its path.
"""

import copy

import numpy as np
import PIL.Image
import torch
import transformers

from tests.trainers import tiny

IMAGE, START, END, VIDEO, AUDIO, AUDIO_START, AUDIO_END, VOCABULARY = range(tiny.VOCABULARY, tiny.VOCABULARY + 8)
PLACEHOLDERS = [IMAGE, VIDEO, AUDIO]
WINDOW = 4  # Gemma's, which most pictures are longer than
SIDE = 4  # the pixels along one token, where a picture keeps its size

_TOWER = {"hidden_size": 16, "intermediate_size": 24, "initializer_range": 0.1}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "patch_size": 2, "out_hidden_size": 32}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16}
_SQUARE_TOWER = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 12}
_GEMMA4_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
_GEMMA4_TOWER |= {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 16}
_MLLAMA_TOWER = _TOWER | {"num_hidden_layers": 1, "num_global_layers": 1, "attention_heads": 2, "image_size": 8}
_MLLAMA_TOWER |= {"patch_size": 4, "intermediate_layers_indices": [0], "vision_output_dim": 32}
_AUDIO_TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
_AUDIO_TOWER |= {"subsampling_conv_channels": [128, 4], "use_clipped_linears": False}

_WIDE = {"head_dim": 16, "initializer_range": 0.1}  # the narrowest heads that Triton's attention takes
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
_GEMMA3 = _WIDE | tiny.MODELS["gemma3"][1] | {"sliding_window": WINDOW, "query_pre_attn_scalar": 16}
_GEMMA4 = tiny.MODELS["gemma4"][1] | {"sliding_window": WINDOW, "vocab_size_per_layer_input": VOCABULARY}

_QWEN_IDS = {"video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": END}
_GEMMA3_IDS = {"boi_token_index": START, "eoi_token_index": END, "mm_tokens_per_image": 9}
_GEMMA4_IDS = {"boi_token_id": START, "eoi_token_id": END, "video_token_id": VIDEO, "audio_token_id": AUDIO}
_GEMMA4_IDS |= {"boa_token_id": AUDIO_START, "eoa_token_index": AUDIO_END}

# The model's type, and the fields of its text config, its tower's and its own.
FAMILIES = {
    "qwen2.5-vl": (
        "qwen2_5_vl",
        _WIDE | _MROPE | {"hidden_size": 64},
        _QWEN_TOWER | {"out_hidden_size": 64, "window_size": 8, "fullatt_block_indexes": [1]},
        _QWEN_IDS,
    ),
    "qwen3-vl": (
        "qwen3_vl",
        _WIDE | _MROPE | {"num_hidden_layers": 3},
        _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]},
        _QWEN_IDS,
    ),
    "qwen3.5": ("qwen3_5", tiny.MODELS["qwen3.5"][1], _QWEN3_TOWER, _QWEN_IDS),
    "gemma3": ("gemma3", _GEMMA3, _SQUARE_TOWER | {"patch_size": 2, "vision_use_head": False}, _GEMMA3_IDS),
    "gemma4": ("gemma4", _GEMMA4 | {"use_bidirectional_attention": "vision"}, _GEMMA4_TOWER, _GEMMA4_IDS),
    "gemma4-causal": ("gemma4", _GEMMA4, _GEMMA4_TOWER, _GEMMA4_IDS),
    "gemma4-audio": ("gemma4", _GEMMA4, _GEMMA4_TOWER, _GEMMA4_IDS | {"audio_config": _AUDIO_TOWER}),
    "llava": (
        "llava",
        _WIDE | {"model_type": "llama"},
        _SQUARE_TOWER | {"model_type": "clip_vision_model", "patch_size": 4},
        {"image_seq_length": 9},
    ),
    "mllama": ("mllama", {"num_hidden_layers": 3, "cross_attention_layers": [1]}, _MLLAMA_TOWER, {}),
}


@torch.no_grad()
def model(family, attention=None, **changes):
    """`changes` are to its own config. It needs no torchvision."""
    model_type, text, tower, own = copy.deepcopy(FAMILIES[family])
    own["image_token_index" if model_type in ("gemma3", "llava", "mllama") else "image_token_id"] = IMAGE
    text = tiny._COMMON | text | {"vocab_size": VOCABULARY}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=tower, **own | changes)
    built = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=attention)
    for label, parameter in built.named_parameters():
        # These start constant, and would hide the picture or its grid.
        if label.endswith(("mm_input_projection_weight", "position_embedding_table")):
            parameter.normal_(std=0.2)
        elif label.endswith(("attn_gate", "mlp_gate")):
            parameter.fill_(0.5)
        elif model_type == "gemma4" and "k_norm" in label:  # its attention would be nearly one-hot
            parameter *= len(parameter) ** -0.5
        elif model_type == "gemma4" and label.endswith("language_model.norm.weight"):  # it would repeat its input
            parameter *= 0.2
    return built


def _tokenizer(names, picture, clip=""):
    """`names` are the family's for the ids from IMAGE on, and the rest is what stands for each medium in a chat."""
    tokenizer = tiny.tokenizer()
    tokens = ["<|image|>", "<|start|>", "<|end|>", "<|video|>", "<|audio|>", "<|audio-start|>", "<|audio-end|>"]
    tokenizer.add_tokens(tokens, special_tokens=True)
    template = (
        "{% for message in messages %}{{ ' w3 ' if message.role == 'user' else ' w4 ' }}"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        f"{{{{ {{'image': '{picture}', 'video': '{clip}', 'audio': '<|audio|>'}}.get(part.type) or part.text }}}}"
        "{% endfor %}{% endif %}{{ ' <eos>' if message.role == 'assistant' }}{% endfor %}"
        "{{ ' w4 ' if add_generation_prompt }}"
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        **tokenizer.special_tokens_map,
        bos_token="<eos>",
        extra_special_tokens={f"{name}_token": token for name, token in zip(names.split(), tokens, strict=False)},
        model_input_names=tokenizer.model_input_names,
        chat_template=template,
    )


def processor(family):
    model_type = FAMILIES[family][0]
    if model_type.startswith("qwen"):
        names, size = "image vision_start vision_end video", {"shortest_edge": SIDE**2, "longest_edge": 64**2}
        tokenizer = _tokenizer(names, "<|start|><|image|><|end|>", "<|start|><|video|><|end|>")
        kind, videos = transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor
        if model_type == "qwen2_5_vl":
            kind, videos = transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor
        parts = {"image_processor": transformers.Qwen2VLImageProcessor(patch_size=2, size=size)}
        parts["video_processor"] = videos(patch_size=2, size=size, do_sample_frames=False)
    elif model_type == "gemma3":
        kind, tokenizer = transformers.Gemma3Processor, _tokenizer("image boi eoi", "<|start|>")
        images = transformers.Gemma3ImageProcessor(size={"height": 12, "width": 12})
        parts = {"image_processor": images, "image_seq_length": 9}
    elif model_type == "gemma4":
        kind = transformers.Gemma4Processor
        tokenizer = _tokenizer("image boi eoi video audio boa eoa", "<|image|>", "<|video|>")
        small = {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70, "do_resize": False}
        parts = {"image_processor": transformers.Gemma4ImageProcessor(**small)}
        parts["video_processor"] = transformers.Gemma4VideoProcessor(**small, do_sample_frames=False)
        parts["feature_extractor"] = transformers.Gemma4AudioFeatureExtractor()
    elif model_type == "llava":
        kind, tokenizer = transformers.LlavaProcessor, _tokenizer("image", "<|image|>")
        images = transformers.CLIPImageProcessor(size={"shortest_edge": 12}, crop_size={"height": 12, "width": 12})
        parts = {"image_processor": images, "patch_size": 4, "num_additional_image_tokens": 1}
        parts["vision_feature_select_strategy"] = "default"
    else:
        kind, tokenizer = transformers.MllamaProcessor, _tokenizer("image", "<|image|>")
        parts = {"image_processor": transformers.MllamaImageProcessor(size={"height": 8, "width": 8})}
    return kind(tokenizer=tokenizer, chat_template=tokenizer.chat_template, **parts)


def picture(family, seed, rows, columns):
    """Noise, of that many tokens. With a seed and an area in common, Qwen's and Gemma 4's pixel values are equal."""
    tile = SIDE if family.startswith("qwen") else 2  # what the processor lists row by row
    shape = rows * SIDE // tile, columns * SIDE // tile, tile, tile, 3
    tiles = np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)
    return PIL.Image.fromarray(tiles.swapaxes(1, 2).reshape(rows * SIDE, columns * SIDE, 3))
