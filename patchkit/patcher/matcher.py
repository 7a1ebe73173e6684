"""Match a whole patch against one function, and say what to edit or why not."""

import ast
import difflib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from patchkit.patcher import limits, patterns
from patchkit.patcher.rule_reasons import Mismatch, RuleWhy
from patchkit.patcher.steps import Choice, Step

Position = tuple[int, int]  # line from 1, and column in characters
Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = ast.ClassDef | Function
Site = tuple[ast.expr | ast.stmt, patterns.Match]
_DeadEnd = tuple[int, Step, list[Site]]  # after how many lines had matched, which one failed, and on what


@dataclass(frozen=True, order=True)
class Edit:
    start: Position
    end: Position
    is_statement: bool
    new: str
    node: ast.AST = field(compare=False)
    keeps_old: bool = False  # the new statements go in front of the old one


def definitions(body: list[ast.stmt]) -> dict[str, Definition]:
    """The functions and classes that `body` itself defines, less any that it defines again, even under an `if`."""
    counts, queue = Counter[str](), list[ast.AST](body)
    while queue:
        if isinstance(node := queue.pop(), Definition):
            counts[node.name] += 1
        else:
            queue += (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
    return {node.name: node for node in body if isinstance(node, Definition) and counts[node.name] == 1}


def find_function(tree: ast.Module, qualified_name: str) -> Function | None:
    """The function or method of that name, if the module defines exactly one."""
    scope: ast.Module | Definition = tree
    for name in qualified_name.split("."):
        if (found := definitions(scope.body).get(name)) is None:
            return None
        scope = found
    return scope if isinstance(scope, Function) else None


@dataclass(frozen=True)
class _Progress:
    bindings: patterns.Bindings = field(default_factory=dict)
    covered: frozenset[ast.AST] = frozenset()
    edits: frozenset[Edit] = frozenset()
    after: Position = (0, 0)  # the start of the last match
    end: Position = (0, 0)
    block: int | None = None
    barred: tuple[Step, ...] = ()  # the `~` lines since that match
    depth: int = 0


class FunctionMatcher:
    def __init__(self, function: Function, lines: list[str]) -> None:
        self._function, self._lines = function, lines
        self._comparisons = 0
        self._parent = patterns.parents(function)
        nodes = (node for statement in function.body for node in ast.walk(statement))
        self._nodes = sorted(
            (node for node in nodes if isinstance(node, ast.expr | ast.stmt)), key=lambda n: (n.lineno, n.col_offset)
        )
        self._kinds: dict[type[ast.AST], list[ast.expr | ast.stmt]] = {}
        self._blocks = {
            statement: id(block)
            for node in ast.walk(function)
            for _, block in ast.iter_fields(node)
            if isinstance(block, list)
            for statement in block
            if isinstance(statement, ast.stmt)
        }

    def contains(self, pattern: ast.AST) -> bool:
        return bool(self._sites(pattern, _Progress()))

    def edits(self, steps: list[Step | Choice], aliases: Mapping[str, str]) -> list[Edit]:
        """The one way in which `steps` apply. Raises Mismatch if there is none, or several."""
        dead_ends: list[_DeadEnd] = []
        solutions = self._solve(steps, _Progress(), aliases, dead_ends)
        if not solutions:
            raise Mismatch(RuleWhy.RULE_MISMATCH(detail=self._diagnose(dead_ends)))
        if len(solutions) > 1:
            disputed = frozenset.union(*solutions) - frozenset.intersection(*solutions)
            lines = ", ".join(map(str, sorted({edit.start[0] for edit in disputed})))
            raise Mismatch(RuleWhy.RULE_AMBIGUOUS(count=len(solutions), lines=lines))
        return sorted(solutions.pop())

    def _solve(
        self, steps: list[Step | Choice], progress: _Progress, aliases: Mapping[str, str], dead_ends: list[_DeadEnd]
    ) -> set[frozenset[Edit]]:
        if not steps:
            return set() if self._intrudes(progress, self._end(self._function), dead_ends) else {progress.edits}
        step, *rest = steps
        if step.opens_paragraph:
            progress = replace(progress, block=None)
        if isinstance(step, Choice):
            tried = (self._solve([*branch, *rest], progress, aliases, dead_ends) for branch in step.branches)
            return next(filter(None, tried), set())
        if not step.needs <= progress.bindings.keys():
            return self._solve(rest, progress, aliases, dead_ends)
        if step.marker == "~":
            return self._solve(rest, replace(progress, barred=(*progress.barred, step)), aliases, dead_ends)

        sites = self._barred(step, progress) if step.marker == "!" else self._sites(step.pattern, progress)
        solutions, choices = set[frozenset[Edit]](), self._choices(step, sites, progress)
        if not choices:
            dead_ends.append((progress.depth, step, sites))
        for choice in choices:
            if step.marker not in "-=" or not self._intrudes(progress, self._start(choice[0][0]), dead_ends):
                solutions |= self._solve(rest, self._advance(progress, step, choice, aliases), aliases, dead_ends)
        return solutions

    def _sites(self, pattern: ast.AST, progress: _Progress) -> list[Site]:
        free = [node for node in self._of_kind(patterns.kind_of(pattern)) if node not in progress.covered]
        self._spend(len(free) + 1)
        return [(node, found) for node in free if (found := patterns.match(pattern, node, progress.bindings))]

    def _spend(self, comparisons: int) -> None:
        self._comparisons += comparisons
        if self._comparisons > limits.MOST_COMPARISONS:
            raise Mismatch(RuleWhy.RULE_TOO_COSTLY(line=self._function.lineno, limit=limits.MOST_COMPARISONS))

    def _of_kind(self, kind: type[ast.AST]) -> list[ast.expr | ast.stmt]:
        if kind not in self._kinds:
            self._kinds[kind] = [node for node in self._nodes if isinstance(node, kind)]
        return self._kinds[kind]

    def _barred(self, step: Step, progress: _Progress) -> list[Site]:
        """What a `!` or `~` line finds. For `x = $_`, that is any assignment to `x` or to an item of it."""
        if (target := patterns.assigned_by(step.pattern)) is None:
            return self._sites(step.pattern, progress)

        def is_written(node: ast.AST) -> bool:
            parent = self._parent[node]
            stored = isinstance(getattr(node, "ctx", None), ast.Store)
            return stored or (isinstance(parent, ast.Subscript) and parent.value is node and is_written(parent))

        return [site for site in self._sites(target, progress) if is_written(site[0])]

    def _intrudes(self, progress: _Progress, until: Position, dead_ends: list[_DeadEnd]) -> bool:
        """Whether a `~` line finds anything since the last match."""
        for step in progress.barred:
            sites = self._barred(step, progress)
            if between := [site for site in sites if progress.end <= self._start(site[0]) < until]:
                dead_ends.append((progress.depth + 1, step, between))
                return True
        return False

    def _choices(self, step: Step, sites: list[Site], progress: _Progress) -> list[list[Site]]:
        """Each set of sites that would satisfy the step."""
        if step.marker == "?":
            return [sites]
        if step.marker == "!":
            return [] if sites else [[]]
        placed = [
            (node, found)
            for node, found in sites
            if self._start(node) >= progress.after and progress.block in (None, self._block(node))
        ]
        if step.count != 1:
            return [sites] if len(sites) == len(placed) and step.allows(len(sites)) else []
        self._spend(len(placed) * len(sites) * (step.marker == "-"))
        return [
            [(node, found)]
            for node, found in placed
            if step.marker == "=" or sum(bool(patterns.match(step.pattern, n, found.bindings)) for n, _ in sites) == 1
        ]

    def _advance(self, progress: _Progress, step: Step, sites: list[Site], aliases: Mapping[str, str]) -> _Progress:
        covered = progress.covered.union(*(found.covered for _, found in sites))
        progress = replace(progress, covered=covered, depth=progress.depth + (step.marker != "!" and bool(sites)))
        if step.marker == "-" or step.new:
            progress = replace(progress, edits=progress.edits | {self.edit(step, site, aliases) for site in sites})
        if step.marker in "-=":
            node, found = sites[0]
            progress = replace(progress, after=self._start(node), end=self._end(node), barred=())
            if step.count == 1:
                progress = replace(progress, bindings=found.bindings, block=self._block(node))
        return progress

    def edit(self, step: Step, site: Site, aliases: Mapping[str, str]) -> Edit:
        node, found = site
        if any(isinstance(ancestor, ast.JoinedStr) for ancestor in self._ancestors(node)):
            raise Mismatch(RuleWhy.RULE_BAD_PLACE(line=node.lineno, detail=f"`{step.text}` is inside an f-string"))
        if isinstance(node, ast.Tuple) and isinstance(self._parent[node], ast.Subscript):
            raise Mismatch(RuleWhy.RULE_BAD_PLACE(line=node.lineno, detail=f"`{step.text}` is a subscript's indices"))
        new = patterns.fill(step.new, found.bindings, self._spell, aliases)
        if isinstance(node, ast.expr):
            written = ast.parse(f"({new}\n)", mode="eval").body
            if patterns.needs_brackets(written, self._parent[node], node):
                new = f"({new})"
        return self.replacement(node, new)

    def replacement(self, node: ast.expr | ast.stmt, new: str) -> Edit:
        return Edit(self._start(node), self._end(node), isinstance(node, ast.stmt), new, node)

    def _ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parent:
            node = self._parent[node]
            yield node

    def _block(self, node: ast.AST) -> int:
        return next(self._blocks[n] for n in (node, *self._ancestors(node)) if isinstance(n, ast.stmt))

    def _position(self, line: int, byte: int) -> Position:
        return line, len(self._lines[line - 1].encode()[:byte].decode(errors="ignore"))

    def _start(self, node: ast.expr | ast.stmt | ast.keyword) -> Position:
        return self._position(node.lineno, node.col_offset)

    def _end(self, node: ast.expr | ast.stmt | ast.keyword) -> Position:
        return self._position(node.end_lineno or 0, node.end_col_offset or 0)

    def _spell(self, node: ast.AST) -> str:
        """The node as upstream wrote it, if that takes one line."""
        if isinstance(node, ast.expr | ast.keyword) and node.lineno == node.end_lineno:
            return self._lines[node.lineno - 1][self._start(node)[1] : self._end(node)[1]]
        return ast.unparse(node)

    def _diagnose(self, dead_ends: list[_DeadEnd]) -> str:
        """Where matching got furthest. Another variant's form may get there by luck, so a nearer miss is named too."""
        furthest, step, sites = max(dead_ends, key=lambda dead_end: dead_end[0])
        missing = {other.text: other for depth, other, found in dead_ends if depth >= furthest - 1 and not found}
        nearest = step if sites or len(missing) == 1 else max(missing.values(), key=lambda s: self._closest(s)[0])
        other = "" if nearest.text == step.text else f"; or else {self._explain(nearest, [])}"
        return self._explain(step, sites) + other

    def _closest(self, step: Step) -> tuple[float, str]:
        """How like the step the likest code is, from 0 to 1, and where and what it is."""
        text = step.text.replace("$", "")
        alike = {ast.unparse(n): n for n in self._of_kind(patterns.kind_of(step.pattern))}
        for code in difflib.get_close_matches(text, alike, n=1, cutoff=0.5):
            return difflib.SequenceMatcher(None, code, text).ratio(), f"line {alike[code].lineno}: `{code}`"
        return 0.0, ""

    def _explain(self, step: Step, sites: list[Site]) -> str:
        if step.marker in "!~":
            line, where = sites[0][0].lineno, " at that point" * (step.marker == "~")
            return f"no other `{step.text}`{where}, but line {line} has `{self._lines[line - 1].strip()}`"
        times = {None: "at least once", 1: "once"}.get(step.count, f"{step.count} times")
        expected = f"`{step.text}` {times}"
        if step.allows(len(sites)):
            return f"{expected}, but found it out of order or in another block, at line {sites[0][0].lineno}"
        if sites:
            return f"{expected}, but found {len(sites)}, at line {', '.join(str(node.lineno) for node, _ in sites)}"
        if not (closest := self._closest(step)[1]):
            return f"{expected} in the function at line {self._function.lineno}, but found nothing like it"
        return f"{expected}, but the closest is {closest}"
