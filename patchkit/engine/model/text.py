"""Text alone, for a model that could take images too."""

from typing import Any

from torch import Tensor

from patchkit.engine.model.decoder import Decoder, decoder_of, ignores_zeros_for
from patchkit.engine.model.describe import Model

TYPES = "token_type_ids", "mm_token_type_ids"


def without_blank_types(model: Model, inputs: dict[str, Any]) -> dict[str, Any]:
    """A processor marks image tokens even if there are none. Waits for the device, if there are such marks."""
    names = [name for name in TYPES if isinstance(inputs.get(name), Tensor)]
    if not names or not isinstance(decoder_of(model), Decoder):
        return inputs
    blank = {name for name in names if ignores_zeros_for(model, name) and not inputs[name].any()}
    return {name: value for name, value in inputs.items() if name not in blank}
