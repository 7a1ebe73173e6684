"""The source of a live function, as a syntax tree. For a rewritten one, that is the source which runs."""

import ast
import functools
import inspect
import linecache
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple


def definition(function: FunctionType) -> ast.FunctionDef | ast.Lambda | None:
    """None if it is not at hand."""
    code = function.__code__
    place = code.co_firstlineno, code.co_name
    nodes = _definitions("".join(linecache.getlines(code.co_filename, function.__globals__)))
    found = [node for node in nodes if (_first_line(node), getattr(node, "name", "<lambda>")) == place]
    return found[0] if len(found) == 1 else None


def _first_line(node: ast.FunctionDef | ast.Lambda) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


@functools.lru_cache(maxsize=4)
def _definitions(source: str) -> list[ast.FunctionDef | ast.Lambda]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef | ast.Lambda)]


class Mentions(NamedTuple):
    names: set[str]
    attributes: set[str]
    strings: set[str]


def mentions_of(function: Callable[..., Any]) -> Mentions | None:
    """What it reads, behind its decorators."""
    inner = inspect.unwrap(getattr(function, "__func__", function))
    return _mentions(inner, inner.__code__)


@functools.lru_cache(maxsize=64)
def _mentions(function: FunctionType, _code: object) -> Mentions | None:
    if (tree := definition(function)) is None:
        return None
    nodes = list(ast.walk(tree))
    return Mentions(
        {node.id for node in nodes if isinstance(node, ast.Name)},
        {node.attr for node in nodes if isinstance(node, ast.Attribute)},
        {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)},
    )
