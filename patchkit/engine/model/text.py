"""Text alone, for a model that could take images too."""

from typing import Any

from torch import Tensor

from patchkit.engine.model.describe import Model

_TYPES = "token_type_ids", "mm_token_type_ids"


def without_blank_types(model: Model, inputs: dict[str, Any]) -> dict[str, Any]:
    """A processor marks image tokens even if there are none. Waits for the device, if there are such marks."""
    if model.config is model.inner.config:  # in a text model, type 0 may have an embedding
        return inputs
    return {name: x for name, x in inputs.items() if name not in _TYPES or not isinstance(x, Tensor) or x.any()}
