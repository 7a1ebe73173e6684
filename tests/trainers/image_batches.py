"""Batches for the models of vision.py, laid out as their processors would, with no torchvision."""

import torch

from patchkit.engine.request import IGNORED, next_tokens

from . import tiny, vision
from .test_planner import DEVICE

FAMILIES = [family for family in vision.FAMILIES if family != "mllama"]
# A picture is a seed, and its rows and columns of tokens. TALL has WIDE's pixels under another grid.
WIDE, TALL, OTHER, SMALL = (0, 2, 3), (0, 3, 2), (1, 2, 3), (2, 1, 2)


def _picture(family, seed, rows, columns):
    """Its inputs, and how many tokens it has."""
    generator, patches = torch.Generator().manual_seed(seed), 4 * rows * columns
    if family.startswith("qwen"):
        grid = torch.tensor([[1, 2 * rows, 2 * columns]])
        return {"pixel_values": torch.randn(patches, 24, generator=generator), "image_grid_thw": grid}, rows * columns
    if family.startswith("gemma4"):
        values, places = torch.zeros(1, 36, 12), torch.full((1, 36, 2), -1)
        values[0, :patches] = torch.rand(patches, 12, generator=generator)
        places[0, :patches] = torch.cartesian_prod(torch.arange(2 * rows), torch.arange(2 * columns)).flip(1)
        return {"pixel_values": values, "image_position_ids": places}, rows * columns
    return {"pixel_values": torch.randn(1, 3, 12, 12, generator=generator).roll(rows, 3)}, 9


def batch(family, prompts, completions=None):
    """A prompt lists ids and pictures. The inputs, and the completions' targets."""
    pictures, texts = [], []
    for prompt in prompts:
        texts.append([])
        for part in prompt:
            if isinstance(part, int):
                texts[-1].append(part)
                continue
            inputs, count = _picture(family, *part)
            pictures.append(inputs)
            tokens = [vision.IMAGE] * count
            texts[-1] += tokens if family == "llava" else [vision.START, *tokens, vision.END]
    completions = completions or [[]] * len(texts)
    left, right = max(map(len, texts)), max(map(len, completions))
    rows = zip(texts, completions, strict=True)
    ids = torch.tensor([[tiny.PAD] * (left - len(p)) + p + c + [tiny.PAD] * (right - len(c)) for p, c in rows])
    inputs = {"input_ids": ids, "attention_mask": (ids != tiny.PAD).long()}
    inputs |= {name: torch.cat([each[name] for each in pictures]) for name in pictures[0]}
    if family != "llava":
        inputs["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = (ids == vision.IMAGE).long()
    labels = ids.masked_fill((ids == tiny.PAD) | (torch.arange(left + right) < left), IGNORED)
    return {name: each.to(DEVICE) for name, each in inputs.items()}, next_tokens(labels).to(DEVICE)
