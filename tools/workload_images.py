"""The images of the jobs that have them, and Qwen3-VL's processor on the jobs' own tokenizer."""

import functools
import io
import random
from typing import Any

import datasets
import numpy as np
import PIL.Image
import torch
import transformers

# By the config's field. They are the last of a vocabulary, and no text or sample may have them.
MARKERS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}{% endfor %}"
)


def marker_ids(vocab_size: int) -> dict[str, int]:
    return dict(zip(MARKERS, range(vocab_size - len(MARKERS), vocab_size), strict=True))


def processor(tokenizer: Any, tower: dict[str, Any]) -> Any:
    """With the published checkpoint's mean and deviation, and limits that resize none of the jobs' images."""
    options = {"patch_size": tower["patch_size"], "merge_size": tower["spatial_merge_size"]}
    options |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    images = transformers.Qwen2VLImageProcessor(size={"shortest_edge": 32**2, "longest_edge": 4096**2}, **options)
    videos = transformers.Qwen3VLVideoProcessor(**options)
    return transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=_TEMPLATE)


@functools.cache
def _scene(side: int) -> PIL.Image.Image:
    """Noise that is equally strong in each octave, as a photo's detail is, with less of it in the colours."""
    rng, planes = np.random.default_rng(0), np.zeros((3, side, side), np.float32)
    for octave in range(side.bit_length() - 2):
        for plane in planes[: 3 if octave > 1 else 1]:
            noise = PIL.Image.fromarray(rng.standard_normal((side >> octave,) * 2, np.float32))
            plane += np.asarray(noise.resize((side, side), PIL.Image.Resampling.BILINEAR)) * (1 if octave else 0.25)
    channels = (128 + planes.transpose(1, 2, 0) * (16, 6, 6)).clip(0, 255).astype(np.uint8)
    return PIL.Image.frombytes("YCbCr", (side, side), channels.tobytes())


def column(count: int, side: int) -> list[dict[str, Any]]:
    """JPEG files of about two bits a pixel, each from another place in one scene."""
    files = []
    for left, top in (divmod(place, side) for place in random.Random(0).sample(range(side * side), count)):
        _scene(2 * side).crop((left, top, left + side, top + side)).save(file := io.BytesIO(), "JPEG", quality=85)
        files.append({"bytes": file.getvalue(), "path": None})
    return files


def dataset(table: dict[str, list[Any]], side: int) -> datasets.Dataset:
    """The table's texts as turns of a chat, and an image in each row."""
    roles = {"prompt": "user", "completion": "assistant"}
    chats = {name: [[{"role": roles[name], "content": text}] for text in texts] for name, texts in table.items()}
    rows = datasets.Dataset.from_dict(chats | {"image": column(len(table["prompt"]), side)})
    return rows.cast_column("image", datasets.Image())


def words_of(prompt: Any) -> str:
    """A prompt's text, in whichever form a trainer passes it on."""
    if isinstance(prompt, str):
        return prompt.rpartition(MARKERS["vision_end_token_id"])[2]
    return prompt[0]["content"][-1]["text"]


def prompt_ids(trainer: Any, prompts: list[Any]) -> list[list[int]]:
    """Does to the images what GRPO does before it calls `generate`: they are processed, and moved to the device."""
    ids, _, fields = trainer._tokenize_prompts(prompts)
    transformers.Trainer._prepare_inputs(trainer, {k: v for k, v in fields.items() if isinstance(v, torch.Tensor)})
    return ids
