"""Models that ZeRO-3 has partitioned. A weight is empty but while a module that has it, or claims it, is called."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from patchkit.engine.model.fsdp import is_sharded
from patchkit.engine.provenance import hooks
from patchkit.engine.provenance.description import parameters_in
from patchkit.engine.provenance.wrappers import engines_of
from patchkit.engine.reasons import Reason, Why
from patchkit.engine.swaps import Swap
from patchkit.engine.walk import walk
from patchkit.patcher.report import JOURNAL

_HOOKING = "_register_deepspeed_module"  # it calls itself for each child, and TRL calls it again after sampling
_PREFETCHED = "_PartitionedParameterCoordinator__prefetch_bucket_sz"  # further elements, at each call of a module


def _gatherers(root: nn.Module) -> list[Any]:
    """What hooks the model, for each engine. One that does not train has it in the place of an optimizer."""
    optimizers = (engine.optimizer for engine in engines_of(root) if engine.zero_optimization_partition_weights())
    return [getattr(each, "parameter_offload", each) for each in optimizers]


def is_partitioned(root: nn.Module) -> bool:
    return bool(_gatherers(root))


def is_gathering(root: nn.Module) -> bool:
    """Whether ZeRO-3's hooks are on it. TRL takes them off while it holds all the weights whole, to sample."""
    return any(each.forward_hooks for each in _gatherers(root))


def has_shards(root: nn.Module) -> bool:
    """Whether its ranks wait for each other at every layer, under FSDP2 or ZeRO-3."""
    return is_sharded(root) or is_partitioned(root)


def whole_shape(weight: Tensor) -> torch.Size:
    return getattr(weight, "ds_shape", None) or weight.shape


def is_mid_forward(root: nn.Module) -> bool:
    """Then to read a weight as an attribute is to gather it."""
    return getattr(root._parameters, "_in_forward", False)


def unsupported_partitioning(root: nn.Module, model: Any) -> Reason | None:
    for each in _gatherers(root):
        features = {
            "a ZeRO-3 of another form": type(each).__name__ != "DeepSpeedZeRoOffload" or not hasattr(each, _HOOKING),
            "weights on NVMe": getattr(each, "offload_device", None) == "nvme",  # whose buffers hold less than a layer
            "a module granularity threshold": getattr(each, "fast_sharding_for_leaf_module", False),
            "quantised weights": getattr(model, "is_quantized", False),
        }
        if feature := next(filter(features.get, features), None):
            return Why.DEEPSPEED_FEATURE(feature=feature)
    return None


def gather_by_layer(root: nn.Module, layers: Sequence[nn.Module], head: Iterable[Tensor]) -> None:
    """From now on a layer's call gathers all its weights, and the model's call those of the `head`.

    All ranks must do this together. It lasts as long as the engine, since a backward pass may be pending at any time.
    DeepSpeed's leaf modules gather alike, but also reduce gradients by a backward hook: too early if the layer's input
    needs none, and twice after two forward passes.
    """
    is_changed, gatherers = _claim(root, head), _gatherers(root)
    if unaware := [each for each in gatherers if _HOOKING not in vars(each)]:
        is_changed, inner = True, set(walk(root)) - {*walk(root, but=set(layers)), *layers}
        for layer in layers:
            _claim(layer, parameters_in(walk(layer)[1:]))
        for module in inner:
            for table in module._forward_pre_hooks, module._forward_hooks:
                for key in [key for key, hook in table.items() if hooks.gathers(hook)]:
                    del table[key]
        sizes = [sum(whole_shape(p).numel() for p in parameters_in(walk(layer))) for layer in layers]
        for each in unaware:
            if bucket := getattr(each.get_param_coordinator(), _PREFETCHED, 0):  # with fewer calls it would fall behind
                setattr(each.get_param_coordinator(), _PREFETCHED, max(bucket, 2 * max(sizes, default=0)))
            setattr(each, _HOOKING, functools.partial(_unless_among, inner, getattr(each, _HOOKING)))
            JOURNAL.swaps.add((Swap.GATHERING, f"{type(each).__name__}.{_HOOKING}"))
    for coordinator in (each.get_param_coordinator() for each in gatherers if is_changed):
        if not coordinator.is_invalid_trace():  # its record of the order of calls, by which it prefetches
            coordinator._invalidate_trace()


@contextlib.contextmanager
def kept_for_backward(head: Iterable[Any]) -> Iterator[None]:
    """Around a forward. Its end would release those weights, and the backward pass start by gathering them again."""
    released = [each for each in head if torch.is_grad_enabled() and not getattr(each, "is_external_param", True)]
    with contextlib.ExitStack() as stack:
        for weight in released:
            weight.is_external_param = True
            stack.callback(setattr, weight, "is_external_param", False)
        yield


def _claim(module: Any, weights: Iterable[Tensor]) -> bool:
    """Whether any is new to it."""
    from deepspeed.runtime.zero import register_external_parameter

    new = [each for each in weights if hasattr(each, "ds_id") and id(each) not in module._external_params]
    for each in new:
        register_external_parameter(module, each)
    return bool(new)


def _unless_among(inner: set[nn.Module], hook: Callable[..., None], module: nn.Module, **options: Any) -> None:
    if module not in inner:
        hook(module, **options)
