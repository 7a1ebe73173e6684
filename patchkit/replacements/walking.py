"""Walk a model several times faster than torch does. With LoRA it has thousands of modules, and a batch is brief.

So these loops run inside `map` and `itertools`, and not in Python.
"""

import functools
import operator
from collections.abc import Iterable, Iterator
from itertools import chain, compress, repeat
from typing import Any

from torch import nn

_is_given = functools.partial(operator.is_not, None)


def _held(modules: Iterable[nn.Module], name: str) -> list[Any]:
    tables = filter(None, map(operator.attrgetter(name), modules))
    return list(filter(_is_given, chain.from_iterable(map(operator.methodcaller("values"), tables))))


def all_modules(root: nn.Module) -> list[nn.Module]:
    """Breadth first. One that has two parents comes twice."""
    found, level = [root], [root]
    while level := _held(level, "_modules"):
        found += level
    return found


def having(modules: list[nn.Module], *names: str) -> Iterator[nn.Module]:
    """For each name in turn, the modules that themselves hold a true value under it."""
    states = list(map(vars, modules))
    return chain.from_iterable(compress(modules, map(dict.get, states, repeat(name))) for name in names)


def trained_parameters(root: nn.Module) -> list[nn.Parameter]:
    trained = filter(operator.attrgetter("requires_grad"), _held(all_modules(root), "_parameters"))
    return list({id(parameter): parameter for parameter in trained}.values())
