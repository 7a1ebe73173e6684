"""Walk a model several times faster than torch does. With LoRA it has thousands of modules, and a batch is brief.

Torch builds every module's name, and yields it through a generator for each of its ancestors.
"""

from collections.abc import Collection, Iterator
from itertools import chain, compress, repeat
from typing import Any

from torch import nn


def walk(root: nn.Module, but: Collection[nn.Module] = ()) -> list[nn.Module]:
    """In the order of `root.modules()`. It does not enter those in `but`."""
    found: dict[nn.Module, None] = {}
    stack: list[Any] = [root]
    while stack:
        module = stack.pop()
        if module is not None and module not in found and module not in but:
            found[module] = None
            if children := module._modules:
                stack += reversed(children.values())
    return list(found)


def having(modules: list[nn.Module], *names: str) -> Iterator[nn.Module]:
    """For each name in turn, the modules that themselves hold a true value under it."""
    states = list(map(vars, modules))
    return chain.from_iterable(compress(modules, map(dict.get, states, repeat(name))) for name in names)
