"""Walk a model several times faster than torch does. With LoRA it has thousands of modules, and a batch is brief.

Torch builds every module's name, and yields it through a generator for each of its ancestors.
"""

import gc
import operator
import weakref
from collections.abc import Iterator
from itertools import chain, compress, repeat
from typing import Any

from torch import nn

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
ATTACHMENTS = *_HOOKS, "forward", "_compiled_call_impl"  # what makes a call do more than the class's forward

_children_of = operator.attrgetter("_modules")
# For each root: the modules below it, and what it and they then held.
_WALKED: weakref.WeakKeyDictionary[nn.Module, tuple[list[nn.Module], list[Any]]] = weakref.WeakKeyDictionary()


def _let_go(phase: str, info: dict[str, int]) -> None:
    """So that one `gc.collect()` frees a model, as it does in stock."""
    if phase == "start" and info["generation"] == 2:
        _WALKED.clear()


gc.callbacks.append(_let_go)


def all_modules(root: nn.Module) -> list[nn.Module]:
    """As `walk`, for every batch. It keeps the modules, to see next time that none has changed."""
    below, children = _WALKED.get(root, ([], []))
    if list(map(_children_of, modules := [root, *below])) != children:
        modules = walk(root)
        _WALKED[root] = modules[1:], list(map(dict, map(_children_of, modules)))
    return modules


def walk(root: nn.Module) -> list[nn.Module]:
    """In the order of `root.modules()`."""
    found: dict[nn.Module, None] = {}
    stack: list[Any] = [root]
    while stack:
        module = stack.pop()
        if module is not None and module not in found:
            found[module] = None
            if children := module._modules:
                stack += reversed(children.values())
    return list(found)


def having(modules: list[nn.Module], *names: str) -> Iterator[nn.Module]:
    """For each name in turn, the modules that themselves hold a true value under it."""
    states = list(map(vars, modules))
    return chain.from_iterable(compress(modules, map(dict.get, states, repeat(name))) for name in names)


def all_parameters(root: nn.Module) -> list[nn.Parameter]:
    """In the order of `root.parameters()`."""
    tables = filter(None, map(operator.attrgetter("_parameters"), all_modules(root)))
    return list({id(p): p for table in tables for p in table.values() if p is not None}.values())


def trained_parameters(root: nn.Module) -> list[nn.Parameter]:
    return list(filter(operator.attrgetter("requires_grad"), all_parameters(root)))
