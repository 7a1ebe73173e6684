"""What a straight-line function returns, as one expression, with its locals and its callees written out.

Two functions that differ only in their temporaries, or in how they split into helpers, then look the same; and two that
call different helpers by one name do not.
"""

import ast
from collections.abc import Callable, Iterator

_MOST_STATEMENTS = 12  # the expression can double with each
_DEEPEST = 3

# For a call, the function that it certainly reaches, if any, and the arguments that it passes to it.
Resolver = Callable[[ast.Call], tuple[ast.FunctionDef, list[ast.expr]] | None]


class _NotStraight(Exception):
    pass


def statements(function: ast.FunctionDef) -> list[ast.stmt]:
    """The body, without a docstring."""
    return function.body[ast.get_docstring(function, clean=False) is not None :]


def returned(function: ast.FunctionDef, resolve: Resolver) -> ast.expr | None:
    """None unless the function is only assignments and a return, and every call in it contributes to the result."""
    inliner = _Inliner(resolve)
    try:
        result = inliner.run(function, {}, _DEEPEST)
    except _NotStraight:
        return None
    return result if set(inliner.calls) <= set(_nodes(result)) else None


def _nodes(root: ast.AST) -> Iterator[ast.AST]:
    """Each node once, though many are shared."""
    seen, queue = {root}, [root]
    while queue:
        yield (node := queue.pop())
        fresh = [child for child in ast.iter_child_nodes(node) if child not in seen]
        seen.update(fresh)
        queue += fresh


class _Inliner:
    def __init__(self, resolve: Resolver) -> None:
        self._resolve = resolve
        self.calls: list[ast.AST] = []

    def run(self, function: ast.FunctionDef, values: dict[str, ast.expr], depth: int) -> ast.expr:
        *steps, last = statements(function) or [ast.Pass()]
        assignments = [step for step in steps if isinstance(step, ast.Assign) and len(step.targets) == 1]
        if (
            not isinstance(last, ast.Return)
            or last.value is None
            or not len(assignments) == len(steps) < _MOST_STATEMENTS
        ):
            raise _NotStraight
        for step in assignments:
            self._assign(step.targets[0], self._value(step.value, values, depth), values)
        return self._value(last.value, values, depth)

    def _assign(self, target: ast.expr, value: ast.expr, values: dict[str, ast.expr]) -> None:
        if isinstance(target, ast.Name):
            values[target.id] = value
        elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
            for part, element in zip(target.elts, value.elts, strict=True):
                self._assign(part, element, values)
        else:
            raise _NotStraight

    def _value(self, node: ast.expr, values: dict[str, ast.expr], depth: int) -> ast.expr:
        def copied(field: object) -> object:
            if isinstance(field, list):
                return list(map(copied, field))
            if isinstance(field, ast.Name):
                return values.get(field.id, field)
            if isinstance(field, ast.NamedExpr | ast.Lambda | ast.comprehension | ast.Yield | ast.YieldFrom):
                raise _NotStraight
            if not isinstance(field, ast.AST):
                return field
            new = type(field)(**{name: copied(value) for name, value in ast.iter_fields(field)})
            return self._call(new, depth) if isinstance(new, ast.Call) else new

        result = copied(node)
        assert isinstance(result, ast.expr)
        return result

    def _call(self, call: ast.Call, depth: int) -> ast.expr:
        if depth and not call.keywords and (found := self._resolve(call)):
            callee, arguments = found
            names = [parameter.arg for parameter in callee.args.args]
            if len(names) == len(arguments) and not callee.decorator_list:
                return self.run(callee, dict(zip(names, arguments, strict=True)), depth - 1)
        self.calls.append(call)
        return call
