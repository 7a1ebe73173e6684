"""Check an edited function against the syntax tree that its edits call for.

Rules match on `ast` and libcst edits, so this catches any place at which the two read the source differently.
"""

import ast
from collections.abc import Iterable

from patchkit.patcher.matcher import Edit, Function
from patchkit.patcher.rule_reasons import Mismatch, RuleWhy


def check_edited(old: Function, new: Function | None, edits: Iterable[Edit]) -> None:
    by_node = {edit.node: edit for edit in edits}
    if new is None or _shape(old, by_node) != _shape(new, {}):
        raise Mismatch(RuleWhy.SOURCE_LIBCST(line=old.lineno, detail="it would change more than the rule matched"))


def _shape(value: object, edits: dict[ast.AST, Edit]) -> object:
    """The tree with `edits` made, as plain data, without positions or what tells a load from a store."""
    if isinstance(value, list):
        return [shape for item in value for shape in _shapes(item, edits)] or [_shape(ast.Pass(), {})] * bool(value)
    if not isinstance(value, ast.AST):
        return type(value), value
    if value in edits:
        return _shape(ast.parse(f"({edits[value].new}\n)", mode="eval").body, {})
    return type(value), [_shape(field, edits) for name, field in ast.iter_fields(value) if name != "ctx"]


def _shapes(item: object, edits: dict[ast.AST, Edit]) -> list[object]:
    if not isinstance(item, ast.stmt) or item not in edits:
        return [_shape(item, edits)]
    return [_shape(node, {}) for node in (*ast.parse(edits[item].new).body, *[item] * edits[item].keeps_old)]
