"""Stand in for a model's image encoder: run it once on the distinct images, and give each placeholder its feature."""

import copy
import functools
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from patchkit.engine.context import Function, wrapped
from patchkit.engine.images.batch import Images, backbone_of
from patchkit.engine.images.frozen import sparing_frozen_parts
from patchkit.engine.model.describe import Model
from patchkit.engine.swaps import Swap
from patchkit.patcher.report import JOURNAL

ENCODER = "get_image_features"
_FIELDS = "pooler_output", "deepstack_features"  # of its output: those that reach the decoder


class Features:
    """For the passes of one plan. The first encodes every image, so it reaches each weight that stock's pass would."""

    def __init__(self, images: Images) -> None:
        self._images, self._encoded = images, None

    def swapped_into(self, model: Model, picks: Tensor) -> AbstractContextManager[None]:
        encode = functools.partial(self._encode, model, picks)
        return wrapped(backbone_of(model), ENCODER, encode, Swap.IMAGES)

    def _encode(self, model: Model, picks: Tensor, stock: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self._encoded is None:
            with sparing_frozen_parts(model):
                self._encoded = stock(*args, **kwargs)
            JOURNAL.tokens.update(images=self._images.count, encoded=len(self._images.distinct))
        return picked(self._encoded, self._images.sizes.tolist(), picks)


def picked(encoded: Any, sizes: list[int], picks: Tensor) -> Any:
    """In the encoder's own form, as if for one image with just those tokens. The images have that many each."""
    if isinstance(encoded, dict):
        own: Any = copy.copy(encoded)
        for name in _FIELDS:
            if (value := getattr(encoded, name, None)) is not None:
                setattr(own, name, picked(value, sizes, picks))
        return own
    if isinstance(encoded, Tensor):
        if encoded.shape[:-1].numel() != sum(sizes):
            raise ValueError(
                f"the images give {encoded.shape[:-1].numel()} features where the text has {sum(sizes)} placeholder "
                "tokens for them. Was a row truncated, or the processor set up for another model?"
            )
        # A feature's gradients are added up in float32.
        flat = encoded.flatten(0, -2).to(torch.float32 if encoded.requires_grad else encoded.dtype)
        return flat.index_select(0, picks).to(encoded.dtype)[(None,) * (encoded.ndim - 2)]
    if [len(each) if isinstance(each, Tensor) else None for each in encoded] == sizes:
        return type(encoded)([picked(torch.cat(encoded), sizes, picks)])
    return type(encoded)(picked(each, sizes, picks) for each in encoded)
