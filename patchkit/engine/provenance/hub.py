"""The Hub kernels that transformers puts into a model on a GPU, as it loads it.

Its own choice for a norm, an activation, RoPE, a convolution or the delta rule computes what the source does. So it is
no obstacle to a fused layer.
"""

import sys
from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch import nn

from patchkit.engine.provenance.origins import kernel_of

_INTEGRATION = "transformers.integrations.hub_kernels"
_FORMULAS = frozenset({"RMSNorm", "SiLU", "GeLU", "GeluTanh", "NewGELU", "rotary_pos_emb"})
_FORMULAS |= {"RMSNormGated", "RMSNormZeroCentered", "causal_conv1d_fn", "causal_conv1d_update"}
_FORMULAS |= {"chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"}


def kernel_functions(module: nn.Module) -> dict[str, nn.Module]:
    """Where the `kernels` package puts a module's replacements for functions, such as RoPE."""
    return vars(module).get("_kernel_funcs", {})


def has_default_kernel(module: nn.Module) -> bool:
    """Whether its forward is the kernel that transformers itself picks for such a formula."""
    if not isinstance(forward := vars(module).get("forward"), MethodType) or forward.__self__ is not module:
        return False
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))  # a subclass inherits the mark
    if (formula := vars(owner).get("kernel_layer_name")) not in _FORMULAS:
        return False
    mapping: dict[Any, Any] = getattr(sys.modules.get(_INTEGRATION), "get_kernel_mapping_transformers", dict)()
    layers = getattr(kernel_of(forward.__func__), "layers", None)
    defaults = (getattr(layers, repository.layer_name, None) for repository in _leaves(mapping.get(formula, {})))
    return any(layer.forward is forward.__func__ for layer in defaults if layer)


def _leaves(choices: Any) -> Iterator[Any]:
    """By device, and perhaps by mode."""
    for each in choices.values():
        yield from _leaves(each) if isinstance(each, dict) else [each]


def use_formulas(twin: nn.Module, module: nn.Module) -> None:
    """Take the module's default kernels out of its twin, so that a trace sees what they compute."""
    if has_default_kernel(module):
        del vars(twin)["forward"]
    for name, function in kernel_functions(module).items():
        if has_default_kernel(function):
            kernel_functions(twin)[name] = type(function)()
