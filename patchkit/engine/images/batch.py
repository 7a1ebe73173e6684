"""What a plan needs to know of a batch with images, as plain data on the host."""

import functools
import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from patchkit.engine.images import pixels
from patchkit.engine.model.describe import Model
from patchkit.engine.model.text import TYPES
from patchkit.kernels.attention.layout import Indices, to_device

IMAGE_INPUTS = frozenset({*pixels.NAMES, *TYPES})
NO_FEATURE = -1


@dataclass(frozen=True)
class Images:
    """The last two dimensions of each array but `sizes` are the batch's rows and columns."""

    distinct: list[pixels.Image]
    sizes: Indices  # their tokens
    count: int  # with the repeats
    features: Indices  # for a placeholder: its place among the distinct images' tokens
    types: dict[str, Indices]  # the inputs that mark an image's tokens with 1
    axes: Indices | None  # M-RoPE's positions
    is_two_way: bool = False  # in some layer, a run of marked tokens sees all of itself

    @property
    def planes(self) -> list[Indices]:
        """Besides its id, all that the model is told of a token."""
        return [self.features, *self.types.values(), *(() if self.axes is None else self.axes)]

    @property
    def marked(self) -> NDArray[np.bool_]:
        return next(iter(self.types.values()), np.zeros_like(self.features)) != 0

    @functools.cached_property
    def blocks(self) -> Indices | None:
        """[rows, columns, 2]: the first and last column of each token's run, or else its own twice."""
        if not self.is_two_way:
            return None
        columns, marked = np.arange(self.features.shape[1]), self.marked
        joins = np.pad(marked[:, 1:] & marked[:, :-1], ((0, 0), (1, 1)))
        firsts = np.maximum.accumulate(np.where(joins[:, :-1], 0, columns), 1)
        lasts = np.minimum.accumulate(np.where(joins[:, 1:], columns[-1], columns)[:, ::-1], 1)[:, ::-1]
        return np.stack([firsts, lasts], 2)

    def taken(self, rows: Indices, columns: Indices) -> "Images":
        """Each of those rows at its own `columns`. Beyond the last column there is text."""
        beyond = (columns + 1 - self.features.shape[1]).clip(min=0)
        places = rows[:, None], columns - beyond
        return replace(
            self,
            features=np.where(beyond, NO_FEATURE, self.features[places]),
            types={name: np.where(beyond, 0, each[places]) for name, each in self.types.items()},
            axes=None if self.axes is None else self.axes[:, *places] + beyond,
        )

    def at(self, places: Indices, device: torch.device) -> tuple[dict[str, Tensor], Tensor]:
        """For the tokens at those flat places, end to end: the model's inputs, and each placeholder's feature."""
        planes = self.types | ({} if self.axes is None else {"position_ids": self.axes})
        packed = [each.reshape(*each.shape[:-2], 1, -1).take(places, -1) for each in planes.values()]
        features = self.features.take(places)
        picks, *tensors = to_device([features[features != NO_FEATURE], *packed], device)
        return dict(zip(planes, tensors, strict=True)) | self._joined, picks

    @functools.cached_property
    def _joined(self) -> dict[str, Tensor]:
        return pixels.joined(self.distinct)


def backbone_of(model: Model) -> Any:
    """The module that joins the tower to the decoder. In transformers 4, `base_model` may be the whole."""
    inner = model.inner
    return getattr(inner, "model", inner) if inner.base_model is inner else inner.base_model


def placeholder_of(model: Model) -> int | None:
    return getattr(model.inner.config, "image_token_id", None)


def read(model: Model, inputs: Mapping[str, Any], merges: bool) -> Images | None:
    """None unless each image is known to fill the next placeholders. If it `merges`, equal images count as one."""
    images, placeholder = pixels.split(inputs), placeholder_of(model)
    names = [name for name in ("input_ids", "attention_mask", *TYPES) if inputs.get(name) is not None]
    if images is None or len({getattr(inputs[name], "shape", None) for name in names}) > 1:
        return None
    host = {name: inputs[name].cpu() for name in (*names, pixels.GRID) if inputs.get(name) is not None}
    is_placeholder = host["input_ids"].numpy() == placeholder
    sizes, types = _sizes(images, is_placeholder), {name: host[name].long().numpy() for name in TYPES if name in host}
    if sizes is None or not _marks_tokens([*types.values()], host.get("attention_mask")):
        return None
    firsts = pixels.firsts([[*each.inputs.values()] for each in images]) if merges else np.arange(len(images))
    if not np.array_equal(sizes, sizes[firsts]):
        return None
    kept, numbers = np.unique(firsts, return_inverse=True)
    moves = (sizes[kept].cumsum() - sizes[kept])[numbers] - (sizes.cumsum() - sizes)
    features = np.full(is_placeholder.shape, NO_FEATURE)
    features[is_placeholder] = np.arange(sizes.sum()) + moves.repeat(sizes)
    axes = None if inputs.get("position_ids") is not None else _axes(model, host)
    return Images([images[index] for index in kept], sizes[kept], len(images), features, types, axes)


def _sizes(images: list[pixels.Image], is_placeholder: NDArray[np.bool_]) -> Indices | None:
    """Images of several shapes have a run of placeholders each, or else share them out by weight."""
    is_last = is_placeholder & ~np.pad(is_placeholder[:, 1:], ((0, 0), (0, 1)))
    ends, weights = np.flatnonzero(is_last[is_placeholder]) + 1, np.array([each.weight for each in images])
    if len(ends) == len(images) and len(images[0].inputs) > 1:
        return np.diff(ends, prepend=0)
    sizes, rest = np.divmod(weights * is_placeholder.sum(), weights.sum())
    return sizes if sizes.all() and not rest.any() and np.isin(ends, sizes.cumsum()).all() else None


def _marks_tokens(types: list[Indices], mask: Tensor | None) -> bool:
    """Whether they agree, and mark neither padding nor anything but images."""
    allowed = True if mask is None else (mask != 0).numpy()
    return all(np.array_equal(each, (types[0] != 0) & allowed) for each in types)


def _axes(model: Model, host: dict[str, Tensor]) -> Indices | None:
    """By the model's own loop over the rows, which on the host waits for nothing."""
    if (function := getattr(backbone_of(model), "get_rope_index", None)) is None:
        return None
    named = [each for each in inspect.signature(function).parameters.values() if each.kind is not each.VAR_KEYWORD]
    if any(each.default is each.empty and each.name not in host for each in named):
        return None
    return function(**{each.name: host[each.name] for each in named if each.name in host})[0].numpy()
