"""What a rewritten trainer calls in the place of `model.generate`."""

from typing import Any

from patchkit.engine.request import Caller
from patchkit.engine.sample.entry import generate
from patchkit.replacements import ACTIVE
from patchkit.replacements.overrides import reads_captures


def generate_for(trainer: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Where the call has no trainer at hand, `trainer` is a name for the report."""
    if isinstance(trainer, str):
        caller = Caller(name=trainer, stage="sampling", features=ACTIVE)
    else:
        name, gathers = type(trainer).__name__, getattr(trainer.args, "ds3_gather_for_generation", True)
        caller = Caller(
            name=name, stage="sampling", features=ACTIVE, reader=lambda: reads_captures(trainer), gathers=gathers
        )
    return generate(model, caller, *args, **kwargs)
