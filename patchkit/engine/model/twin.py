"""A model for probes to run: new module objects around the same weights, with no hooks but those of known code.

So a probe leaves nothing on the model, no hook of the user's sees it, and no other thread meets it.
"""

import contextlib
import copy
import functools
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from patchkit.engine.provenance import hooks, hub
from patchkit.engine.provenance.origins import is_foreign, is_known, uncompiled
from patchkit.engine.walk import walk

_LARGEST_STATISTIC = 2**16  # a larger buffer is a table or a quantised weight
_CONTAINERS = (dict, OrderedDict, list, set)


@contextlib.contextmanager
def twins_of(root: nn.Module, stubs: Mapping[nn.Module, nn.Module], training: bool) -> Iterator[dict[nn.Module, Any]]:
    """Each module's twin, or its stub. Unless `training`, all are in evaluation mode and so draw no random numbers."""
    modules = walk(root, but=stubs)
    twins: dict[nn.Module, Any] = {module: object.__new__(type(module)) for module in modules} | dict(stubs)
    try:
        _fill(twins, modules, training)
        yield twins
    finally:
        for module in modules:  # a finaliser would release what the model still uses, as PEFT's OSF does its hooks
            if hasattr(type(module), "__del__"):
                object.__setattr__(twins[module], "__class__", nn.Module)


def _fill(twins: dict[nn.Module, Any], modules: list[nn.Module], training: bool) -> None:
    for module in modules:
        state = vars(twins[module])
        for name, value in vars(module).items():
            if type(value) in _CONTAINERS:
                state[name] = value.copy()
            elif not (callable(value) and hasattr(type(module), name) and is_foreign(value)):
                state[name] = _rebound(value, twins, {}) if callable(value) else value
        hub.use_formulas(twins[module], module)
        state["_modules"] = {name: None if x is None else twins[x] for name, x in module._modules.items()}
        state["_parameters"] = dict(module._parameters.items())  # ZeRO-3's table gathers a weight that is looked up
        for name, buffer in module._buffers.items():  # dynamic RoPE rescales itself
            if buffer is not None and buffer.numel() <= _LARGEST_STATISTIC:
                state["_buffers"][name] = buffer.detach().clone()
        for kind in filter(state.get, hooks.KINDS):
            state[kind] = OrderedDict((key, hook) for key, hook in state[kind].items() if hooks.is_for_twins(hook))
        state["training"] = module.training and training and "neftune_noise_alpha" not in state
        if state.get("gradient_checkpointing") is True:
            state["gradient_checkpointing"] = False
        if state.get("support_avx512bf16_for_cpu"):  # in evaluation, bitsandbytes would repack the shared weight
            state["support_avx512bf16_for_cpu"] = False
        if isinstance(module, nn.Embedding):  # it would rescale the rows that a probe looks up
            state["max_norm"] = None


def _rebound(value: Any, twins: Mapping[nn.Module, Any], made: dict[int, Any]) -> Any:
    """A callable that calls the twins where this one calls the model, as do the forwards of accelerate and TRL."""
    value = uncompiled(value)
    if isinstance(value, nn.Module):
        return twins.get(value, value)
    if not callable(value) or isinstance(value, type) or id(value) in made:
        return made.get(id(value), value)
    made[id(value)] = value  # a function may hold itself
    again = functools.partial(_rebound, twins=twins, made=made)
    if isinstance(value, MethodType):
        new: Any = MethodType(again(value.__func__), again(value.__self__))
    elif isinstance(value, functools.partial):
        new = functools.partial(again(value.func), *map(again, value.args), **value.keywords)
    elif isinstance(value, FunctionType) and value.__closure__ and is_known(value):
        cells = tuple(cell if cell == CellType() else CellType(again(cell.cell_contents)) for cell in value.__closure__)
        new = FunctionType(value.__code__, value.__globals__, value.__name__, value.__defaults__, cells)
        new.__kwdefaults__ = value.__kwdefaults__
        functools.update_wrapper(new, value)
    elif isinstance(value, torch.autocast):  # it holds the state to restore, and a probe may run inside the model's own
        new = copy.copy(value)
    elif type(value).__module__.startswith(("accelerate.", "patchkit.")):  # a wrapper that is an object
        new = object.__new__(type(value))
        vars(new).update({name: again(each) for name, each in vars(value).items()})
    else:
        new = value
    made[id(value)] = new
    return new
