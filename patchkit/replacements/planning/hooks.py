"""What users have attached to a decoder's modules, which will see packed tokens, and will see the probe."""

from typing import Any

from torch import nn

from patchkit.replacements.walking import all_modules, having

_TRUSTED = ("transformers.", "peft.", "accelerate.", "trl.", "torch.")


def is_foreign(function: Any) -> bool:
    function = getattr(function, "func", function)
    return not (getattr(function, "__module__", None) or "").startswith(_TRUSTED)


def attachments(decoder: nn.Module) -> tuple[list[int], list[int]]:
    """A mark for each foreign hook, and for each module whose forward has been replaced."""
    modules, hooked = all_modules(decoder), []
    for kind in "_forward_hooks", "_forward_pre_hooks":
        hooked += [id(m) for m in having(modules, kind) for hook in vars(m)[kind].values() if is_foreign(hook)]
    return hooked, list(map(id, having(modules, "forward")))
