"""The patch language: lines of Python, each behind a marker. docs/rules.md is its manual.

    - old     replace this statement or expression with the `+` lines below it, or delete it
    + new
    = code    must be there, and stays
    ? code    may be there, any number of times
    ! code    must not be there, except where a line above accounts for it
    @ 3       the next `-` matches exactly three times, not once
    @ *       the next `-` matches once or more

The `-` and `=` lines match in order. Those of one paragraph match in one block, with anything between them.
"""

import ast
import functools
import textwrap
from dataclasses import dataclass

from patchkit.patcher import patterns


@dataclass(frozen=True)
class Step:
    marker: str
    text: str
    pattern: ast.AST
    new: str
    count: int | None  # None for once or more
    opens_paragraph: bool

    def allows(self, matches: int) -> bool:
        return matches > 0 if self.count is None else matches == self.count


@dataclass
class _Draft:
    marker: str
    old: list[str]
    new: list[str]
    count: int | None
    opens_paragraph: bool


def parse_pattern(text: str, *, as_statement: bool = False) -> ast.AST:
    statements = _parse(text)
    if len(statements) != 1:
        raise ValueError(f"`{text}` must be one statement or expression")
    only = statements[0]
    return only.value if isinstance(only, ast.Expr) and not as_statement else only


@functools.cache
def parse_patch(patch: str) -> list[Step]:
    """Raises ValueError, naming the line, if the patch is malformed."""
    steps: list[Step] = []
    bound: set[str] = set()
    for draft in _drafts(patch):
        old, new = "\n".join(draft.old), "\n".join(draft.new)
        new_is_expression = [type(statement) for statement in _parse(new)] == [ast.Expr]
        pattern = parse_pattern(old, as_statement=draft.marker == "-" and not new_is_expression)
        if draft.marker == "-" and isinstance(pattern, ast.stmt) and hasattr(pattern, "body"):
            raise ValueError(f"`{draft.old[0]}` opens a block; only simple statements and expressions can be replaced")
        own = patterns.metavariables(old) - {"$_", "$$_"}
        if unbound := patterns.metavariables(new) - own - bound:
            raise ValueError(f"`{new}` uses {min(unbound)}, which no line above it binds")
        if twice := {name for name in own | bound if f"${name}" in own | bound}:
            raise ValueError(f"{min(twice)} and ${min(twice)} need different names")
        if draft.marker in "-=" and draft.count == 1:
            bound |= own
        steps.append(Step(draft.marker, old, pattern, new, draft.count, draft.opens_paragraph))
    if not any(step.marker in "-=" for step in steps):
        raise ValueError("a patch needs at least one line that starts with `-` or `=`")
    return steps


def _parse(text: str) -> list[ast.stmt]:
    try:
        return patterns.parse(text)
    except SyntaxError as error:
        raise ValueError(f"`{text}` is not valid Python: {error.msg}") from None


def _drafts(patch: str) -> list[_Draft]:
    drafts: list[_Draft] = []
    count: int | None = 1
    opens_paragraph = True
    for line in textwrap.dedent(patch).splitlines():
        marker, code = line[:1], line[2:]
        last = None if opens_paragraph else drafts[-1]
        if not line.strip():
            opens_paragraph = True
        elif marker not in "-+=?!@" or line[1:2] != " ":
            raise ValueError(f"`{line}` must start with one of - + = ? ! @ and a space")
        elif marker == "@" and code.strip() == "*":
            count = None
        elif marker == "@":
            if not code.strip().isdecimal() or (count := int(code)) < 1:
                raise ValueError(f"`{line}` must give a positive count, or *")
        elif marker == "+":
            if last is None or last.marker != "-":
                raise ValueError(f"`{line}` must follow a `-` line")
            last.new.append(code)
        elif last and last.marker == marker and not last.new and code.startswith((" ", ")", "]", "}")):
            last.old.append(code)
        else:
            drafts.append(_Draft(marker, [code], [], count, opens_paragraph))
            count, opens_paragraph = 1, False
    return drafts
