"""Whose code a function is: upstream's, or a user's that patchkit knows nothing of."""

from typing import Any

from patchkit.replacements.rules import GRPO, RLOO

_TRUSTED = ("transformers.", "peft.", "accelerate.", "trl.", "torch.")
# Where any trainer's methods may be defined, and the decorators around them.
_SHARED_HOMES = {"transformers.trainer", "trl.extras.profiling", "torch.utils._contextlib"}


def is_foreign(function: Any) -> bool:
    function = getattr(function, "func", function)
    return not (getattr(function, "__module__", None) or "").startswith(_TRUSTED)


def is_trls_own(trainer: Any, method: str, *homes: str) -> bool:
    """Whether the method comes from one of those modules, or by default from GRPO's or RLOO's."""
    function = getattr(trainer, method)
    while function is not None:
        home = getattr(getattr(function, "__func__", function), "__globals__", {}).get("__name__")
        if home not in (*(homes or (GRPO, RLOO)), *_SHARED_HOMES):
            return False
        function = getattr(function, "__wrapped__", None)
    return True
