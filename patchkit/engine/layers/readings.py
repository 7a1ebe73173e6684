"""A model's parts with their live tensors. Each is kept until the model changes."""

import operator
from collections.abc import Callable, Hashable

from patchkit.engine.layers.forms import Forms, Given
from patchkit.engine.layers.parts import Reader, Reading, Recipe
from patchkit.engine.model.describe import Model
from patchkit.engine.model.fsdp import is_sharded
from patchkit.engine.model.rows import adapter_switches
from patchkit.kernels.backend import autocast_dtype


class Readings:
    """For one call of the engine."""

    def __init__(self, model: Model) -> None:
        self.forms, self._device = Forms(model.description), model.device
        switches = adapter_switches(model), *map(operator.attrgetter("training"), model.description.survey.modules)
        is_steady = not (is_sharded(model.root) or model.has_foreign_code)  # FSDP changes it in every pass; a hook may
        self._kept = model.description.of_weights.setdefault(switches, {}) if is_steady else {}

    def of(self, key: Hashable, recipe: Callable[[], Recipe], given: Given) -> Reading:
        """Raises Unfused."""
        window, autocast = given.mask.window if given.mask else None, autocast_dtype(self._device.type)
        if reading := self._kept.get(key := (key, window, autocast, given.x.dtype)):
            return reading
        reader = Reader(self._device, autocast, given.x.dtype, window, self.forms.require_plain)
        part = self._kept.setdefault(new := recipe()(reader), new)  # one object is quick to compare
        reading = Reading(part, reader.tensors, autocast or reader.dtype)
        return self._kept.setdefault(key, reading) if reader.lasts else reading
