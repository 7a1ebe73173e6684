"""Whether a step through the model's own modules may be replayed. A replay repeats its kernels, and no Python.

So one real step is watched. It must use only operations that are known never to wait for the device, on that device's
tensors alone, and leave every module as it was. Then known code has nothing by which to tell one step from the next.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from patchkit.engine.model.probe import WAITING

# Besides those on single elements, and views. Each also stands for its form in place.
_KNOWN = """
    mm addmm bmm baddbmm embedding gather index_select topk sort max min amax amin argmax argmin sum mean var var_mean
    any all cumsum linalg_vector_norm _softmax _log_softmax native_layer_norm _fused_rms_norm softplus gelu silu relu
    hardtanh threshold cat stack repeat flip roll constant_pad_nd where masked_fill floor_divide polar complex
    _to_copy copy clone _unsafe_view unsafe_split set fill zero arange scalar_tensor empty empty_strided zeros ones full
    empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros new_ones new_full
"""
KNOWN = frozenset(_KNOWN.split())
_SCATTERS = "scatter", "scatter_add", "index_put", "index_add"  # whose deterministic forms may wait
_INDEXED = "index", "index_put"  # which wait if they are given a mask
_DRAWS = "native_dropout", "bernoulli", "uniform", "exponential", "rand_like"


class _Watcher(TorchDispatchMode):
    def __init__(self, device: torch.device, draws: bool) -> None:
        super().__init__()
        self._device, self._draws, self.is_steady = device, draws, True

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:  # inference mode hides the operations inside others
            if (result := operation.decompose(*args, **kwargs or {})) is not NotImplemented:
                return result
        result = operation(*args, **kwargs or {})
        devices = {each.device for each in tree_leaves((args, kwargs, result)) if isinstance(each, Tensor)}
        self.is_steady = self.is_steady and devices <= {self._device} and self._is_known(operation, args)
        return result

    def _is_known(self, operation: Any, args: Any) -> bool:
        name, tags = operation.overloadpacket.__name__.removesuffix("_"), {*operation.tags}
        if operation.namespace != "aten" or name == "lift_fresh":  # which follows a copy from the host
            return False
        if torch.Tag.nondeterministic_seeded in tags:
            return self._draws and name in _DRAWS
        if name in _INDEXED and any(each is not None and each.dtype != torch.int64 for each in args[1]):
            return False
        if name in _SCATTERS:
            accumulates = name == "index_put" and any(args[3:])
            return not (accumulates or torch.are_deterministic_algorithms_enabled())
        is_usual = operation.is_view or torch.Tag.pointwise in tags or name in KNOWN
        return name == "index" or (is_usual and not tags & WAITING)


def _contents(modules: Sequence[nn.Module]) -> dict[tuple[object, ...], object]:
    """Their attributes, and the items of those that are dicts or lists."""
    found: dict[tuple[object, ...], object] = {}
    for module in modules:
        for name, value in vars(module).items():
            if isinstance(value, dict | list):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                found.update(((module, name, key), item) for key, item in items)
            else:
                found[module, name] = value
    return found


def watched(
    step: Callable[[], Sequence[Tensor]], modules: Sequence[nn.Module], device: torch.device, draws: bool
) -> tuple[Sequence[Tensor], bool]:
    """Its results, and whether it may be replayed. Only if it `draws` will a replay get new random numbers."""
    before = _contents(modules)
    with _Watcher(device, draws) as watcher:
        results = step()
    after = _contents(modules)
    is_unchanged = after.keys() == before.keys() and all(value is before[key] for key, value in after.items())
    return results, watcher.is_steady and is_unchanged
