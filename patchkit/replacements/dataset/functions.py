"""Read a live function: what it is written as, and whether calling it could have effects."""

import ast
import inspect
from collections.abc import Collection
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from patchkit.patcher.definitions import definition
from patchkit.patcher.graft import nested_code
from patchkit.patcher.inliner import statements

VOICES = ("logger", "warnings")  # the names through which TRL warns
_CONSTANTS = (str, int, float, slice, frozenset, type(None))
_PURE_MODULES = {"copy", "json"}
_PURE_CLASSES = ("transformers.", "collections.abc.")
_IMPURE_BUILTINS = {"__import__", "delattr", "eval", "exec", "globals", "input", "locals", "open", "print", "setattr"}


class Snapshot:
    """Has some attributes of another object, for a function that reads no others."""


def form(node: ast.FunctionDef | ast.Lambda) -> str:
    """The same for two functions that differ only in layout, annotations, and the names of their own variables."""
    body = [ast.Return(node.body)] if isinstance(node, ast.Lambda) else statements(node)
    tree = ast.parse("\n".join(map(ast.unparse, body)))
    names = [name for name in ast.walk(tree) if isinstance(name, ast.Name)]
    parameters = [parameter.arg for parameter in node.args.args]
    own = [*parameters, *(name.id for name in names if isinstance(name.ctx, ast.Store))]
    numbers = {name: str(number) for number, name in enumerate(dict.fromkeys(own))}
    for name in names:
        name.id = numbers.get(name.id, name.id)
    return f"{len(parameters)} {ast.dump(tree)}"


def form_of(function: FunctionType) -> str | None:
    """None if its source is not at hand, or if a name in it could mean anything but its own variable or a builtin."""
    if function.__closure__ or (node := definition(function)) is None:
        return None
    return form(node) if function.__globals__.keys().isdisjoint(_global_names(function, node)) else None


def _global_names(function: FunctionType, node: ast.AST) -> list[str]:
    """All the names in its code but its own variables, and those that its source has only as attributes."""
    parts = list(ast.walk(node))
    attributes = {part.attr for part in parts if isinstance(part, ast.Attribute)}
    attributes -= {part.id for part in parts if isinstance(part, ast.Name)}
    return [name for code in nested_code(function.__code__) for name in code.co_names if name not in attributes]


def _effect(node: ast.AST) -> str | None:
    """The name that it imports, or assigns outside the function."""
    match node:
        case ast.Import(names=[ast.alias(name=name), *_]) | ast.ImportFrom(names=[ast.alias(name=name), *_]):
            return name
        case ast.Global(names=[outer, *_]) | ast.Nonlocal(names=[outer, *_]):
            return outer
    return node.attr if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load) else None


def contents(cell: CellType) -> object:
    """None for a variable that has no value yet."""
    return None if cell == CellType() else cell.cell_contents


def is_constant(value: object) -> bool:
    return all(map(is_constant, value)) if isinstance(value, tuple) else isinstance(value, _CONSTANTS)


def foreign_name(function: object, but: Collection[str] = ()) -> str | None:
    """A name through which a call could reach state, or code that is not TRL's, here or in a helper.

    With none, calling the function again on the same row does the same, and nothing else. It may use those in `but`.
    """
    return _foreign_name(getattr(function, "__name__", type(function).__name__), function, but, set())


def _foreign_name(name: str, value: Any, but: Collection[str], seen: set[object]) -> str | None:
    if isinstance(value, ModuleType):
        return None if value.__name__ in _PURE_MODULES else name
    if isinstance(value, type):
        return None if f"{value.__module__}.".startswith(_PURE_CLASSES) else name
    if isinstance(value, Snapshot):
        found = (_foreign_name(f"{name}.{key}", attribute, (), seen) for key, attribute in vars(value).items())
        return next(filter(None, found), None)
    if isinstance(value, MethodType) and isinstance(value.__self__, Snapshot):  # the one that holds this method
        value = value.__func__
    if not isinstance(value, FunctionType) or inspect.iscoroutinefunction(value):
        return None if is_constant(value) else name
    if value in seen:
        return None
    seen.add(value)
    defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
    if not value.__globals__.get("__name__", "").startswith("trl.") or not is_constant(defaults):
        return name
    for outer, held in zip(value.__code__.co_freevars, map(contents, value.__closure__ or ()), strict=True):
        if not isinstance(held, Snapshot | FunctionType):
            return outer
        if foreign := _foreign_name(outer, held, (), seen):
            return foreign
    if (node := definition(value)) is None:
        return name
    if effect := next(filter(None, map(_effect, ast.walk(node))), None):
        return effect
    for outer in _global_names(value, node):
        if outer in _IMPURE_BUILTINS:
            return outer
        is_checked = outer in value.__globals__ and outer not in but
        if is_checked and (foreign := _foreign_name(outer, value.__globals__[outer], (), seen)):
            return foreign
    return None


def with_globals(function: FunctionType, **replacements: object) -> FunctionType:
    """A copy that finds other values under those global names. The original, and its module, stay as they are."""
    return copy_of(function, function.__globals__ | replacements, function.__closure__)


def copy_of(function: FunctionType, scope: dict[str, Any], closure: tuple[CellType, ...] | None) -> FunctionType:
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
