"""Name the layers that another kernel library has taken over. Their forwards never reach ours, so we yield."""

import sys
import weakref

from torch import nn

from patchkit.replacements.outcomes import Decline

_FOUND: weakref.WeakKeyDictionary[nn.Module, list[Decline]] = weakref.WeakKeyDictionary()


def owned_elsewhere(model: nn.Module) -> list[Decline]:
    """Looks once, at the first batch, by which time a trainer has applied Liger or Hub kernels."""
    if model not in _FOUND:
        owned: dict[str, set[str]] = {"Liger": set(), "a Hub kernel": set()}
        for module in model.modules():
            if _is_ligers(module.forward):
                owned["Liger"].add(type(module).__name__)
            elif _has_hub_kernel(module):
                owned["a Hub kernel"].add(type(module).__name__)
            if _is_ligers(getattr(sys.modules.get(type(module).__module__), "apply_rotary_pos_emb", None)):
                owned["Liger"].add("RoPE")
        reasons = (f"{owner} runs {', '.join(sorted(names))}" for owner, names in owned.items() if names)
        _FOUND[model] = [Decline(reason, expected=True) for reason in reasons]
    return _FOUND[model]


def _has_hub_kernel(module: nn.Module) -> bool:
    """accelerate's `device_map` hooks replace a forward too."""
    return "forward" in vars(module) and hasattr(module, "kernel_layer_name") and "_hf_hook" not in vars(module)


def _is_ligers(function: object) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("liger_kernel.")
