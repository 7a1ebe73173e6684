"""The code that a call could run, found by following names through classes, modules and registries.

Nothing is called. Each binding that is looked at is kept, so that `holds` can say at little cost that none has changed.
"""

import operator
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.utils.generic import GeneralInterface

from patchkit.engine.provenance import origins, vouch
from patchkit.engine.provenance.origins import Foreign, home_of, is_known, label

CALLS = frozenset({"forward", "__call__", "_call_impl", "_wrapped_call_impl", "__getattr__", "__getattribute__"})
CALLS |= {"__iter__", "__getitem__", "__len__"}  # of a list of layers
_ARITHMETIC = "add", "sub", "mul", "truediv", "matmul", "pow"
_OPERATORS = {f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r", "i")}
_OPERATORS |= {"__neg__", "__getitem__", "__setitem__"}
# A model's code says `x.to(...)` of tensors, not of modules. The loss is followed only by a trainer that uses it.
_NOT_METHODS = frozenset({*dir(Tensor), *dir(nn.Module), "loss_function", "_loss_function"}) - CALLS
# Code that computes a model's outputs. Of the rest it is enough that it is itself in place.
_FOLLOWED = ("transformers.", "peft.", "trl.", "torch.nn.modules.")
_PLUMBING = (
    "transformers.utils.",
    "transformers.configuration_utils",
    "transformers.integrations.hub_kernels",
    "transformers.modeling_flash_attention_utils",
    "torch.nn.modules.module",
    "trl.extras.",
)
# The names through which a model finds what packed attention replaces, and how each back end's entries begin.
_ATTENTION = frozenset({"ALL_ATTENTION_FUNCTIONS", "ALL_MASK_ATTENTION_FUNCTIONS", "eager_attention_forward"})
_MASKS = "transformers.masking_utils"
_ENTRIES = {"sdpa": "sdpa_", "flex_attention": "flex_attention_", "eager": "eager_"}


class _Link(NamedTuple):
    """One thing that some code can call."""

    name: str
    value: Any
    module: ModuleType | None  # in whose source it is named
    displaced: bool = False
    attends: bool = False  # packed attention would run in its place
    trusted: bool = False  # the user has vouched for the class or function that names it


class Reach:
    def __init__(self, choices: Collection[str] = (), backends: Collection[str] = ()) -> None:
        """`choices` are the strings among a model's settings, by which it may pick a function from a registry.

        `backends` are those that name its attention.
        """
        self.names, self.strings = set(CALLS), set[str]()  # those in the code that has been followed
        self._choices, self._backends, self._marks = choices, backends, vouch.marks
        self._links: dict[FunctionType, list[_Link]] = {}
        self._seen: dict[tuple[int, object], Any] = {}
        self._readers: list[Callable[[Any], Any]] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._sizes: dict[type, int] = {}

    def holds(self) -> bool:
        now = map(operator.call, self._readers, self._keys)
        sizes = list(map(len, map(vars, self._sizes)))
        same = all(map(operator.is_, now, self._values)) and sizes == list(self._sizes.values())
        return same and self._marks == vouch.marks

    def of_class(self, kind: type, trusted: bool = False, names: Iterable[str] | None = None) -> tuple[Foreign, ...]:
        """From those of its methods that any code so far names. If `trusted`, the user has vouched for the class."""
        methods = self._methods(kind, self.names if names is None else names, trusted)
        return self._follow([*methods, *self._tensor_methods(_OPERATORS if issubclass(kind, nn.Module) else set())])

    def of_value(self, name: str, value: object, owner: type) -> tuple[Foreign, ...]:
        """From a callable that an instance of `owner` holds."""
        return self._follow([_Link(name, value, sys.modules.get(owner.__module__))])

    def of_globals(self, module: ModuleType, names: Iterable[str]) -> tuple[Foreign, ...]:
        return self._follow([*self._globals(module, set(names)), *self._tensor_methods(_OPERATORS)])

    def _read(self, holder: object, reader: Callable[[Any], Any], key: object) -> Any:
        if (id(holder), key) not in self._seen:
            self._seen[id(holder), key] = value = reader(key)
            self._readers.append(reader)
            self._keys.append(key)
            self._values.append(value)
        return self._seen[id(holder), key]

    def _methods(self, kind: type, names: Iterable[str], trusted: bool) -> Iterator[_Link]:
        trusted = trusted or vouch.is_vouched(kind)
        self._sizes.update((owner, len(vars(owner))) for owner in kind.__mro__[:-1])
        for name in sorted(set(names) - _NOT_METHODS):
            for owner in (owner for owner in kind.__mro__[:-1] if name in vars(owner)):
                value, module = self._read(owner, vars(owner).get, name), sys.modules.get(owner.__module__)
                qualified, is_theirs = f"{owner.__qualname__}.{name}", not _is_known_class(owner)
                displaced = module is not None and origins.is_displaced(module, qualified, value)
                is_trusted = is_theirs and (trusted or vouch.is_vouched(owner))
                yield _Link(qualified, value, module, displaced, trusted=is_trusted)
                if all(map(is_known, functions := list(origins.functions_of(value)))) and not any(
                    "super" in function.__code__.co_names for function in functions
                ):
                    break

    def _globals(self, module: ModuleType, names: set[str]) -> Iterator[_Link]:
        """What those names stand for in the module, in any module among them, and as methods of a tensor."""
        modules = [module]
        for each in modules:
            for name in sorted(names.intersection(vars(each))):
                if name == "eager_attention_forward" and "eager" not in self._backends:
                    continue
                value, attends = self._read(each, vars(each).get, name), name in _ATTENTION or each.__name__ == _MASKS
                if isinstance(value, ModuleType):
                    modules += [value] if value not in modules and _is_known_module(value.__name__) else []
                elif isinstance(value, dict | GeneralInterface):
                    yield from self._entries(name, value, each, attends)
                elif isinstance(value, type):
                    yield from (link._replace(attends=attends) for link in self._operations(value))
                elif callable(value):
                    displaced = origins.is_displaced(each, name, value)
                    yield _Link(f"{each.__name__}.{name}", value, each, displaced, attends)
        yield from self._tensor_methods(names)

    def _tensor_methods(self, names: set[str]) -> Iterator[_Link]:
        self._sizes[Tensor] = len(vars(Tensor))
        for name in sorted(names.intersection(vars(Tensor))):
            yield _Link(f"Tensor.{name}", self._read(Tensor, vars(Tensor).get, name), None)

    def _operations(self, kind: type) -> Iterator[_Link]:
        """The methods of a class that see a pass's tensors. Stock may fill a cache in training, and we do not."""
        if issubclass(kind, torch.autograd.Function):
            yield from self._methods(kind, ("forward", "backward"), False)
        if issubclass(kind, DynamicCache):
            for cache in kind, DynamicLayer, DynamicSlidingWindowLayer:
                yield from (link._replace(attends=True) for link in self._methods(cache, ("update",), False))

    def _entries(self, name: str, registry: Mapping[str, Any], module: ModuleType, attends: bool) -> Iterator[_Link]:
        if isinstance(registry, dict) and not (name.isupper() and any(map(callable, registry.values()))):
            return
        for key in sorted(self._backends if name in _ATTENTION else self._choices):
            if (key in registry or name in _ATTENTION) and callable(entry := self._read(registry, registry.get, key)):
                is_own = isinstance(entry, FunctionType) and entry.__name__.startswith(_ENTRIES.get(key, ""))
                displaced = name in _ATTENTION and key in _ENTRIES and not is_own
                yield _Link(f"{name}[{key!r}]", entry, module, displaced, attends)

    def _links_of(self, function: FunctionType) -> list[_Link]:
        if function not in self._links:
            module, code = sys.modules.get(function.__globals__.get("__name__", "")), function.__code__
            names, links = origins.names_in(code), list[_Link]()
            self.names |= names
            self.strings |= origins.strings_in(code)
            if module is not None and vars(module) is function.__globals__:
                links += self._globals(module, names)
                for held in origins.closure_of(function):
                    if isinstance(held, GeneralInterface):
                        links += self._entries(type(held).__name__, held, module, attends=False)
            self._links[function] = links
        return self._links[function]

    def _follow(self, links: Iterable[_Link]) -> tuple[Foreign, ...]:
        found, queue, seen = list[Foreign](), list(links), set[tuple[FunctionType, bool, bool]]()
        for link in queue:
            functions = list(origins.marked_functions_of(link.value))
            unknown = [(f, marked) for f, marked in functions if not _is_expected(f, link)]
            if unknown or link.displaced:
                vouched = link.trusted or (bool(unknown) and all(marked for _, marked in unknown))
                found.append(_finding(link, [function for function, _ in unknown], vouched))
            for function, marked in functions:
                self._read(function, operator.attrgetter("__code__"), function)
                is_vouched = (marked or link.trusted) and not is_known(function)
                if (is_vouched or _is_followed(function)) and (
                    step := (function, link.attends, is_vouched)
                ) not in seen:
                    seen.add(step)
                    for further in self._links_of(function):
                        # A vouch covers the helpers of its own that the code calls.
                        trusted = is_vouched and not further.displaced
                        queue.append(further._replace(attends=further.attends or link.attends, trusted=trusted))
        return tuple(dict.fromkeys(found))


def _finding(link: _Link, unknown: list[FunctionType], vouched: bool) -> Foreign:
    name = label(link.value)
    if not link.name.endswith(name.partition(" ")[0]) or link.displaced:
        name = f"{name} as {link.name}"
    names = set[str]().union(*(origins.names_in(function.__code__) for function in unknown))
    checkpoints = any("checkpoint" in each and "gradient_checkpointing" not in each for each in names)
    return Foreign(name, vouched and not link.attends, not link.attends and bool(unknown), checkpoints)


def _is_expected(function: FunctionType, link: _Link) -> bool:
    if is_known(function):
        return True
    is_imported = link.module is not None and _is_known_module(link.module.__name__) and not link.displaced
    return is_imported and link.module is not None and origins.is_dependency(function, link.module)


def _is_followed(function: FunctionType) -> bool:
    return (home := home_of(function)).startswith(_FOLLOWED) and not home.startswith(_PLUMBING)


def _is_known_module(name: str) -> bool:
    return origins.package_of(name) in origins.KNOWN


def _is_known_class(kind: type) -> bool:
    return _is_known_module(kind.__module__)


_CLEAN: dict[tuple[object, ...], Reach] = {}  # only of known code, which holds no model


def foreign_behind(holder: ModuleType | type, names: tuple[str, ...]) -> Foreign | None:
    """Any foreign code, vouched for or not, that would be bypassed along with these names of a module or a class."""
    if (reach := _CLEAN.get((holder, names))) is not None and reach.holds():
        return None
    reach = Reach()
    found = reach.of_class(holder, names=names) if isinstance(holder, type) else reach.of_globals(holder, names)
    if found:
        _CLEAN.pop((holder, names), None)
        return replace(found[0], vouched=False, vouchable=False)
    _CLEAN[holder, names] = reach
    return None
