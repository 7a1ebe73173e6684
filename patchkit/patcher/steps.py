"""The patch language: lines of Python, each behind a marker.

    - old     replace this statement or expression with the `+` lines below it, or delete it
    + new
    = code    must be there, and stays
    ? code    may be there, any number of times; `+` lines below it replace each
    ! code    must not be there, except where a line above accounts for it
    ~ code    must not be between the match above and the match below, or the function's end
    @ 3       the next `-` matches exactly three times, not once
    @ *       the next `-` matches once or more
    (  |  )   each alone on its line: alternatives, of which the first that fits is taken

The `-` and `=` lines match in order. Those of one paragraph match in one block, with anything between them.
"""

import ast
import functools
import textwrap
from dataclasses import dataclass, field

from patchkit.patcher import patterns


@dataclass(frozen=True)
class Step:
    marker: str
    text: str
    pattern: ast.AST
    new: str
    count: int | None  # None for once or more
    opens_paragraph: bool
    needs: frozenset[str]  # metavariables that only some alternatives bind. Without them the step is skipped.

    def allows(self, matches: int) -> bool:
        return matches > 0 if self.count is None else matches == self.count


@dataclass(frozen=True)
class Choice:
    branches: list[list["Step | Choice"]]
    opens_paragraph: bool


@dataclass
class _Draft:
    marker: str
    old: list[str]
    new: list[str]
    count: int | None
    opens_paragraph: bool


@dataclass
class _Bound:
    """The metavariables that the lines so far bind, with their `$` or `$$`."""

    always: set[str] = field(default_factory=set)
    ever: set[str] = field(default_factory=set)


def parse_pattern(text: str, *, as_statement: bool = False) -> ast.AST:
    statements = _parse(text)
    if len(statements) != 1:
        raise ValueError(f"`{text}` must be one statement or expression")
    only = statements[0]
    return only.value if isinstance(only, ast.Expr) and not as_statement else only


@functools.cache
def parse_patch(patch: str) -> list[Step | Choice]:
    """Raises ValueError, naming the line, if the patch is malformed."""
    drafts = _drafts(patch)
    if not any(draft.marker in "-=" for draft in drafts):
        raise ValueError("a patch needs at least one line that starts with `-` or `=`")
    steps = _sequence(drafts, _Bound())
    if drafts:
        raise ValueError(f"`{drafts[0].marker}` has no `(` before it")
    return steps


def _sequence(drafts: list[_Draft], bound: _Bound) -> list[Step | Choice]:
    """Takes drafts from the front, up to the end of their alternative."""
    steps: list[Step | Choice] = []
    while drafts and drafts[0].marker not in "|)":
        draft = drafts.pop(0)
        steps.append(_choice(draft, drafts, bound) if draft.marker == "(" else _step(draft, bound))
    return steps


def _choice(opening: _Draft, drafts: list[_Draft], bound: _Bound) -> Choice:
    branches, ends, closed = [], [], False
    while not closed:
        ends.append(_Bound(set(bound.always), set(bound.ever)))
        branches.append(_sequence(drafts, ends[-1]))
        if not drafts:
            raise ValueError("`(` has no `)` after it")
        closed = drafts.pop(0).marker == ")"
    bound.always, bound.ever = set.intersection(*(e.always for e in ends)), set.union(*(e.ever for e in ends))
    return Choice(branches, opening.opens_paragraph)


def _step(draft: _Draft, bound: _Bound) -> Step:
    old, new = "\n".join(draft.old), "\n".join(draft.new)
    replaces = draft.marker == "-" or bool(new)
    new_is_expression = [type(statement) for statement in _parse(new)] == [ast.Expr]
    pattern = parse_pattern(old, as_statement=replaces and not new_is_expression)
    if replaces and isinstance(pattern, ast.stmt) and hasattr(pattern, "body"):
        raise ValueError(f"`{draft.old[0]}` opens a block; only simple statements and expressions can be replaced")
    own = patterns.metavariables(old) - {"$_", "$$_"}
    if unbound := patterns.metavariables(new) - own - bound.always:
        raise ValueError(f"`{new}` uses {min(unbound)}, which no line above it binds")
    if twice := {name for name in own | bound.ever if f"${name}" in own | bound.ever}:
        raise ValueError(f"{min(twice)} and ${min(twice)} need different names")
    needs = frozenset(name.lstrip("$") for name in own & bound.ever - bound.always if draft.marker not in "-=")
    if draft.marker in "-=" and draft.count == 1:
        bound.always |= own
        bound.ever |= own
    return Step(draft.marker, old, pattern, new, draft.count, draft.opens_paragraph, needs)


def _parse(text: str) -> list[ast.stmt]:
    try:
        return patterns.parse(text) if text else []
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
        elif line.rstrip() in ("(", "|", ")"):
            drafts.append(_Draft(marker, [], [], 1, opens_paragraph))
            opens_paragraph = False
        elif marker not in "-+=?!~@" or line[1:2] != " ":
            raise ValueError(f"`{line}` must start with one of - + = ? ! ~ @ and a space, or be just one of ( | )")
        elif marker == "@" and code.strip() == "*":
            count = None
        elif marker == "@":
            if not code.strip().isdecimal() or (count := int(code)) < 1:
                raise ValueError(f"`{line}` must give a positive count, or *")
        elif marker == "+":
            if last is None or last.marker not in "-?":
                raise ValueError(f"`{line}` must follow a `-` line, or a `?` line")
            last.new.append(code)
        elif last and last.marker == marker and not last.new and code.startswith((" ", ")", "]", "}")):
            last.old.append(code)
        else:
            drafts.append(_Draft(marker, [code], [], count, opens_paragraph))
            count, opens_paragraph = 1, False
    return drafts
