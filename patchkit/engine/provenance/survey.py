"""Go through a model's modules and configs once: the foreign code in each, and the settings that its form rests on."""

from collections.abc import Iterator
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from patchkit.engine.context import unwrapped
from patchkit.engine.provenance import hooks, hub, origins
from patchkit.engine.provenance.fingerprint import SCALARS, SWITCHED, Fingerprint
from patchkit.engine.provenance.origins import Foreign
from patchkit.engine.provenance.reach import Reach
from patchkit.engine.provenance.vouch import is_vouched
from patchkit.engine.walk import walk

# Named by code that is not followed: accelerate's hooks, a compiled module's call, and NEFTune.
_ALSO_NAMED = {"_hf_hook", "pre_forward", "post_forward", "hooks", "_compiled_call_impl", "neftune_noise_alpha"}
_NOT_CODE = frozenset({*vars(nn.Module()), "_loss_function"})
_CONTAINERS = (nn.ModuleDict, nn.ModuleList, nn.ParameterDict)
_NO_METHODS = (*SCALARS, type(None), type, Tensor, nn.Module, PretrainedConfig)
# Known, but their result for one token depends on the others in the batch, or they keep statistics of it.
_OVER_THE_BATCH = ("torch.nn.modules.batchnorm", "torch.nn.modules.instancenorm", "torch.ao.")


class Entry(NamedTuple):
    """What is found on one module."""

    in_class: tuple[Foreign, ...]  # its methods, and the functions that they call
    in_attributes: tuple[Foreign, ...]  # such as a `forward` of its own
    in_hooks: tuple[Foreign, ...]
    settings: dict[str, object]  # what a probe's result may rest on
    is_altered: bool  # a call runs other code than its library's for its class, be that known or not
    has_hooks: bool  # known or not

    @property
    def foreign(self) -> tuple[Foreign, ...]:
        return self.in_class + self.in_attributes + self.in_hooks


class Survey:
    def __init__(self, modules: list[nn.Module]) -> None:
        self.modules, configs = modules, _configs(modules)
        self._covered = {inner for module in modules if is_vouched(module) for inner in walk(module)}
        backends = {vars(config).get("_attn_implementation_internal") or "eager" for config in configs}
        self._reach = Reach({text for holder in (*configs, *modules) for text in _strings(vars(holder))}, backends)
        self._reach.names |= _ALSO_NAMED
        self._classes: dict[tuple[type, bool], tuple[Foreign, ...]] = {}
        self.names: set[str] = set()  # every attribute that the model's code may read
        while not self._reach.names <= self.names:  # one class's code names the methods of another
            self.names = self._reach.names | self._reach.strings
            self._classes.clear()
            for module in {type(module): module for module in modules}.values():
                self._of_class(type(module), module in self._covered)
            if self._reach.names <= self.names:
                self.entries = {module: self._entry(module) for module in modules}
        called = [module for module in modules if type(module) not in _CONTAINERS]  # half, with LoRA
        kernels = [each for module in called for each in hub.kernel_functions(module).values()]
        self._of_modules, self._of_configs = Fingerprint(called, self.names), Fingerprint(configs + kernels)
        self._types = list(map(type, modules))
        self._in_layers = {
            x for each in modules if isinstance(each, GradientCheckpointingLayer) for x in walk(each)[1:]
        }
        self.version = 0  # it rises when an attribute of one of those changes

    def changes(self) -> dict[nn.Module, Entry] | None:
        """Takes in hooks that have come or gone, and gives their modules. None if a new survey is needed."""
        if list(map(type, self.modules)) != self._types or not self._reach.holds() or self._of_configs.take_changes():
            return None
        changed = {}
        for module in self._of_modules.take_changes():
            self.version += module in self._in_layers
            old, new = self.entries[module], self._entry(module)
            if (old.in_attributes, old.settings) != (new.in_attributes, new.settings):
                return None
            if old != new:
                self.entries[module] = changed[module] = new
        return changed

    def _of_class(self, kind: type, trusted: bool) -> tuple[Foreign, ...]:
        if (kind, trusted) not in self._classes:
            found = self._reach.of_class(kind, trusted)
            homes = [each.__module__ for each in kind.__mro__]
            if issubclass(kind, torch.jit.ScriptModule) or any(home.startswith(_OVER_THE_BATCH) for home in homes):
                found += (Foreign(f"a {kind.__name__}", vouched=trusted),)
            self._classes[kind, trusted] = found
        return self._classes[kind, trusted]

    def _entry(self, module: nn.Module) -> Entry:
        state, in_class = vars(module), self._of_class(type(module), module in self._covered)
        named = {name: state[name] for name in sorted((state.keys() & self.names) - _NOT_CODE - SWITCHED)}
        if "_call_impl" in named:  # the backbone's is swapped for a whole micro-batch of a loss on logits
            named["_call_impl"] = unwrapped(module, "_call_impl")
        if hub.has_default_kernel(module):
            del named["forward"]
        # Numbers on a module of the user's may be its statistics, which change on every call.
        kinds = (bool, str) if in_class else SCALARS
        settings: dict[str, object] = {name: value for name, value in named.items() if isinstance(value, kinds)}
        settings |= {name: id(named[name]) for name in ("config", "forward") if name in named}
        functions = (each for each in hub.kernel_functions(module).values() if not hub.has_default_kernel(each))
        kernels = [("kernel", vars(each)["forward"]) for each in functions if "forward" in vars(each)]
        in_attributes = tuple(found for item in kernels for found in self._reach.of_value(*item, type(module)))
        in_attributes += tuple(found for item in named.items() for found in self._of_attribute(module, *item))
        if _compiles_attention(module):  # packed attention cannot be traced
            in_attributes += (Foreign("compiled attention", vouchable=False),)
        has_hooks = not all(hooks.is_idle(hook) for _, hook in hooks.hooks_on(module))
        methods = {name: value for name, value in named.items() if callable(value) and hasattr(type(module), name)}
        is_replaced = any(getattr(x, "__func__", x) is not getattr(type(module), name) for name, x in methods.items())
        is_altered = bool(in_class or in_attributes or kernels) or is_replaced
        return Entry(in_class, in_attributes, hooks.foreign_hooks(module), settings, is_altered, has_hooks)

    def _of_attribute(self, module: nn.Module, name: str, value: Any) -> Iterator[Foreign]:
        if isinstance(value, _NO_METHODS):
            return
        if isinstance(value, dict | list | tuple | set):
            for each in value.values() if isinstance(value, dict) else value:
                yield from self._of_attribute(module, name, each)
        elif isinstance(value, MethodType) and isinstance(value.__self__, nn.Module) and value.__self__ is not module:
            yield Foreign(f"another module's {origins.label(value)} as {name}", is_vouched(value))
        elif callable(value):
            is_own = module in self._covered and not hasattr(type(module), name)
            for found in self._reach.of_value(f"its {name}", value, type(module)):
                yield Foreign(found.name, found.vouchable, found.vouchable, found.checkpoints) if is_own else found
        else:  # such as a LoRA variant, or accelerate's hook
            yield from self._of_class(type(value), module in self._covered)
            if name == "_hf_hook":
                yield from self._of_attribute(module, name, getattr(value, "hooks", None))


def _compiles_attention(module: nn.Module) -> bool:
    calls = vars(module).get("forward"), vars(module).get("_compiled_call_impl"), type(module).forward
    is_compiled = any(origins.uncompiled(c) is not c and not hasattr(c, "_torchdynamo_disable") for c in calls)
    return is_compiled and attends(module)


def attends(module: nn.Module) -> bool:
    return any(hasattr(inner, "is_causal") for inner in walk(module))


def _configs(modules: list[nn.Module]) -> list[PretrainedConfig]:
    found = {id(each): each for module in modules if isinstance(each := vars(module).get("config"), PretrainedConfig)}
    queue = list(found.values())
    for config in queue:
        nested = [each for each in vars(config).values() if isinstance(each, PretrainedConfig)]
        queue += (found.setdefault(id(each), each) for each in nested if id(each) not in found)
    return queue


def _strings(attributes: dict[str, Any]) -> Iterator[str]:
    for name, value in attributes.items():
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict) and str(name).startswith(("rope", "full_", "sliding_")):
            yield from _strings(value)
