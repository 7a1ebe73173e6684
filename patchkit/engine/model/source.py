"""What a known function's source mentions. For one that patchkit has rewritten, that is the source which runs."""

import ast
import functools
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple


class Mentions(NamedTuple):
    names: frozenset[str]
    attributes: frozenset[str]
    strings: frozenset[str]


def mentions_of(function: Callable[..., Any]) -> Mentions | None:
    """In its body, behind its decorators. None if its source is not to be had."""
    return _mentions(inspect.unwrap(function).__code__)


@functools.cache
def _mentions(code: CodeType) -> Mentions | None:
    try:
        source = inspect.getsource(code)
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):
        return None
    function = next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)
    if function is None or function.name != code.co_name:  # the file has changed since it was loaded
        return None
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    return Mentions(
        frozenset(node.id for node in nodes if isinstance(node, ast.Name)),
        frozenset(node.attr for node in nodes if isinstance(node, ast.Attribute)),
        frozenset(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)),
    )
