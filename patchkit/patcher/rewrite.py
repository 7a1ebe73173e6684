"""Source and rules in, new source and verdicts out. Pure: `diff`, `check` and the import hook all call this.

A *unit* is one feature of one module: its rules there, and its helpers' rules elsewhere. It applies whole or not at
all.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from patchkit.patcher.builder import Built, Change, ParsedModule, build
from patchkit.patcher.errors import Mismatch
from patchkit.patcher.matcher import FunctionMatcher, find_function
from patchkit.patcher.registry import EraRule, Resolved, Rule, Sweep, rules_for
from patchkit.patcher.sources import SourceFile, no_compiler_warnings
from patchkit.patcher.steps import parse_patch, parse_pattern
from patchkit.patcher.sweeps import Sweeper

Status = Literal["applied", "not-needed", "declined"]
_OUT_OF_STACK = "rewriting it reached Python's recursion limit"


class Obstacle(NamedTuple):
    """Why a module cannot change."""

    reason: str
    sweeps_yield: bool = False  # with no warning, as they should to another kernel library


class Verdict(NamedTuple):
    rule: str
    status: Status
    reason: str = ""


@dataclass(frozen=True)
class Rewrite:
    """The result for one module. `built` is None if it stays as it is."""

    verdicts: list[Verdict]
    built: Built | None = None


def linked_rules(rules: Collection[Rule], module: str) -> list[Rule]:
    """The rules that must be decided together with those of `module`, because helpers link their modules."""
    modules, linked, rules = {module}, list[Rule](), rules_for(rules, module)
    while len(found := [rule for rule in rules if modules & {rule.module, *rule.owners}]) > len(linked):
        linked = found
        modules.update(name for rule in linked for name in (rule.module, *rule.owners))
    return linked


def rewrite(
    rules: list[Resolved], files: Mapping[str, SourceFile | None], blocked: Mapping[str, Obstacle] | None = None
) -> dict[str, Rewrite]:
    """Decide `rules` on `files`, which is keyed by module. So is `blocked`, for those that cannot change."""
    decision = _Decision(files, blocked or {})
    with no_compiler_warnings():
        for resolved in rules:
            decision.match(resolved)
        for unit in _units(resolved.rule for resolved in rules):
            decision.settle(unit)
    return {
        module: Rewrite(
            [decision.verdicts[r.rule.name] for r in rules if r.rule.module == module], decision.built.get(module)
        )
        for module in files
    }


def is_repeatable(result: Mapping[str, Rewrite]) -> bool:
    """False if it depends on how deep the caller's stack was."""
    return not any(verdict.reason.endswith(_OUT_OF_STACK) for each in result.values() for verdict in each.verdicts)


class _Decision:
    def __init__(self, files: Mapping[str, SourceFile | None], blocked: Mapping[str, Obstacle]) -> None:
        self.verdicts: dict[str, Verdict] = {}
        self.built: dict[str, Built] = {}
        self._files, self._blocked = files, blocked
        self._parsed: dict[str, ParsedModule] = {}
        self._unreadable: dict[str, str] = {}
        self._sweepers: dict[str, Sweeper] = {}
        self._changes: dict[str, list[Change]] = {}  # by rule, for those that matched
        self._accepted: dict[str, Rule] = {}

    def match(self, resolved: Resolved) -> None:
        """Match one rule, by itself."""
        rule = resolved.rule
        try:
            parsed = self._parse(rule.module)
            result = self._sweep(resolved, parsed) if isinstance(rule, Sweep) else _match(resolved, parsed)
            if isinstance(result, str):
                self.verdicts[rule.name] = Verdict(rule.name, "not-needed", result)
            elif _edits(result) and rule.module in self._blocked:
                raise Mismatch(self._blocked[rule.module].reason)
            else:
                self._changes[rule.name] = result
        except Mismatch as mismatch:
            self.verdicts[rule.name] = Verdict(rule.name, "declined", self._located(rule.module, mismatch))
        except RecursionError:
            self.verdicts[rule.name] = Verdict(rule.name, "declined", self._located(rule.module, _OUT_OF_STACK))

    def _parse(self, module: str) -> ParsedModule | None:
        """Once, whether or not it succeeds."""
        file = self._files[module]
        if file is None and module in self._blocked:  # it is loaded, but not from a file that we can read
            raise Mismatch(self._blocked[module].reason)
        if file is not None and module not in self._parsed and module not in self._unreadable:
            try:
                self._parsed[module] = ParsedModule(file)
            except Mismatch as mismatch:
                self._unreadable[module] = str(mismatch)
        if module in self._unreadable:
            raise Mismatch(self._unreadable[module])
        return self._parsed.get(module)

    def _sweep(self, resolved: Resolved, parsed: ParsedModule | None) -> list[Change] | str:
        module = resolved.rule.module
        if parsed is None:
            return "there is no such module"
        if module in self._blocked and self._blocked[module].sweeps_yield:
            return self._blocked[module].reason
        if module not in self._sweepers:
            self._sweepers[module] = Sweeper(parsed)
        return self._sweepers[module].changes(resolved) or "no function has one of the forms that it accelerates"

    def settle(self, unit: list[Rule]) -> None:
        """Accept all of a unit's matched rules, or decline them. A helper stays if any of its units is accepted."""
        matched = {rule.name: rule for rule in unit if rule.name in self._changes}
        failed = [r.name for r in unit if r.name not in matched and self.verdicts[r.name].status == "declined"]
        try:
            if failed:
                raise Mismatch(f"it only applies together with {', '.join(failed)}")
            edited = dict.fromkeys(rule.module for rule in matched.values() if _edits(self._changes[rule.name]))
            self.built |= {module: self._build(module, self._accepted | matched) for module in edited}
        except Mismatch as mismatch:
            self.verdicts |= {n: Verdict(n, "declined", str(mismatch)) for n in matched if n not in self._accepted}
        else:
            self._accepted |= matched
            self.verdicts |= {name: Verdict(name, "applied") for name in matched}

    def _build(self, module: str, rules: Mapping[str, Rule]) -> Built:
        changes = [change for name, rule in rules.items() if rule.module == module for change in self._changes[name]]
        try:
            return build(self._parsed[module], [change for change in changes if change.edits])
        except Mismatch as mismatch:
            raise Mismatch(self._located(module, mismatch)) from None
        except RecursionError:
            raise Mismatch(self._located(module, _OUT_OF_STACK)) from None

    def _located(self, module: str, mismatch: Mismatch | str) -> str:
        file = self._files[module]
        return f"{module if file is None else file.path}: {mismatch}"


def _edits(changes: list[Change]) -> bool:
    return any(change.edits for change in changes)


def _units(rules: Iterable[Rule]) -> Iterable[list[Rule]]:
    units: dict[tuple[str, str], list[Rule]] = {}
    for rule in rules:
        for owner in rule.owners:
            units.setdefault((rule.feature, owner), []).append(rule)
    return units.values()


def _match(resolved: Resolved, module: ParsedModule | None) -> list[Change] | str:
    """The rule's change, or the reason why it is not needed. Raises Mismatch if it is needed and does not fit."""
    rule = resolved.rule
    if isinstance(rule, EraRule) and (reason := _out_of_era(rule, module)):
        return reason
    found = [(name, function) for name in rule.functions if module and (function := find_function(module.tree, name))]
    if module is None or not found:
        absent = "there is no such module" if module is None else f"there is no single function `{rule.function}`"
        if rule.when is None:
            raise Mismatch(absent)
        return absent
    name, matcher = found[0][0], FunctionMatcher(found[0][1], module.lines)
    if rule.when is not None and not matcher.contains(parse_pattern(rule.when)):
        return f"the function has no `{rule.when}`"
    if rule.unless is not None and matcher.contains(parse_pattern(rule.unless)):
        return f"the function has `{rule.unless}`"
    return [Change(name, matcher.edits(parse_patch(rule.patch), resolved.aliases), resolved.preamble)]


def _out_of_era(rule: EraRule, module: ParsedModule | None) -> str | None:
    if module is None:
        return "there is no such module" if rule.homes else None
    unmet = (sign for sign in rule.signs if (module.count(parse_pattern(sign.pattern)) >= sign.times) != sign.present)
    return next((sign.otherwise for sign in unmet), None)
