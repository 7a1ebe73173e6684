"""Decide the rules on a package's source, for `diff` and `check`. Never runs the code that it inspects."""

import sys
from collections.abc import Collection
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import click

from patchkit.cli.rules_file import load
from patchkit.patcher.registry import resolve
from patchkit.patcher.report import RuleOutcome
from patchkit.patcher.rewrite import linked_rules, rewrite
from patchkit.patcher.sources import SourceFile, SourceTree, package_of
from patchkit.replacements import PACKAGES, RL_REPLACEMENTS

_MANY = 8  # groups of files, beyond which more processes pay

feature_option = click.option(
    "--feature", "features", multiple=True, metavar="NAME", help="Only this feature. Repeatable."
)
path_option = click.option(
    "--path",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Read the package folder inside DIR, such as a checkout or an unpacked wheel, not the installed one.",
)


@dataclass(frozen=True)
class Result:
    file: SourceFile | None
    rewritten: bytes | None
    outcomes: list[RuleOutcome]


def _holds(path: Path, package: str) -> bool:
    return (path / package).is_dir() or (path / f"{package}.py").is_file()


def _tree(package: str, path: Path | None) -> SourceTree:
    if path is None:
        if (tree := SourceTree.installed(package)) is None:
            raise click.UsageError(f"{package} is not installed. Install it, or give the folder above it with --path.")
        return tree
    if not _holds(path, package):
        raise click.UsageError(f"{path} holds no {package} folder. --path takes the folder above the package.")
    return SourceTree(path.absolute())


def chosen_features(features: tuple[str, ...], rules_file: Path | None) -> set[str]:
    """First runs the file of rules, which may add features."""
    if rules_file is not None:
        sys.path.insert(0, str(rules_file.parent))  # as if it were run as a script
    load(rules_file, feature=features)
    return set(features)


def inspect(target: str | None, chosen: Collection[str], path: Path | None) -> list[Result]:
    """With no feature `chosen`, all are."""
    rules = [rule for rule in RL_REPLACEMENTS.rules if not chosen or rule.feature in chosen]
    modules = _modules(target, path)
    trees = {package: _tree(package, path) for package in dict.fromkeys(map(package_of, modules))}
    versions = {package: tree.version(package) for package, tree in trees.items()}
    groups = {frozenset(r.module for r in linked): linked for m in modules if (linked := linked_rules(rules, m))}
    jobs = [[resolve(RL_REPLACEMENTS, rule) for rule in linked] for linked in groups.values()]
    sources = [{module: trees[package_of(module)].read(module) for module in sorted(group)} for group in groups]

    results: dict[str, Result] = {}
    with ProcessPoolExecutor() if len(jobs) > _MANY else ThreadPoolExecutor(1) as pool:
        for linked, files, rewrites in zip(groups.values(), sources, pool.map(rewrite, jobs, sources), strict=True):
            named = {rule.name: rule for rule in linked}
            for name, result in rewrites.items():
                outcomes = [RuleOutcome.of(named[v.rule], v, versions[package_of(name)]) for v in result.verdicts]
                results[name] = Result(files[name], result.built.content if result.built else None, outcomes)
    return [results[module] for module in modules if module in results]


def _modules(target: str | None, path: Path | None) -> list[str]:
    """Those under `target` that any rule is for. With no target, --path need not hold every package."""
    known = sorted({rule.module for rule in RL_REPLACEMENTS.rules})
    wanted = [glob for glob in known if target is None or package_of(glob) == package_of(target)]
    if target is None and path is not None:
        wanted = [glob for glob in wanted if _holds(path, package_of(glob))] or wanted
    modules = [m for glob in wanted for m in (_tree(package_of(glob), path).modules(glob) if "*" in glob else [glob])]
    modules = [module for module in modules if target is None or f"{module}.".startswith(f"{target}.")]
    if not modules and target not in PACKAGES:
        raise click.UsageError(f"No rule changes {target}. There are rules for: {', '.join(known)}.")
    return modules
