"""Tell the engine which rows have an advantage of 0, and so need no backward pass."""

from typing import Any

from patchkit.engine import context
from patchkit.replacements.groups.losses import reaches_zero_rows


def score_policy(trainer: Any, batch: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    """The trainer's `_get_per_token_logps_and_entropies`."""
    with context.using(idle_rows=reaches_zero_rows(trainer, batch) or batch["advantages"] == 0):
        return trainer._get_per_token_logps_and_entropies(*args, **kwargs)
