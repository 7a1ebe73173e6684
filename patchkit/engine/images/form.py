"""Whether a model's images can be packed: all that it does with one is to encode it and fill its placeholders.

A twin is watched on one short row that has a real image twice, as stock would run it and as a packed pass would.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchkit.engine.attention import Switches
from patchkit.engine.images import batch, pixels
from patchkit.engine.images.batch import NO_FEATURE, Images, backbone_of
from patchkit.engine.images.features import ENCODER, picked
from patchkit.engine.model.decoder import Decoder, Watcher
from patchkit.engine.model.describe import Model
from patchkit.engine.model.probe import attempt, ordinary_ids, twin_of
from patchkit.engine.reasons import Reason, Why
from patchkit.kernels.attention.layout import Indices


def images_of(model: Model, decoder: Decoder, inputs: dict[str, Any], merges: bool) -> Images | Reason:
    """For `inputs` with ids and pixels. If it `merges`, equal images are encoded once. Waits for the device."""
    if not hasattr(backbone_of(model), ENCODER):
        return Why.IMAGE_FORM(model=model.name)
    if not isinstance(images := attempt(lambda: batch.read(model, inputs, merges)), Images):
        return Why.IMAGE_LAYOUT()
    key = images_of, *images.distinct[0].inputs, *images.types
    found = model.description.once(key, lambda: _is_two_way(model, decoder, _short_row(model, inputs, images)))
    return found if isinstance(found, Reason) else replace(images, is_two_way=found)


def _short_row(model: Model, inputs: dict[str, Any], images: Images) -> dict[str, Tensor]:
    """Padding, and then twice the smallest image between its own opening and closing tokens, among words."""
    index, ids = int(images.sizes.argmin()), inputs["input_ids"]
    row, first = np.argwhere(images.features == images.sizes[:index].sum())[0]
    size, word = int(images.sizes[index]), ordinary_ids(model, 1, 1)[0].to(ids)

    def beside(column: int) -> Tensor:
        is_text = 0 <= column < ids.shape[1] and images.features[row, column] == NO_FEATURE
        return ids[row, column : column + 1] if is_text else word

    once = beside(first - 1), ids[row, first].expand(size), beside(first + size), word
    own = torch.cat([word, word, *once, *once])[None]
    mask = (torch.arange(own.shape[1], device=ids.device) > 0).long()[None]
    types = dict.fromkeys(images.types, (own == ids[row, first]).long())
    return {"input_ids": own, "attention_mask": mask} | types | pixels.joined([images.distinct[index]] * 2)


def _is_two_way(model: Model, decoder: Decoder, row: dict[str, Tensor]) -> bool | Reason:
    with twin_of(model) as (twin, twins):
        found = attempt(lambda: _compare(twin, Switches.of(twins[model.scope.decoder], None), decoder, row))
    return Why.PROBE_FAILED(model=model.name, what="images", error=found) if isinstance(found, Exception) else found


def _compare(twin: Model, switches: Switches, decoder: Decoder, row: dict[str, Tensor]) -> bool | Reason:
    """The encoder runs once for both, so that its rounding cannot tell them apart."""
    backbone, encoded, images = backbone_of(twin), list[Any](), batch.read(twin, row, merges=False)
    stock, places = getattr(backbone, ENCODER), np.arange(1, row["input_ids"].shape[1])

    def encode(*args: Any, **kwargs: Any) -> Any:
        encoded.append(stock(*args, **kwargs))
        return encoded[-1]

    vars(backbone)[ENCODER] = encode
    padded = Watcher(twin, switches, False, **row)
    if images is None or len(encoded) != 1:
        return Why.IMAGE_FORM(model=twin.name)
    if reason := padded.unknown_attention(twin.name, decoder.flash_backend, has_images=True):
        return reason
    blocks = [ids[0].cpu().numpy() for mask, *_ in padded.calls if (ids := mask.block_ids) is not None]
    if not all(np.array_equal(ids >= 0, images.marked[0]) and len({*ids[ids >= 0]}) == 2 for ids in blocks):
        return Why.ATTENTION_MASK(model=twin.name, terms="two-way blocks that are not its images")
    if blocks and decoder.flash_backend:
        return Why.ATTENTION_MASK(model=twin.name, terms="two-way blocks, which flash attention may drop")

    def packed(places: Indices) -> Watcher:
        own, picks = replace(images, distinct=images.distinct[:1]).at(places, twin.device)
        vars(backbone)[ENCODER] = lambda *_, **__: picked(encoded[0], images.sizes.tolist(), picks)
        positions = torch.as_tensor(places - decoder.counted_positions, device=twin.device)[None]
        text = {name: row[name][:, places] for name in ("input_ids", "attention_mask")} | {"position_ids": positions}
        return Watcher(twin, switches, False, **text | own)

    packed(places[:1])  # a pass may have no placeholder at all
    padded.seen = [each[1:] for each in padded.seen]
    is_alike = tuple(mask.window for mask, *_ in padded.calls) == decoder.windows
    is_alike = is_alike and packed(places).agrees_with(padded, row["attention_mask"][0, 1:] != 0)
    return bool(blocks) if is_alike else Why.IMAGE_FORM(model=twin.name)
