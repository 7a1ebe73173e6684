"""Regroup rows that have images. TRL has cut those into rows before it shuffles, so they move as any column does."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchkit.engine.images import pixels
from patchkit.engine.images.form import images_of
from patchkit.engine.model.decoder import Decoder
from patchkit.engine.model.describe import Model
from patchkit.engine.model.text import TYPES
from patchkit.replacements.groups.losses import MODEL_COLUMNS
from patchkit.replacements.reasons import Reason, TrainerWhy, Why

_KNOWN = {*pixels.NAMES, *TYPES, "num_images", "sampling_mask"}  # the last goes no further than the head


def has_images(batch: dict[str, Any]) -> bool:
    return batch.get(pixels.PIXELS) is not None


def _of_row(batch: dict[str, Any], row: int) -> dict[str, Tensor]:
    columns = {name: batch[name] for name in pixels.NAMES if batch.get(name) is not None}
    return {name: each[row : row + 1] if isinstance(each, Tensor) else each[row] for name, each in columns.items()}


def stay_in_place(trainer: Any, model: Model, decoder: Decoder, batch: dict[str, Any]) -> Reason | None:
    """Unless all that the model gets from this batch is text, or images that will be packed."""
    if any(batch.get(name) is not None for name in MODEL_COLUMNS - _KNOWN):
        return Why.PADDED()
    if not has_images(batch):
        return Why.PADDED() if any(batch[name].any() for name in TYPES if batch.get(name) is not None) else None
    if len(batch[pixels.PIXELS]) != len(batch["prompt_ids"]):
        return Why.PADDED()
    is_pictured = np.array([each.numel() > 0 for each in batch[pixels.PIXELS]])
    if not is_pictured.all():  # so the tower would be left out of other micro-batches than in stock
        parts = np.array_split(is_pictured, trainer.args.steps_per_generation)
        if trainer.accelerator.num_processes > 1 or not all(map(np.any, parts)):
            return TrainerWhy.SOME_IMAGES()
    images = images_of(model, decoder, _twice(batch, int(is_pictured.argmax())), merges=True)
    if isinstance(images, Reason):
        return Why.PADDED()
    return None if images.axes is None or np.array_equal(*images.axes.swapaxes(0, 1)) else TrainerWhy.IMAGE_POSITIONS()


def _twice(batch: dict[str, Any], row: int) -> dict[str, Tensor]:
    """The model's inputs for two copies of that row. A tool may have put images into its completion."""
    inputs = {name: batch[name][row : row + 1] for name in TYPES if batch.get(name) is not None} | _of_row(batch, row)
    for name, own in ("input_ids", "ids"), ("attention_mask", "mask"):
        inputs[name] = torch.cat([batch[f"{part}_{own}"][row : row + 1] for part in ("prompt", "completion")], 1)
    return {name: torch.cat([each, each]) for name, each in inputs.items()}


def image_keys(batch: dict[str, Any]) -> Tensor:
    """[rows, 1], equal for rows with the same images."""
    rows = range(len(batch["prompt_ids"]))
    keys = pixels.firsts([[*_of_row(batch, row).values()] for row in rows]) if has_images(batch) else [0] * len(rows)
    return torch.as_tensor(keys)[:, None]


def with_distinct_images(batch: dict[str, Any], keys: Tensor) -> dict[str, Any]:
    """To be kept. Rows with equal keys share one copy, and nothing refers to the whole batch's pixels."""
    firsts = keys.flatten().tolist()
    copies = {row: {name: each.clone() for name, each in _of_row(batch, row).items()} for row in set(firsts)}
    return batch | {name: [copies[row][name] for row in firsts] for name in copies[0]}


def drop_if_empty(micro_batch: dict[str, Any]) -> None:
    """One that regrouping has left with no image is text. A tower may fail on no pixels."""
    if has_images(micro_batch) and not micro_batch[pixels.PIXELS].numel():
        for name in pixels.NAMES:
            micro_batch.pop(name, None)
