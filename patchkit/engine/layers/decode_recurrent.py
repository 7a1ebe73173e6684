"""A recurrent mixer's fused step between its own projections, for a layer that has no fused step as a whole."""

from collections import defaultdict
from typing import Any, cast

import torch
from torch import Tensor, nn

from patchkit.engine.layers.calls import call_of
from patchkit.engine.layers.parts import DecodeFrame
from patchkit.engine.layers.projection import launches_for
from patchkit.engine.layers.readings import Readings
from patchkit.engine.layers.token_mixers import Recurrent
from patchkit.engine.model.describe import Model
from patchkit.engine.tokens import NextTokens


class RecurrentSteps:
    """For one call of the sampler, whose prefill has run these mixers fused."""

    def __init__(self, model: Model) -> None:
        self._readings, self._kept = Readings(model), defaultdict[nn.Module, dict[Any, Any]](dict)

    def __call__(self, module: nn.Module, x: Tensor, tokens: NextTokens) -> Tensor:
        call, given = call_of((x,), {})
        first, own, last = cast(Any, self._readings.forms.mixer(module, call).recipes)
        part, tensors, dtype = self._readings.of(id(own), lambda: own, given)
        outputs = [each(x) for each in first.modules]
        pieces = [torch.cat(outputs[span], -1).float() for span in launches_for(len(outputs))]
        frame = DecodeFrame(tensors, tokens, dtype or outputs[0].dtype, (), self._kept[module])
        return last.modules[0](cast(Recurrent, part).step(pieces, frame)[None])
