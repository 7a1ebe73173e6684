"""Source and rules in, new source and verdicts out. Pure: `diff`, `check` and the import hook all call this.

A *unit* is one feature of one module: its rules there, and its helpers' rules elsewhere. It applies whole or not at
all.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from patchkit.patcher.builder import Built, Change, ParsedModule, build
from patchkit.patcher.matcher import FunctionMatcher, find_function
from patchkit.patcher.reasons import Reason
from patchkit.patcher.registry import Resolved, Rule, Sweep, VariantRule, rules_for
from patchkit.patcher.rule_reasons import Mismatch, RuleWhy
from patchkit.patcher.sources import SourceFile, no_compiler_warnings
from patchkit.patcher.steps import parse_patch, parse_pattern
from patchkit.patcher.sweeps import Sweeper

Status = Literal["applied", "not-needed", "declined"]


class Verdict(NamedTuple):
    rule: str
    status: Status
    code: str = ""
    reason: str = ""
    remedy: str = ""

    @classmethod
    def of(cls, rule: str, status: Status, reason: Reason) -> "Verdict":
        return cls(rule, status, reason.code, reason.text, reason.remedy)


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
    rules: list[Resolved], files: Mapping[str, SourceFile | None], blocked: Mapping[str, Reason] | None = None
) -> dict[str, Rewrite]:
    """Decide `rules` on `files`, which is keyed by module. So is `blocked`, for those that cannot change."""
    decision = _Decision(files, blocked or {})
    units: dict[tuple[str, str], list[Rule]] = {}
    with no_compiler_warnings():
        for resolved in rules:
            decision.match(resolved)
            for owner in resolved.rule.owners:
                units.setdefault((resolved.rule.feature, owner), []).append(resolved.rule)
        for unit in units.values():
            decision.settle(unit)
    return {
        module: Rewrite(
            [decision.verdicts[r.rule.name] for r in rules if r.rule.module == module], decision.built.get(module)
        )
        for module in files
    }


def is_repeatable(result: Mapping[str, Rewrite]) -> bool:
    """False if it depends on how deep the caller's stack was."""
    return not any(v.code == RuleWhy.RULE_RECURSION.code for each in result.values() for v in each.verdicts)


class _Decision:
    def __init__(self, files: Mapping[str, SourceFile | None], blocked: Mapping[str, Reason]) -> None:
        self.verdicts: dict[str, Verdict] = {}
        self.built: dict[str, Built] = {}
        self._files, self._blocked = files, blocked
        self._parsed: dict[str, ParsedModule] = {}
        self._unreadable: dict[str, Reason] = {}
        self._sweepers: dict[str, Sweeper] = {}
        self._changes: dict[str, list[Change]] = {}  # by rule, for those that matched
        self._accepted: dict[str, Rule] = {}

    def match(self, resolved: Resolved) -> None:
        """Match one rule, by itself."""
        rule = resolved.rule
        try:
            with self._naming(rule.module):
                parsed = self._parse(rule.module)
                result = self._sweep(resolved, parsed) if isinstance(rule, Sweep) else _match(resolved, parsed)
                if isinstance(result, Reason):
                    self.verdicts[rule.name] = Verdict.of(rule.name, "not-needed", result)
                elif _edits(result) and rule.module in self._blocked:
                    raise Mismatch(self._blocked[rule.module])
                else:
                    self._changes[rule.name] = result
        except Mismatch as mismatch:
            self.verdicts[rule.name] = Verdict.of(rule.name, "declined", mismatch.reason)

    def _parse(self, module: str) -> ParsedModule | None:
        """Once, whether or not it succeeds."""
        file = self._files[module]
        if file is None and module in self._blocked:  # it is loaded, but not from a file that we can read
            raise Mismatch(self._blocked[module])
        if file is not None and module not in self._parsed and module not in self._unreadable:
            try:
                self._parsed[module] = ParsedModule(file)
            except Mismatch as mismatch:
                self._unreadable[module] = mismatch.reason
        if module in self._unreadable:
            raise Mismatch(self._unreadable[module])
        return self._parsed.get(module)

    def _sweep(self, resolved: Resolved, parsed: ParsedModule | None) -> list[Change] | Reason:
        module = resolved.rule.module
        if parsed is None:
            return RuleWhy.MODULE_ABSENT()
        if (obstacle := self._blocked.get(module)) and obstacle.code == RuleWhy.MODULE_CHANGED.code:
            return obstacle  # sweeps yield to another kernel library, with no warning
        if module not in self._sweepers:
            self._sweepers[module] = Sweeper(parsed)
        return self._sweepers[module].changes(resolved) or RuleWhy.RULE_NO_FORM()

    def settle(self, unit: list[Rule]) -> None:
        """Accept all of a unit's matched rules, or decline them. A helper stays if any of its units is accepted."""
        matched = {rule.name: rule for rule in unit if rule.name in self._changes}
        failed = [r.name for r in unit if r.name not in matched and self.verdicts[r.name].status == "declined"]
        try:
            if failed:
                raise Mismatch(RuleWhy.RULE_LINKED(rules=", ".join(failed)))
            edited = dict.fromkeys(rule.module for rule in matched.values() if _edits(self._changes[rule.name]))
            self.built |= {module: self._build(module, self._accepted | matched) for module in edited}
        except Mismatch as mismatch:
            self.verdicts |= {n: Verdict.of(n, "declined", mismatch.reason) for n in matched if n not in self._accepted}
        else:
            self._accepted |= matched
            self.verdicts |= {name: Verdict(name, "applied") for name in matched}

    def _build(self, module: str, rules: Mapping[str, Rule]) -> Built:
        changes = [change for name, rule in rules.items() if rule.module == module for change in self._changes[name]]
        with self._naming(module):
            return build(self._parsed[module], [change for change in changes if change.edits])

    @contextlib.contextmanager
    def _naming(self, module: str) -> Iterator[None]:
        """Put the file's name before the reason of a Mismatch. Running out of stack is one too."""
        try:
            yield
        except (Mismatch, RecursionError) as error:
            reason = error.reason if isinstance(error, Mismatch) else RuleWhy.RULE_RECURSION()
            file = self._files[module]
            raise Mismatch(replace(reason, text=f"{file.path if file else module}: {reason.text}")) from None


def _edits(changes: list[Change]) -> bool:
    return any(change.edits for change in changes)


def _match(resolved: Resolved, module: ParsedModule | None) -> list[Change] | Reason:
    """The rule's change, or the reason why it is not needed. Raises Mismatch if it is needed and does not fit."""
    rule = resolved.rule
    if isinstance(rule, VariantRule):
        if module is None and rule.homes:
            return RuleWhy.MODULE_ABSENT()
        for sign in rule.signs:
            if module and (module.count(parse_pattern(sign.pattern)) >= sign.times) != sign.present:
                return RuleWhy.RULE_OTHER_VARIANT(detail=sign.otherwise)
    found = [(name, function) for name in rule.functions if module and (function := find_function(module.tree, name))]
    if module is None or not found:
        absent = RuleWhy.MODULE_ABSENT() if module is None else RuleWhy.RULE_NO_FUNCTION(function=rule.function)
        if rule.when is None:
            raise Mismatch(absent)
        return absent
    name, matcher = found[0][0], FunctionMatcher(found[0][1], module.lines)
    if rule.when is not None and not matcher.contains(parse_pattern(rule.when)):
        return RuleWhy.RULE_WHEN_UNMET(pattern=rule.when)
    if rule.unless is not None and matcher.contains(parse_pattern(rule.unless)):
        return RuleWhy.RULE_UNLESS_MET(pattern=rule.unless)
    return [Change(name, matcher.edits(parse_patch(rule.patch), resolved.aliases), resolved.preamble)]
