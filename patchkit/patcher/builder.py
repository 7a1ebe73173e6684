"""Build a module's new source from matched edits, and refuse any that would not run."""

import ast
import builtins
import functools
import itertools
import symtable
from collections.abc import Iterable
from dataclasses import dataclass

from patchkit.patcher import limits, patterns
from patchkit.patcher.matcher import Edit, Function, find_function
from patchkit.patcher.rule_reasons import Mismatch, RuleWhy
from patchkit.patcher.sources import SourceFile, decode, newline_of


class ParsedModule:
    def __init__(self, file: SourceFile) -> None:
        self._edited: dict[tuple[Edit, ...], str] = {}
        if len(file.content) > limits.MOST_BYTES:
            raise Mismatch(RuleWhy.SOURCE_TOO_LARGE(size=len(file.content), limit=limits.MOST_BYTES))
        try:
            self.lines, self.encoding = decode(file.content)
            self.tree = ast.parse("".join(self.lines))
        except (SyntaxError, ValueError, LookupError) as error:  # the last for a cookie that names no text encoding
            raise Mismatch(RuleWhy.SOURCE_UNPARSABLE(detail=error)) from None
        except (RecursionError, MemoryError):  # the parser's two ways to say so
            raise Mismatch(RuleWhy.SOURCE_UNPARSABLE(detail="it is nested too deeply for Python")) from None
        limits.check_depth(self.tree)
        if "".join(self.lines).encode(self.encoding, "replace") != file.content:
            raise Mismatch(RuleWhy.SOURCE_ENCODING(encoding=self.encoding))

    def count(self, pattern: ast.AST) -> int:
        kind = patterns.kind_of(pattern)
        return sum(bool(patterns.match(pattern, node, {})) for node in self._nodes if isinstance(node, kind))

    def edited(self, function: Function, edits: tuple[Edit, ...]) -> str:
        """Kept, because the module is built again for each feature."""
        from patchkit.patcher.editor import edit_function  # libcst takes a quarter of a second to import

        if edits not in self._edited:
            self._edited[edits] = edit_function(function, self.lines, list(edits))
        return self._edited[edits]

    @functools.cached_property
    def _nodes(self) -> list[ast.AST]:
        return list(ast.walk(self.tree))


@dataclass(frozen=True)
class Change:
    """What one rule does to a module."""

    function: str
    edits: list[Edit]
    preamble: tuple[str, ...]


@dataclass(frozen=True)
class Built:
    content: bytes
    functions: list[str]  # the outermost functions that changed
    preamble: str  # the added top-level code, behind enough blank lines to have its real line numbers


def build(module: ParsedModule, changes: list[Change]) -> Built:
    edits = sorted(edit for change in changes for edit in change.edits)
    for first, second in itertools.pairwise(edits):
        if second.start < first.end:
            raise Mismatch(RuleWhy.RULE_OVERLAP(line=second.start[0]))

    functions = dict(_outermost(module.tree, change.function) for change in changes)
    lines = list(module.lines)
    for function in sorted(functions.values(), key=lambda function: -function.lineno):
        inside = [edit for edit in edits if function.lineno <= edit.start[0] <= (function.end_lineno or 0)]
        lines[function.lineno - 1 : function.end_lineno] = [module.edited(function, tuple(inside))]

    parts = dict.fromkeys(part for change in changes for part in change.preamble)
    preamble = "".join(f"{part}\n" for part in parts)
    top = _end_of_imports(module.tree)
    lines.insert(top, preamble.replace("\n", newline_of(module.lines)))
    text = "".join(lines)
    _check(module, text, preamble, functions)
    tree = ast.parse(text)
    for name, function in functions.items():
        _check_edited(function, find_function(tree, name), edits)
    try:
        return Built(text.encode(module.encoding), list(functions), "\n" * top + preamble)
    except UnicodeEncodeError:
        raise Mismatch(RuleWhy.SOURCE_ENCODING(encoding=module.encoding)) from None


def _outermost(tree: ast.Module, name: str) -> tuple[str, Function]:
    prefixes = itertools.accumulate(name.split("."), lambda outer, inner: f"{outer}.{inner}")
    return next((prefix, function) for prefix in prefixes if (function := find_function(tree, prefix)))


def _end_of_imports(tree: ast.Module) -> int:
    """The last line of the docstring and imports with which a module opens."""
    has_docstring = ast.get_docstring(tree) is not None
    imports = itertools.takewhile(lambda node: isinstance(node, ast.Import | ast.ImportFrom), tree.body[has_docstring:])
    opening = [*tree.body[:has_docstring], *imports]
    if opening:
        end = opening[-1].end_lineno or 0
        for statement in tree.body[len(opening) :]:
            if statement.lineno == end:  # behind a semicolon
                end = statement.end_lineno or 0
        return end
    first = tree.body[0]
    return min(node.lineno for node in (first, *getattr(first, "decorator_list", ()))) - 1


def _check(module: ParsedModule, new_text: str, preamble: str, functions: Iterable[str]) -> None:
    old_text = "".join(module.lines)
    try:
        compile(new_text, "<rewritten>", "exec", dont_inherit=True)
        old, new, added = (symtable.symtable(text, "<rewritten>", "exec") for text in (old_text, new_text, preamble))
    except SyntaxError as error:
        raise Mismatch(RuleWhy.RULE_INVALID(detail=error.msg)) from None

    repeated = {name for name, _ in _imports(module.tree) & _imports(ast.parse(preamble))}
    if clashes := _defined(old) & _defined(added) - repeated:
        raise Mismatch(RuleWhy.RULE_NAME_CLASH(scope="the module", name=min(clashes)))
    known = _defined(new) | set(dir(builtins))
    if missing := _globals(added) - known:
        raise Mismatch(RuleWhy.RULE_UNDEFINED(scope="a source string", name=min(missing)))
    for name in functions:
        before, after = (functools.reduce(_child, name.split("."), table) for table in (old, new))
        assert isinstance(before, symtable.Function) and isinstance(after, symtable.Function)
        own = set(before.get_locals())
        if hidden := _defined(added) & own:
            raise Mismatch(RuleWhy.RULE_NAME_CLASH(scope=f"`{name}`", name=min(hidden)))
        for symbol in sorted(_globals(after) - _globals(before)):
            if symbol not in known or symbol in own:
                raise Mismatch(RuleWhy.RULE_UNDEFINED(scope=f"the rewritten `{name}`", name=symbol))
        if set(before.get_frees()) != set(after.get_frees()):
            raise Mismatch(RuleWhy.RULE_CLOSURE(function=name))


def _defined(table: symtable.SymbolTable) -> set[str]:
    return {symbol.get_name() for symbol in table.get_symbols() if symbol.is_assigned() or symbol.is_imported()}


def _imports(tree: ast.Module) -> set[tuple[str, str]]:
    """Each name that a top-level import binds, with that import. The same import is harmless to repeat."""
    found = set()
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = "." * node.level + (node.module or "") if isinstance(node, ast.ImportFrom) else ""
            found |= {((each.asname or each.name).partition(".")[0], f"{origin}:{each.name}") for each in node.names}
    return found


def _child(table: symtable.SymbolTable, name: str) -> symtable.SymbolTable:
    """Type parameters have a scope of the same name, around the function's or the class's own."""
    child = next(child for child in table.get_children() if child.get_name() == name)
    return child if child.get_type() in ("function", "class") else _child(child, name)


def _globals(table: symtable.SymbolTable) -> set[str]:
    own = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
    return own.union(*map(_globals, table.get_children()))


def _check_edited(old: Function, new: Function | None, edits: Iterable[Edit]) -> None:
    """Rules match on `ast` and libcst edits, so this catches any place at which the two read the source differently."""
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
