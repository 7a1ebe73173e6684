"""Match a `Sweep`: each form in its patch, wherever it occurs in a module."""

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from patchkit.patcher import inliner, patterns
from patchkit.patcher.builder import Change, ParsedModule
from patchkit.patcher.matcher import Definition, Edit, FunctionMatcher, definitions
from patchkit.patcher.registry import Resolved, Sweep
from patchkit.patcher.steps import Step, parse_patch

_RESULT = "patchkit_result"


def _forms(patch: str) -> Iterator[tuple[Step, Step | None]]:
    """Each `-` line, with the `=` line, if any, that must match in the class's `__init__`."""
    steps = [step for step in parse_patch(patch) if isinstance(step, Step)]
    for before, step in zip([None, *steps], steps, strict=False):
        if step.marker == "-":
            yield step, before if before and before.marker == "=" and not step.opens_paragraph else None


def _unique(body: list[ast.stmt]) -> dict[str, Definition]:
    """What is defined there once, and is not assigned as well."""
    assigned = {ast.unparse(target) for node in body if isinstance(node, ast.Assign) for target in node.targets}
    return {name: node for name, node in definitions(body).items() if name not in assigned}


@dataclass
class _Function:
    name: str
    node: ast.FunctionDef
    owner: ast.ClassDef | None
    module: ParsedModule
    top: dict[str, Definition]
    calls_method: bool = False

    @functools.cached_property
    def operations(self) -> list[ast.expr]:
        nodes = (node for statement in self.node.body for node in ast.walk(statement))
        return [node for node in nodes if isinstance(node, ast.Call | ast.BinOp)]

    @functools.cached_property
    def result(self) -> ast.expr | None:
        return inliner.returned(self.node, self._callee)

    def _callee(self, call: ast.Call) -> tuple[ast.FunctionDef, list[ast.expr]] | None:
        match call.func:
            case ast.Name(id=name) if all(name != parameter.arg for parameter in self.node.args.args):
                found, arguments = self.top.get(name), call.args
            case ast.Attribute(value=ast.Name(id="self") as instance, attr=name) if self.owner:
                found, arguments = _unique(self.owner.body).get(name), [instance, *call.args]
                self.calls_method |= found is not None
            case _:
                return None
        return (found, arguments) if isinstance(found, ast.FunctionDef) else None

    @functools.cached_property
    def matcher(self) -> FunctionMatcher:
        return FunctionMatcher(self.node, self.module.lines)


class Sweeper:
    """One module's functions, for all the sweeps that reach it. Where two matches overlap, the first stands."""

    def __init__(self, module: ParsedModule) -> None:
        top, self._taken = _unique(module.tree.body), list[Edit]()
        self._functions = [_Function(n, f, None, module, top) for n, f in top.items() if isinstance(f, ast.FunctionDef)]
        self._assignments: dict[ast.ClassDef | None, list[ast.AST]] = {}
        for owner in top.values():
            for name, method in _unique(owner.body).items() if isinstance(owner, ast.ClassDef) else ():
                if isinstance(method, ast.FunctionDef) and isinstance(owner, ast.ClassDef):
                    self._functions.append(_Function(f"{owner.name}.{name}", method, owner, module, top))
                    if name == "__init__":
                        self._assignments[owner] = [node for node in ast.walk(method) if isinstance(node, ast.Assign)]

    def changes(self, resolved: Resolved) -> list[Change]:
        changes, forms = [], list(_forms(resolved.rule.patch))
        for function in self._functions:
            edits = []
            for step, given in forms:
                if isinstance(step.pattern, ast.Return):
                    found = self._early_return(function, step, resolved)
                else:
                    found = self._sites(function, step, given, resolved)
                for edit in found:
                    if all(edit.end <= other.start or other.end <= edit.start for other in self._taken):
                        self._taken.append(edit)
                        edits.append(edit)
            if edits:
                changes.append(Change(function.name, edits, resolved.preamble))
        return changes

    def _sites(self, function: _Function, step: Step, given: Step | None, resolved: Resolved) -> Iterator[Edit]:
        contexts: list[patterns.Bindings] = [{}]
        if given is not None:
            found = (patterns.match(given.pattern, node, {}) for node in self._assignments.get(function.owner, ()))
            contexts = [context.bindings for context in found if context]
        for bindings in contexts:
            for node in function.operations:
                if site := patterns.match(step.pattern, node, bindings):
                    yield function.matcher.edit(step, (node, site), resolved.aliases)

    def _early_return(self, function: _Function, step: Step, resolved: Resolved) -> Iterator[Edit]:
        found = function.result and patterns.match(step.pattern, ast.Return(function.result), {})
        if not found or not all(_is_plain(node) for nodes in found.bindings.values() for node in nodes):
            return
        first = inliner.statements(function.node)[0]
        if first.lineno == function.node.lineno:
            return
        call = patterns.fill(step.new, found.bindings, ast.unparse, resolved.aliases)
        reads = any(isinstance(node, ast.Attribute) for nodes in found.bindings.values() for node in nodes)
        if function.owner and (function.calls_method or reads):  # a subclass could override it, or make it a property
            call = f'{call} if type(self).__qualname__ == "{function.owner.name}" else None'
        assert isinstance(resolved.rule, Sweep)
        lines = f"{_RESULT} = {call}", f"if {_RESULT} is not None:", f"    return {_RESULT}"
        edit = function.matcher.replacement(first, "\n    ".join([f"if {resolved.rule.guard}:", *lines]))
        yield replace(edit, keeps_old=True)


def _is_plain(node: ast.AST) -> bool:
    """Whether evaluating it once more can do no harm."""
    return isinstance(node, ast.Name | ast.Constant) or (isinstance(node, ast.Attribute) and _is_plain(node.value))
