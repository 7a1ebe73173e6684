"""Read a layer's live modules: their weights and adapters as they stand, or why the lean layer cannot honour them.

This runs for every layer on every pass, so it goes straight to each module's dictionaries.
"""

from typing import Any

import torch
from torch import nn

from patchkit.kernels.backend import FLOAT_DTYPES
from patchkit.kernels.layers.linears import Adapter, Linear
from patchkit.replacements.layers.tracing import NotDense


def survey(module: nn.Module, projections: list[nn.Module], others: list[nn.Module]) -> None:
    """Sort the modules inside `module` into those two lists."""
    for child in module._modules.values():
        if child is None:
            continue
        if isinstance(child, nn.Linear) or "base_layer" in child._modules:
            projections.append(child)
        else:
            others.append(child)
            survey(child, projections, others)


def _describe(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _weights(module: Any, device: torch.device) -> tuple[nn.Parameter, nn.Parameter | None]:
    if type(module) is not nn.Linear:
        raise NotDense(f"it has a {_describe(module)}, not a plain nn.Linear")
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
    if (
        type(weight) is not nn.Parameter
        or weight.dtype not in FLOAT_DTYPES
        or weight.device != device
        or weight.ndim != 2
    ):
        raise NotDense("a projection's weight is quantised, sharded, offloaded or computed")
    return weight, bias


def read_linear(module: Any, device: torch.device) -> Linear:
    """Raises NotDense unless this is an nn.Linear, bare or under PEFT's plain LoRA."""
    parts = module._modules
    if "base_layer" not in parts:
        return Linear(*_weights(module, device), None)
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        raise NotDense(f"it has a {_describe(module)}, not LoRA on a plain nn.Linear")
    base = _weights(parts["base_layer"], device)
    if module.merged:
        raise NotDense("its adapters are merged")
    names = [] if module.disable_adapters else [n for n in module.active_adapters if n in parts["lora_A"]._modules]
    if not names:
        return Linear(*base, None)
    if len(names) > 1:
        raise NotDense("several adapters are active at once")
    name = names[0]
    if variant := module.lora_variant.get(name):
        raise NotDense(f"its adapters are of the variant {type(variant).__name__}")
    (a, a_bias), (b, b_bias) = (_weights(parts[side]._modules[name], device) for side in ("lora_A", "lora_B"))
    dropout = parts["lora_dropout"]._modules[name]
    rate = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
    if a_bias is not None or b_bias is not None or type(dropout) not in (nn.Dropout, nn.Identity) or rate >= 1:
        raise NotDense("its adapters have a bias, or dropout of their own")
    return Linear(*base, Adapter(a, b, float(module.scaling[name]), rate))
