"""The patcher's state in this process: which features are on, and which code each module runs."""

import contextlib
import fnmatch
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType

from patchkit.patcher import graft
from patchkit.patcher.builder import Built
from patchkit.patcher.cache import Cache
from patchkit.patcher.hook import Finder, SubstituteLoader, foreign_loader, is_running, loaded_spec
from patchkit.patcher.reasons import Reason
from patchkit.patcher.registry import Registry, Rule, Sweep, resolve, rules_for
from patchkit.patcher.report import Journal, Report, RuleOutcome, rule_loss
from patchkit.patcher.rewrite import Verdict, linked_rules
from patchkit.patcher.rule_reasons import RuleWhy
from patchkit.patcher.source_lines import Substitute
from patchkit.patcher.sources import SourceFile, SourceTree, no_compiler_warnings, package_of
from patchkit.patcher.watch import Watch
from patchkit.patcher.wording import explained, savings


@dataclass(frozen=True)
class _Plan:
    """What one module should run, or runs."""

    tree: SourceTree
    verdicts: list[tuple[Rule, Verdict]]
    file: SourceFile | None = None
    built: Built | None = None
    substitute: Substitute | None = None

    def outcomes(self, only_declined: bool = False) -> list[RuleOutcome]:
        verdicts = [pair for pair in self.verdicts if pair[1].status == "declined" or not only_declined]
        version = self.tree.version(package_of(verdicts[0][0].module)) if verdicts else ""
        return [RuleOutcome.of(rule, verdict, version) for rule, verdict in verdicts]


@dataclass
class _Module:
    """One loading of a module. A reload has another spec."""

    spec: ModuleSpec
    plan: _Plan
    obstacle: Reason | None  # in the way that it was loaded


class Session:
    def __init__(self, registry: Registry, journal: Journal) -> None:
        self._registry, self._journal = registry, journal
        self._is_on: Callable[[str], bool] = lambda feature: False
        self._cache = Cache(None)
        self._finder, self._watch = Finder(self), Watch(self._is_stray, self._tell_of_stray)
        self._modules: dict[str, _Module] = {}
        self._found: dict[str, ModuleSpec] = {}
        self._loading: set[str] = set()
        self._blocked: dict[str, Reason] = {}

    def activate(self, is_on: Callable[[str], bool], cache: Cache, strict: bool) -> None:
        """Bring loaded modules, and those imported from now on, into line with the features that are on.

        If it raises, the call before it still holds.
        """
        in_force = self._is_on, self._cache, self._journal.strict, self._blocked
        self._is_on, self._cache, self._journal.strict, self._blocked = is_on, cache, strict, {}
        self._finder.install()
        self._watch.aim(())
        try:
            if strict:
                for module in dict.fromkeys(rule.module for rule in self._rules() if not isinstance(rule, Sweep)):
                    if tree := SourceTree.installed(package_of(module)):
                        self._complain(self._plan(module, tree))
            self._update_loaded()
            in_force = self._is_on, self._cache, self._journal.strict, self._blocked
        finally:
            self._is_on, self._cache, self._journal.strict, self._blocked = in_force
            self._watch.aim(self._globs())

    def report(self) -> Report:
        known = [module for name in list(self._modules) if (module := self._known(loaded_spec(name)))]
        outcomes = [outcome for module in known for outcome in module.plan.outcomes()]
        seen = {(outcome.rule, outcome.module) for outcome in outcomes}
        why = RuleWhy.MODULE_PAST_HOOK()
        for name in self._loaded_targets():
            missed = [r for r in rules_for(self._rules(), name) if r.module == name and (r.name, name) not in seen]
            if spec := loaded_spec(name):
                outcomes += _Plan(_tree(spec), [(r, Verdict.of(r.name, "declined", why)) for r in missed]).outcomes()
        journal = self._journal
        return Report(tuple(outcomes), journal.paths(), dict(journal.tokens), journal.swapped(), dict(journal.seconds))

    # What the hook and the watch call.

    def wants(self, module: str) -> bool:
        self._watch.glance()
        return any(rule.targets(module) and self._is_on(rule.feature) for rule in self._registry.rules)

    def found(self, spec: ModuleSpec) -> None:
        self._found[spec.name] = spec
        if foreign_loader(spec):  # we shall not hear of it again
            self._begin(spec, _obstacle(spec))
            self._update_loaded(but=spec.name)  # its helpers, or the modules that it helps, go back to stock

    @contextlib.contextmanager
    def loading(self, spec: ModuleSpec) -> Iterator[Substitute | None]:
        before = self._is_on, dict(self._blocked)
        self._loading.add(spec.name)
        try:
            yield self._begin(spec, _misplaced(spec)).substitute
        finally:
            self._loading.discard(spec.name)
        # While it ran, it may have imported a helper that cannot be patched.
        if before != (self._is_on, self._blocked) or self._watch.strays(self._loaded_targets()):
            self._update_loaded()

    def _is_stray(self, spec: ModuleSpec) -> bool:
        return not self._known(spec) and not self._is_on_its_way(spec)

    def _tell_of_stray(self, spec: ModuleSpec) -> None:
        loader = foreign_loader(spec)
        why = RuleWhy.MODULE_LOADER(loader=loader) if loader else RuleWhy.MODULE_PAST_HOOK()
        lost = savings(rule.feature for rule in self._rules() if rule.targets(spec.name))
        message = explained(f"{spec.name} was loaded past patchkit's hook, so it runs without {lost}", why)
        self._journal.warn(message)  # even if strict: the error comes out of some other import, which may be optional
        self._journal.complain(message)

    # Which code each module should run.

    def _rules(self) -> list[Rule]:
        return [rule for rule in self._registry.rules if self._is_on(rule.feature)]

    def _globs(self) -> list[str]:
        return list(dict.fromkeys(rule.module for rule in self._rules()))

    def _loaded_targets(self) -> list[str]:
        names = [name for name in list(sys.modules) if isinstance(name, str)]
        matches = (fnmatch.filter(names, glob) if "*" in glob else [glob] for glob in self._globs())
        return [name for found in matches for name in found if name in sys.modules]

    def _known(self, spec: ModuleSpec | None) -> _Module | None:
        module = self._modules.get(spec.name) if spec else None
        return module if module and module.spec is spec else None

    def _is_on_its_way(self, spec: ModuleSpec) -> bool:
        """Whether our loader is running it, or may yet: a lazy loader or another hook can wrap ours."""
        is_ours = isinstance(spec.loader, SubstituteLoader) or (self._found.get(spec.name) is spec and is_running(spec))
        return spec.name in self._loading or (is_ours and not self._known(spec))

    def _plan(self, module: str, tree: SourceTree) -> _Plan:
        rules = {rule.name: rule for rule in linked_rules(self._rules(), module)}
        files = {name: self._source(name, tree) for name in dict.fromkeys(rule.module for rule in rules.values())}
        if module not in files:
            return _Plan(tree, [], self._source(module, tree))
        blocked = {name: self._blocked[name] for name in files if name in self._blocked}
        rewrites, entry = self._cache.rewrite([resolve(self._registry, r) for r in rules.values()], files, blocked)
        built, file, substitute = rewrites[module].built, files[module], None
        if built and file:
            code = functools.partial(entry.compiled, built.content, file.path)
            substitute = Substitute(built.content, str(entry.folder / file.path), code, entry.on_disk)
        verdicts = [(rules[verdict.rule], verdict) for verdict in rewrites[module].verdicts]
        return _Plan(tree, verdicts, file, built, substitute)

    def _source(self, module: str, tree: SourceTree) -> SourceFile | None:
        """For a loaded module, what it was loaded from: the package may have been upgraded since."""
        known = self._known(loaded_spec(module))
        return known.plan.file if known and known.plan.file else tree.read(module)

    def _complain(self, plan: _Plan) -> None:
        if declined := plan.outcomes(only_declined=True):
            self._journal.complain(rule_loss(declined))

    def _begin(self, spec: ModuleSpec, obstacle: Reason | None) -> _Plan:
        """For a module that is about to run from its first line."""
        self._blocked.pop(spec.name, None)
        if obstacle:
            self._blocked[spec.name] = obstacle
        plan = self._plan(spec.name, _tree(spec))
        self._complain(plan)
        self._modules[spec.name] = _Module(spec, plan, obstacle)
        return plan

    # Bringing loaded modules into line.

    def _update_loaded(self, but: str | None = None) -> None:
        names = dict.fromkeys([*self._loaded_targets(), *self._modules])
        specs = [spec for name in names if name != but and (spec := loaded_spec(name))]
        modules = [
            self._known(spec) or _Module(spec, _Plan(_tree(spec), []), _obstacle(spec))
            for spec in specs
            if not self._is_on_its_way(spec)
        ]
        self._blocked |= {module.spec.name: module.obstacle for module in modules if module.obstacle}
        changes = []
        for module in modules:
            name, plan = module.spec.name, self._plan(module.spec.name, _tree(module.spec))
            functions, missing = _live_functions(module, plan)
            if missing and name not in self._blocked:
                why = RuleWhy.MODULE_IMPORTING if is_running(module.spec) else RuleWhy.MODULE_CHANGED
                self._blocked[name] = why(function=missing[0])
                return self._update_loaded(but)  # nothing has changed yet, and every plan may differ now
            changes.append((module, plan, functions))  # if it is blocked, those that we can reach go back to stock
        for _, plan, _ in changes:
            self._complain(plan)
        grafts = [(m.spec, plan, _code(m.spec, plan), functions) for m, plan, functions in changes if functions]
        for spec, plan, code, _ in grafts:  # all of them first, since a source string can raise
            graft.define(sys.modules[spec.name], plan.built.preamble if plan.built else "", code)
        for spec, plan, code, functions in grafts:
            graft.graft(functions, code)
            self._show(spec, plan, code)
        for module, plan, _ in changes:
            module.plan, self._modules[module.spec.name] = plan, module
        return None

    def _show(self, spec: ModuleSpec, plan: _Plan, code: CodeType) -> None:
        """Make a grafted module look as it would if it had been loaded so."""
        module, loader = sys.modules[spec.name], SubstituteLoader(spec, self)
        loader.serve(module, plan.substitute)
        if not foreign_loader(spec):  # `linecache` asks the loader if it has been cleared and the file has gone
            spec.loader = module.__loader__ = loader
        if sys.version_info >= (3, 13):
            is_shown = module.__file__ == code.co_filename
            graft.renumber_classes(module, code if is_shown else _code(spec, _Plan(plan.tree, [], plan.file)))


def _tree(spec: ModuleSpec) -> SourceTree:
    return SourceTree.around(spec.name, str(spec.origin))


def _code(spec: ModuleSpec, plan: _Plan) -> CodeType:
    if plan.substitute is not None:
        return plan.substitute.code()
    if plan.file is not None and plan.file != plan.tree.read(spec.name):
        with no_compiler_warnings():
            return compile(plan.file.content, str(spec.origin), "exec", dont_inherit=True)
    code = SourceFileLoader(spec.name, str(spec.origin)).get_code(spec.name)
    assert code is not None
    return code


def _live_functions(module: _Module, new: _Plan) -> tuple[graft.Functions, list[str]]:
    """The functions whose code must change for the module to run `new`, and the names of those that cannot be found."""
    if module.plan.built == new.built:
        return {}, []
    names = [name for plan in (module.plan, new) if plan.built for name in plan.built.functions]
    functions = graft.live_functions(sys.modules[module.spec.name], _code(module.spec, module.plan), names)
    return functions, [name for name in names if name not in functions]


def _obstacle(spec: ModuleSpec) -> Reason | None:
    return RuleWhy.MODULE_LOADER(loader=loader) if (loader := foreign_loader(spec)) else _misplaced(spec)


def _misplaced(spec: ModuleSpec) -> Reason | None:
    return None if _tree(spec).holds(spec.name, str(spec.origin)) else RuleWhy.MODULE_MISPLACED(path=spec.origin)
