"""The patcher's state in this process: which features are on, and which code each module runs."""

import fnmatch
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType

from patchkit.patcher import graft
from patchkit.patcher.building import Built
from patchkit.patcher.cache import Cache, compiled
from patchkit.patcher.errors import Mismatch
from patchkit.patcher.hook import Finder, Substitute, has_plain_source
from patchkit.patcher.registry import Registry, Rule, Sweep, resolve, rules_for
from patchkit.patcher.report import Journal, Report, RuleOutcome
from patchkit.patcher.rewrite import Verdict, linked_rules
from patchkit.patcher.sources import SourceTree, package_of


@dataclass(frozen=True)
class _Plan:
    """What one module should run, or runs."""

    tree: SourceTree
    verdicts: list[tuple[Rule, Verdict]]
    built: Built | None = None
    substitute: Substitute | None = None

    def outcomes(self, only_declined: bool = False) -> list[RuleOutcome]:
        verdicts = [pair for pair in self.verdicts if pair[1].status == "declined" or not only_declined]
        version = self.tree.version(package_of(verdicts[0][0].module)) if verdicts else ""
        return [RuleOutcome.of(rule, verdict, version) for rule, verdict in verdicts]


class Session:
    def __init__(self, registry: Registry, journal: Journal) -> None:
        self._registry, self._journal = registry, journal
        self._is_on: Callable[[str], bool] = lambda feature: False
        self._cache = Cache()
        self._finder = Finder(lambda module: any(rule.targets(module) for rule in self._rules()), self._on_import)
        self._running: dict[str, _Plan] = {}
        self._blocked: dict[str, str] = {}

    def activate(self, is_on: Callable[[str], bool], cache: Cache, strict: bool) -> None:
        """Bring loaded modules, and those imported from now on, into line with the features that are on."""
        self._is_on, self._cache, self._journal.strict = is_on, cache, strict
        self._finder.install()
        if strict:
            for module in dict.fromkeys(rule.module for rule in self._rules() if not isinstance(rule, Sweep)):
                if tree := SourceTree.installed(package_of(module)):
                    self._complain(self._plan(module, tree))
        self._update_loaded()

    def report(self) -> Report:
        outcomes = [o for name, plan in self._running.items() if name in sys.modules for o in plan.outcomes()]
        seen = {(outcome.rule, outcome.module) for outcome in outcomes}
        reason = "the module was loaded past patchkit's hook, or before this rule; call patch_all() again"
        for name in self._loaded_targets():
            missed = [r for r in rules_for(self._rules(), name) if r.module == name and (r.name, name) not in seen]
            if spec := _loaded_spec(name):
                outcomes += _Plan(_tree(spec), [(r, Verdict(r.name, "declined", reason)) for r in missed]).outcomes()
        return Report(tuple(outcomes), self._journal.paths(), dict(self._journal.tokens))

    def _rules(self) -> list[Rule]:
        return [rule for rule in self._registry.rules if self._is_on(rule.feature)]

    def _loaded_targets(self) -> list[str]:
        globs = dict.fromkeys(rule.module for rule in self._rules())
        return [name for glob in globs for name in fnmatch.filter(list(sys.modules), glob)]

    def _plan(self, module: str, tree: SourceTree) -> _Plan:
        rules = {rule.name: rule for rule in linked_rules(self._rules(), module)}
        files = {name: tree.read(name) for name in dict.fromkeys(rule.module for rule in rules.values())}
        if module not in files:
            return _Plan(tree, [])
        blocked = {name: reason for name, reason in self._blocked.items() if name in files}
        rewrites, folder = self._cache.rewrite([resolve(self._registry, r) for r in rules.values()], files, blocked)
        built, file, substitute = rewrites[module].built, files[module], None
        if built and file:
            code = functools.partial(compiled, built.content, folder, file.path)
            substitute = Substitute(built.content, str(folder / file.path), code)
        return _Plan(tree, [(rules[verdict.rule], verdict) for verdict in rewrites[module].verdicts], built, substitute)

    def _complain(self, plan: _Plan) -> None:
        if declined := plan.outcomes(only_declined=True):
            self._journal.complain("; ".join(outcome.complaint() for outcome in declined))

    def _on_import(self, spec: ModuleSpec) -> Substitute | None:
        self._running.pop(spec.name, None)
        self._blocked.pop(spec.name, None)
        if not has_plain_source(spec):
            self._blocked[spec.name] = _foreign(spec)
            self._update_loaded(but=spec.name)  # its helpers, or the modules that it helps, go back to stock
        plan = self._plan(spec.name, _tree(spec))
        self._complain(plan)
        self._running[spec.name] = plan
        return plan.substitute

    def _update_loaded(self, but: str | None = None) -> None:
        names = dict.fromkeys([*self._loaded_targets(), *self._running])
        specs = [spec for name in names if name != but and (spec := _loaded_spec(name))]
        grafts = []
        for spec in specs:
            old, new = self._running.get(spec.name, _Plan(_tree(spec), [])), self._plan(spec.name, _tree(spec))
            try:
                grafts.append((spec, new, self._live_functions(spec, old, new)))
            except Mismatch as mismatch:
                if spec.name not in self._blocked:
                    self._blocked[spec.name] = str(mismatch)
                    return self._update_loaded(but)  # nothing has changed yet, and every plan may differ now
                grafts.append((spec, new, {}))
        for _, new, _ in grafts:
            self._complain(new)
        for spec, new, functions in grafts:
            if functions:
                preamble = new.built.preamble if new.built else ""
                graft.graft(sys.modules[spec.name], functions, _code(spec, new), preamble)
            self._running[spec.name] = new
        return None

    def _live_functions(self, spec: ModuleSpec, old: _Plan, new: _Plan) -> graft.Functions:
        """The functions whose code must change to take a module from `old` to `new`."""
        if old.built == new.built:
            return {}
        if not has_plain_source(spec):
            raise Mismatch(_foreign(spec))
        names = [name for plan in (old, new) if plan.built for name in plan.built.functions]
        return graft.live_functions(sys.modules[spec.name], _code(spec, old), names)


def _loaded_spec(module: str) -> ModuleSpec | None:
    spec: ModuleSpec | None = getattr(sys.modules.get(module), "__spec__", None)
    return spec if spec is not None and spec.origin else None


def _tree(spec: ModuleSpec) -> SourceTree:
    return SourceTree.around(spec.name, str(spec.origin))


def _code(spec: ModuleSpec, plan: _Plan) -> CodeType:
    if plan.substitute is not None:
        return plan.substitute.compile()
    code = SourceFileLoader(spec.name, str(spec.origin)).get_code(spec.name)
    assert code is not None
    return code


def _foreign(spec: ModuleSpec) -> str:
    return f"it is loaded by {type(spec.loader).__module__}.{type(spec.loader).__name__}, not from a plain source file"
