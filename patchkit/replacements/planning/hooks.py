"""What users have attached to a decoder's modules, which will see packed tokens, and will see the probe."""

from typing import Any

from torch import nn

from patchkit.replacements.walking import all_modules

_TRUSTED = ("transformers.", "peft.", "accelerate.", "trl.", "torch.")


def is_foreign(function: Any) -> bool:
    function = getattr(function, "func", function)
    return not (getattr(function, "__module__", None) or "").startswith(_TRUSTED)


def attachments(decoder: nn.Module) -> tuple[list[int], list[int]]:
    """A mark for each foreign hook, and for each module whose forward has been replaced.

    This runs on every call, so it goes straight to each module's dictionaries.
    """
    hooked, replaced = [], []
    for state in map(vars, all_modules(decoder)):
        if state["_forward_hooks"] or state["_forward_pre_hooks"]:
            hooks = *state["_forward_hooks"].values(), *state["_forward_pre_hooks"].values()
            hooked += [id(state) for hook in hooks if is_foreign(hook)]
        if "forward" in state:
            replaced.append(id(state))
    return hooked, replaced
