"""Cut a function loose from the trainer that it closes over, by copying the few attributes that it reads.

`functions.foreign_name` can then judge those one by one, and `datasets` hashes and pickles them, not the whole trainer.
"""

import ast
import inspect
from types import CellType, FunctionType, MethodType
from typing import Any

from patchkit.patcher.definitions import definition
from patchkit.replacements.dataset.functions import Snapshot, contents, copy_of

_ABSENT = object()


def detached(function: Any) -> Any:
    """A copy that holds a Snapshot in place of each object of which it only reads attributes."""
    if not isinstance(function, FunctionType) or not function.__closure__:
        return function
    cells = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
        snapshot = Snapshot()
        cells.append(CellType(snapshot) if _fill(snapshot, contents(cell), function, name) else cell)
    return copy_of(function, function.__globals__, tuple(cells))


def _fill(snapshot: Snapshot, owner: object, function: FunctionType, name: str) -> bool:
    """Copy what `function` reads of `owner`, which it calls `name`. False if it may do anything else with it."""
    attributes = _attributes_read(function, name)
    if attributes is None or type(owner).__getattribute__ is not object.__getattribute__:
        return False
    for attribute in attributes:
        if attribute in vars(snapshot):
            continue
        value = inspect.getattr_static(owner, attribute, _ABSENT)  # a property stays one, and is refused as such
        if isinstance(value, FunctionType | staticmethod):
            value = getattr(owner, attribute)
        vars(snapshot)[attribute] = value
        if isinstance(value, MethodType) and value.__self__ is owner and isinstance(value.__func__, FunctionType):
            code = value.__func__.__code__
            if code.co_argcount and _fill(snapshot, owner, value.__func__, code.co_varnames[0]):
                vars(snapshot)[attribute] = MethodType(value.__func__, snapshot)
    return True


def _attributes_read(function: FunctionType, name: str) -> list[str] | None:
    """None unless the variable is used, and each time as `name.attribute`."""
    if (node := definition(function)) is None:
        return None
    nodes = list(ast.walk(node))
    uses = {use for use in nodes if isinstance(use, ast.Name) and use.id == name}
    reads = [read.attr for read in nodes if isinstance(read, ast.Attribute) and read.value in uses]
    return reads if reads and len(reads) == len(uses) else None
