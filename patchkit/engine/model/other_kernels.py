"""Name the layers that another kernel library has taken over. Their forwards never reach ours, so we yield."""

import sys

from torch import nn

from patchkit.engine.provenance.description import description_of
from patchkit.engine.provenance.hub import has_default_kernel
from patchkit.engine.reasons import Reason, Why


def owned_elsewhere(model: nn.Module) -> list[Reason]:
    return (description := description_of(model)).once(owned_elsewhere, lambda: _owned_elsewhere(description.modules))


def _owned_elsewhere(modules: list[nn.Module]) -> list[Reason]:
    owned: dict[str, set[str]] = {"Liger": set(), "a Hub kernel": set()}
    for module in modules:
        if _is_ligers(module.forward):
            owned["Liger"].add(type(module).__name__)
        elif _has_hub_kernel(module) and not has_default_kernel(module):
            owned["a Hub kernel"].add(type(module).__name__)
        if _is_ligers(getattr(sys.modules.get(type(module).__module__), "apply_rotary_pos_emb", None)):
            owned["Liger"].add("RoPE")
    return [Why.OTHER_KERNELS(owner=by, modules=", ".join(sorted(names))) for by, names in owned.items() if names]


def _has_hub_kernel(module: nn.Module) -> bool:
    """accelerate's `device_map` hooks replace a forward too."""
    return "forward" in vars(module) and hasattr(module, "kernel_layer_name") and "_hf_hook" not in vars(module)


def _is_ligers(function: object) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("liger_kernel.")
