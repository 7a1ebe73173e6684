"""Rules, and the functions and source strings that they put into other people's code."""

import fnmatch
import functools
import pkgutil
import textwrap
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from patchkit.patcher.sources import package_of
from patchkit.patcher.steps import parse_patch, parse_pattern


@dataclass(frozen=True, kw_only=True)
class Rule:
    """One change to one function.

    Attributes:
        name: Appears in reports, and is the registry's key for `patch`.
        feature: What `only=` and `skip=` call it. A feature's rules apply to a module together or not at all.
        module: The module's full name.
        function: The function's or method's name inside it, such as `Trainer.compute_loss`.
        patch: The old code, with metavariables, and the new.
        uses: The registry entries that the new code needs.
        when: A pattern. Unless the function exists and contains it, the rule is not needed.
        unless: A pattern. If the function contains it, the rule is not needed.
        helper_of: The modules, in the same package, that this rule stands or falls with, if not its own.
        matches: Functions, as source, to which the rule must apply.
        near_misses: Functions to which it must not.
    """

    name: str
    feature: str
    module: str
    function: str
    patch: str
    uses: tuple[str, ...] = ()
    when: str | None = None
    unless: str | None = None
    helper_of: tuple[str, ...] = ()
    matches: tuple[str, ...] = ()
    near_misses: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        try:
            for field in "uses", "helper_of", "matches", "near_misses":
                if isinstance(getattr(self, field), str):
                    raise ValueError(f"{field} must be a tuple of strings, not one string")
            if any(package_of(owner) != package_of(self.module) for owner in self.helper_of):
                raise ValueError(f"helper_of must name modules of the package {package_of(self.module)}")
            parse_patch(self.patch)
            for condition in filter(None, (self.when, self.unless)):
                parse_pattern(condition)
        except ValueError as error:
            raise ValueError(f"rule {self.name!r}: {error}") from None

    @property
    def owners(self) -> tuple[str, ...]:
        return tuple(self.helper_of) or (self.module,)

    @property
    def functions(self) -> tuple[str, ...]:
        """The first of these that exists is the target."""
        return (self.function,)

    @functools.cached_property
    def aimed(self) -> tuple["Rule", ...]:
        """One copy for each module that may hold the function."""
        return (self,)

    def targets(self, module: str) -> bool:
        return module == self.module


class Sign(NamedTuple):
    """Code that a module must have, or must lack, and the reason to give otherwise."""

    pattern: str
    present: bool
    otherwise: str
    times: int = 1  # it is present if it occurs this often


@dataclass(frozen=True, kw_only=True)
class VariantRule(Rule):
    """For code that only some releases have, or that has moved. Where its `signs` hold, it must apply.

    Attributes:
        homes: Every module that holds the function in some release, if there are several. Any may be missing.
        renamed: A name that takes the place of `function` in the releases that define it.
        signs: Looked for in the whole module. Unless all hold, the rule is not needed.
    """

    homes: tuple[str, ...] = ()
    renamed: str | None = None
    signs: tuple[Sign, ...] = ()

    @property
    def functions(self) -> tuple[str, ...]:
        return (self.renamed, self.function) if self.renamed else (self.function,)

    @functools.cached_property
    def aimed(self) -> tuple[Rule, ...]:
        return tuple(replace(self, module=home) for home in self.homes) or (self,)


@dataclass(frozen=True, kw_only=True)
class Sweep(Rule):
    """Changes every function that has one of the forms in `patch`, in every module that `module`, a glob, names.

    A module with none of them does not need it, so a sweep is never declined for want of a match. An early return is
    tried only where the expression `guard` is true.
    """

    function: str = "*"
    guard: str = "True"

    def targets(self, module: str) -> bool:
        return fnmatch.fnmatchcase(module, self.module)


def rules_for(rules: Iterable[Rule], module: str) -> list[Rule]:
    """The rules, with each sweep aimed at `module` alone, or left out if it does not reach it."""
    reaching = (rule for rule in rules if not isinstance(rule, Sweep) or rule.targets(module))
    return [replace(rule, module=module) if isinstance(rule, Sweep) else rule for rule in reaching]


class _Deferred(NamedTuple):
    make: Callable[[], Any]
    is_source: bool


class Registry(MutableMapping[str, Any]):
    """Name -> function or source string.

    Rewritten code looks a function up here on every call. A source string is a rule's patch, under the rule's name,
    or definitions that are copied into each module whose rules use them.
    """

    def __init__(self, module: str, variable: str) -> None:
        """Rewritten code will reach this object by `from {module} import {variable}`."""
        self._module, self._variable = module, variable
        self._entries: dict[str, Callable[..., Any] | str | _Deferred] = {}
        self._rules: dict[str, Rule] = {}

    def add_rule(self, rule: Rule) -> None:
        """Register a rule, replacing any of the same name. What it `uses` must be registered first."""
        if rule.name in self._entries and rule.name not in self._rules:
            raise ValueError(f"rule {rule.name!r}: a replacement already has that name")
        for name in rule.uses:
            if name not in self._entries or name in self._rules:
                raise ValueError(f"rule {rule.name!r} uses {name!r}, which is not a registered replacement")
        self._rules[rule.name] = rule
        self._entries[rule.name] = rule.patch

    def add_lazy(self, name: str, target: str) -> None:
        """Register the function at `target`, written `package.module:function`, to be imported on first use."""
        self._entries[name] = _Deferred(functools.partial(pkgutil.resolve_name, target), is_source=False)

    def add_derived(self, name: str, derive: Callable[[], str]) -> None:
        """Register the source string that `derive` returns. It is called on first use."""
        self._entries[name] = _Deferred(derive, is_source=True)

    def check_cases(self, name: str) -> None:
        """Raise AssertionError unless the rule applies to each of its `matches` and none of its `near_misses`."""
        from patchkit.patcher.cases import check_cases

        check_cases(resolve(self, self._rules[name]))

    @property
    def rules(self) -> tuple[Rule, ...]:
        return tuple(copy for rule in self._rules.values() for copy in rule.aimed)

    def __getitem__(self, name: str) -> Any:
        entry = self._entries[name]
        if isinstance(entry, _Deferred):
            entry = self[name] = entry.make()
        return entry

    def __setitem__(self, name: str, value: Callable[..., Any] | str) -> None:
        if name in self._rules:
            if not isinstance(value, str):
                raise TypeError(f"{name!r} is a rule, so its entry must be a patch, not {type(value).__name__}")
            self.add_rule(replace(self._rules[name], patch=value))
            return
        if isinstance(value, str):
            compile(textwrap.dedent(value), f"<replacement {name!r}>", "exec")
        elif not callable(value):
            raise TypeError(f"replacement {name!r} must be a function or a source string, not {type(value).__name__}")
        self._entries[name] = value

    def __delitem__(self, name: str) -> None:
        if users := [rule.name for rule in self._rules.values() if name in rule.uses]:
            raise ValueError(f"cannot remove {name!r}: it is used by {', '.join(users)}")
        del self._entries[name]
        self._rules.pop(name, None)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<{self._variable}: {', '.join(self._entries)}>"


@dataclass(frozen=True)
class Resolved:
    """A rule together with everything that it takes from the registry, as plain text."""

    rule: Rule
    aliases: dict[str, str]  # how the new code spells each function that it uses
    preamble: tuple[str, ...]  # what the module needs at its top


def resolve(registry: Registry, rule: Rule) -> Resolved:
    """Imports none of the functions."""
    entries = {name: registry._entries[name] for name in rule.uses}
    texts = (name for name, e in entries.items() if (e.is_source if isinstance(e, _Deferred) else isinstance(e, str)))
    sources = {name: registry[name] for name in texts}
    aliases = {name: f'{registry._variable}["{name}"]' for name in rule.uses if name not in sources}
    imports = [f"from {registry._module} import {registry._variable}"] if aliases else []
    return Resolved(rule, aliases, (*imports, *(textwrap.dedent(source).strip() for source in sources.values())))
