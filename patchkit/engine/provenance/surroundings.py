"""What a piece of the user's code can get at: the words in its source and its helpers', and the objects they name."""

import functools
from collections.abc import Iterable
from itertools import islice
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from patchkit.engine.provenance import origins

_WEIGHTS = (Tensor, nn.Module, Optimizer)
_SAMPLE = 8  # of a container's items


class Surroundings(NamedTuple):
    words: set[str]
    objects: list[Any]

    @property
    def has_weights(self) -> bool:
        return any(issubclass(type(each), _WEIGHTS) for each in self.objects)


def surroundings_of(code: object) -> Surroundings:
    """Nothing is called. The source of installed packages is read only where `code` itself is from one."""
    words, objects = set[str](), {id(code): code}
    size = None
    while size != (size := len(words) + len(objects)):
        for each in list(objects.values()):
            found = [] if issubclass(type(each), _WEIGHTS) else [*_held_by(each, words)]
            for function in origins.functions_of(each):
                if not origins.is_known(function) and (each is code or not origins.is_installed(function)):
                    names = origins.names_in(function.__code__)
                    words |= names | origins.strings_in(function.__code__) | set(function.__code__.co_varnames)
                    found += *map(function.__globals__.get, names), *origins.closure_of(function)
            objects.update((id(value), value) for value in found)
    return Surroundings(words, list(objects.values()))


def _held_by(value: Any, words: set[str]) -> Iterable[Any]:
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [*value.args, *value.keywords.values()]
    if isinstance(value, dict | list | tuple | set):
        return islice(value.values() if isinstance(value, dict) else value, _SAMPLE)
    tables = getattr(value, "__dict__", {}), *map(vars, type(value).__mro__)
    return [table[word] for table in tables for word in table.keys() & words if not word.startswith("__")]
