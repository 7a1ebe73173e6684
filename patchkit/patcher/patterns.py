"""Python patterns with metavariables, matched on syntax trees so that formatting and comments never matter.

`$name` stands for one expression, the same wherever it recurs; `$_` for any expression; and `$$name`, in a call, for
all the arguments that the pattern does not spell out. In `x.?method()`, the call may be absent, and in a
block, `$...` stands for any statements.
"""

import ast
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

_ONE, _REST, _MAYBE = "_patchkit_one_", "_patchkit_rest_", "_patchkit_maybe_"
_STATEMENTS = "_patchkit_statements"
_STRING_OR_COMMENT = r"""(?P<literal>'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*"|#.*)"""
_METAVARIABLE = re.compile(_STRING_OR_COMMENT + r"|(?P<sigil>\$\$?)(?P<name>\w+)")
_SIGNS = {".?": f".{_MAYBE}", "$...": _STATEMENTS}
_SIGN = re.compile(_STRING_OR_COMMENT + r"|\.\?(?=\w+\()|\$\.\.\.")
# Also a metavariable's trailing comma, which goes if it stands for no arguments, and any plain name.
_TEMPLATE_TOKEN = re.compile(_METAVARIABLE.pattern + r"(?P<comma>\s*,\s*)?|(?P<word>(?<![\w.])\w+\b(?!\s*=[^=]))")
_IGNORED_FIELDS = {"ctx", "kind", "type_comment"}
_ATOMS = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp)
_ALWAYS_BRACKETED = (ast.Tuple, ast.GeneratorExp, ast.NamedExpr, ast.Yield, ast.YieldFrom)

Bindings = Mapping[str, tuple[ast.AST, ...]]


def parse(text: str) -> list[ast.stmt]:
    """Parse source in which metavariables may stand for expressions."""

    def placeholder(found: re.Match[str]) -> str:
        if found["literal"]:
            return found["literal"]
        # As `**name`, the rest may follow keyword arguments.
        return (_ONE if found["sigil"] == "$" else "**" + _REST) + found["name"]

    text = _SIGN.sub(lambda found: found["literal"] or _SIGNS[found[0]], text)
    return ast.parse(_METAVARIABLE.sub(placeholder, text)).body


def metavariables(text: str) -> set[str]:
    """Each with its `$` or `$$`. Raises ValueError if one is not where an expression can be."""
    written = [found[0] for found in _METAVARIABLE.finditer(text) if found["name"]]
    if written and len(written) != len(_holes(ast.Module(parse(text), []))):
        raise ValueError(f"in `{text}`, a metavariable stands for something other than an expression")
    return set(written)


def _holes(tree: ast.AST) -> list[ast.Name]:
    holes = (node for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id.startswith((_ONE, _REST)))
    return sorted(holes, key=lambda node: (node.lineno, node.col_offset))


def _variable(node: object, prefix: str) -> str | None:
    if isinstance(node, ast.Name) and node.id.startswith(prefix):
        return node.id.removeprefix(prefix)
    return None


def _optional_method(pattern: object) -> ast.Attribute | None:
    method = pattern.func if isinstance(pattern, ast.Call) else None
    return method if isinstance(method, ast.Attribute) and method.attr.startswith(_MAYBE) else None


def kind_of(pattern: ast.AST) -> type[ast.AST]:
    """The type of all that the pattern can match."""
    return ast.expr if _variable(pattern, _ONE) is not None or _optional_method(pattern) else type(pattern)


def assigned_by(pattern: ast.AST) -> ast.expr | None:
    """The `x` of a pattern `x = $_`."""
    is_any = isinstance(pattern, ast.Assign) and len(pattern.targets) == 1 and _variable(pattern.value, _ONE) == "_"
    return pattern.targets[0] if is_any and isinstance(pattern, ast.Assign) else None


def _same(first: ast.AST, second: ast.AST) -> bool:
    if isinstance(first, ast.Name) and isinstance(second, ast.Name):  # most are, and unparsing is slow
        return first.id == second.id
    return type(first) is type(second) and ast.unparse(first) == ast.unparse(second)


def _is_value(node: ast.expr) -> bool:
    """False for `*a`, `a:b` and `a:b, c`, which mean nothing outside their place."""
    parts = node.elts if isinstance(node, ast.Tuple) else [node]
    return not isinstance(node, ast.Starred) and not any(isinstance(part, ast.Slice) for part in parts)


@dataclass
class Match:
    bindings: dict[str, tuple[ast.AST, ...]]
    # The nodes that the pattern accounts for. What lies inside a metavariable's value is not among them.
    covered: list[ast.AST] = field(default_factory=list)

    def _bind(self, name: str, nodes: tuple[ast.AST, ...]) -> bool:
        self.covered += nodes
        if name == "_":
            return True
        known = self.bindings.setdefault(name, nodes)
        return known is nodes or (len(known) == len(nodes) and all(map(_same, known, nodes)))

    def _unify(self, pattern: object, node: object) -> bool:
        if (name := _variable(pattern, _ONE)) is not None:
            return isinstance(node, ast.expr) and _is_value(node) and self._bind(name, (node,))
        if isinstance(pattern, ast.Call) and (method := _optional_method(pattern)):
            return self._unify_optional(pattern, method, node)
        if type(pattern) is not type(node):
            return False
        if isinstance(pattern, list) and isinstance(node, list):
            return self._unify_lists(pattern, node)
        if not (isinstance(pattern, ast.AST) and isinstance(node, ast.AST)):
            return pattern == node
        self.covered.append(node)
        if isinstance(pattern, ast.Call) and isinstance(node, ast.Call):
            return self._unify(pattern.func, node.func) and self._unify_arguments(pattern, node)
        fields = (name for name in pattern._fields if name not in _IGNORED_FIELDS)
        return all(self._unify(getattr(pattern, name, None), getattr(node, name, None)) for name in fields)

    def _unify_lists(self, patterns: list[object], nodes: list[object]) -> bool:
        match patterns:
            case [ast.Expr(value=ast.Name(id=name)), *rest] if name == _STATEMENTS:
                suffixes = (nodes[start:] for start in range(len(nodes) + 1))
                fitting = next((end for end in suffixes if Match(dict(self.bindings))._unify_lists(rest, end)), None)
                return fitting is not None and self._unify_lists(rest, fitting)
            case [first, *rest]:
                return bool(nodes) and self._unify(first, nodes[0]) and self._unify_lists(rest, nodes[1:])
        return not nodes

    def _unify_optional(self, pattern: ast.Call, method: ast.Attribute, node: object) -> bool:
        match node:
            case ast.Call(func=ast.Attribute(value=owner, attr=name)) if _MAYBE + name == method.attr:
                self.covered += node, node.func
                return self._unify(method.value, owner) and self._unify_arguments(pattern, node)
        return self._unify(method.value, node)

    def _unify_arguments(self, pattern: ast.Call, call: ast.Call) -> bool:
        if not self._unify(pattern.args, call.args[: len(pattern.args)]):
            return False
        rest, keywords = None, list(call.keywords)
        for wanted in pattern.keywords:
            if (name := _variable(wanted.value, _REST)) is not None:
                rest = name
                continue
            found = next((keyword for keyword in keywords if keyword.arg == wanted.arg), None)
            if found is None or not self._unify(wanted.value, found.value):
                return False
            keywords.remove(found)
        others = (*call.args[len(pattern.args) :], *keywords)
        return not others if rest is None else self._bind(rest, others)


def match(pattern: ast.AST, node: ast.AST, bindings: Bindings) -> Match | None:
    """Match `pattern` at `node`, extending `bindings`."""
    attempt = Match(dict(bindings))
    return attempt if attempt._unify(pattern, node) else None


def needs_brackets(expression: ast.AST, parent: ast.AST | None, child: ast.AST) -> bool:
    """Whether `expression`, written in the place of `parent`'s `child`, could be misread without brackets."""
    if isinstance(expression, _ATOMS):
        return False
    if isinstance(expression, _ALWAYS_BRACKETED):
        return True
    if isinstance(parent, ast.Call):
        return child is parent.func
    if isinstance(parent, ast.keyword):
        return parent.arg is None
    if isinstance(expression, ast.Constant):
        return isinstance(parent, ast.Attribute)
    return not isinstance(parent, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Return | ast.Expr)


def parents(root: ast.AST) -> dict[ast.AST, ast.AST]:
    return {child: node for node in ast.walk(root) for child in ast.iter_child_nodes(node)}


def fill(template: str, bindings: Bindings, spell: Callable[[ast.AST], str], aliases: Mapping[str, str]) -> str:
    """`template` with each metavariable replaced by its value, and each name in `aliases` by its alias."""
    tree = ast.Module(parse(template), [])
    parent_of = parents(tree)
    holes = iter(_holes(tree))

    def value(found: re.Match[str]) -> str:
        if found["literal"] or found["word"]:
            return aliases.get(found[0], found[0])
        hole, nodes = next(holes), bindings[found["name"]]
        text = ", ".join(map(spell, nodes))
        if found["sigil"] == "$$":
            return text + (found["comma"] or "") if nodes else ""
        if needs_brackets(nodes[0], parent_of[hole], hole):
            text = f"({text})"
        return text + (found["comma"] or "")

    return _TEMPLATE_TOKEN.sub(value, template)
