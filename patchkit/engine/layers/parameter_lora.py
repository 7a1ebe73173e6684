"""The LoRA of PEFT's `target_parameters`: a wrapper around a module for each of its adapted parameters."""

from collections.abc import Collection
from numbers import Real
from typing import Any, NamedTuple

from torch import nn

from patchkit.engine.layers.parts import Reader, Unfused
from patchkit.engine.reasons import Why

_WRAPPER = "peft.tuners.lora.layer.ParamWrapper"


class Factors(NamedTuple):
    """The slots of A, which has the inputs, and of B."""

    a: int
    b: int
    scale: float


def base_of(module: nn.Module) -> Any:
    inner = module._modules.get("base_layer")
    return module if inner is None else base_of(inner)


def read_factors(module: Any, names: Collection[str], reader: Reader) -> dict[str, Factors]:
    """By the parameter's name, which must be one of those, for the adapters that now add something."""
    reader.require_plain(module)
    base, found = base_of(module), dict[str, Factors]()
    while module is not base:
        kind = type(module)
        if f"{kind.__module__}.{kind.__name__}" != _WRAPPER or module.parameter_name not in {*names} - found.keys():
            raise Unfused(Why.UNFUSED_ADAPTER(adapters=f"{kind.__name__}s on a {type(base).__name__}"))
        if factors := _factors(module, base, reader):
            found[module.parameter_name] = factors
        module = module.base_layer
    return found


def _factors(wrapper: Any, base: Any, reader: Reader) -> Factors | None:
    names = [] if wrapper.disable_adapters else [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    if wrapper.merged:
        raise Unfused(Why.UNFUSED_ADAPTER(adapters="merged adapters"))
    if not names:
        return None
    # Before PEFT swapped them, A had the outputs of experts that are not transposed, and B their inputs.
    is_swapped = getattr(wrapper, "_did_swap_in_out_features", False)
    is_usual = wrapper.get_param().ndim == 2 or (is_swapped != base.is_transposed and wrapper.num_experts > 1)
    if len(names) > 1 or not is_usual or not isinstance(scale := wrapper.scaling[names[0]], Real):
        raise Unfused(Why.UNFUSED_ADAPTER(adapters="several active adapters, or one with a bias or unusual settings"))
    a, b = (each[names[0]]._parameters.get("weight") for each in (wrapper.lora_A, wrapper.lora_B))
    if not (reader.is_whole(a) and reader.is_whole(b)):
        raise Unfused(Why.UNFUSED_WEIGHT(module="LoRA adapter"))
    return Factors(reader.slot(a), reader.slot(b), float(scale))
