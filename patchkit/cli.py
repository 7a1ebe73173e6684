"""The `patchkit` command. Imports no torch, and never runs the code that it inspects."""

import difflib
import json
import runpy
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import click

from patchkit import __version__
from patchkit.commands.run import run
from patchkit.commands.verify import verify
from patchkit.patcher.cache import Cache
from patchkit.patcher.registry import resolve
from patchkit.patcher.report import RuleOutcome, rule_table
from patchkit.patcher.rewrite import linked_rules, rewrite
from patchkit.patcher.sources import SourceFile, SourceTree, package_of
from patchkit.replacements import PACKAGES, RL_REPLACEMENTS, named_features

_MANY = 16  # files, beyond which more processes pay
_COLOURS = {b"---": "yellow", b"+++": "yellow", b"@@": "cyan", b"-": "red", b"+": "green"}


@dataclass(frozen=True)
class _Result:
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


def _inspect(
    target: str | None, features: tuple[str, ...], path: Path | None, rules_file: Path | None
) -> list[_Result]:
    if rules_file is not None:
        sys.path.insert(0, str(rules_file.parent))  # as if it were run as a script
        runpy.run_path(str(rules_file))
    try:
        chosen = named_features("--feature", features)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    rules = [rule for rule in RL_REPLACEMENTS.rules if not chosen or rule.feature in chosen]
    modules = _modules(target, path)
    trees = {package: _tree(package, path) for package in dict.fromkeys(map(package_of, modules))}
    versions = {package: tree.version(package) for package, tree in trees.items()}
    groups = {frozenset(r.module for r in linked): linked for m in modules if (linked := linked_rules(rules, m))}
    jobs = [[resolve(RL_REPLACEMENTS, rule) for rule in linked] for linked in groups.values()]
    sources = [{module: trees[package_of(module)].read(module) for module in sorted(group)} for group in groups]

    results: dict[str, _Result] = {}
    with ProcessPoolExecutor() if len(jobs) > _MANY else ThreadPoolExecutor(1) as pool:
        for linked, files, rewrites in zip(groups.values(), sources, pool.map(rewrite, jobs, sources), strict=True):
            named = {rule.name: rule for rule in linked}
            for name, result in rewrites.items():
                outcomes = [RuleOutcome.of(named[v.rule], v, versions[package_of(name)]) for v in result.verdicts]
                results[name] = _Result(files[name], result.built.content if result.built else None, outcomes)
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


def _diff_lines(file: SourceFile, rewritten: bytes) -> Iterator[bytes]:
    old, new, path = file.content.splitlines(keepends=True), rewritten.splitlines(keepends=True), file.path.encode()
    for line in difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + path, b"b/" + path):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def _echo_diff_line(line: bytes) -> None:
    if not sys.stdout.isatty():
        click.echo(line, nl=False)
        return
    colour = next((colour for prefix, colour in _COLOURS.items() if line.startswith(prefix)), None)
    click.secho(line.decode(errors="replace").rstrip("\r\n"), fg=colour)


_feature = click.option("--feature", "features", multiple=True, metavar="NAME", help="Only this feature. Repeatable.")
_path = click.option(
    "--path",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Read the package folder inside DIR, such as a checkout or an unpacked wheel, not the installed one.",
)
_rules = click.option(
    "--rules",
    "rules_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="First run this Python file, which registers rules of your own.",
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """See what patchkit.patch_all() changes in the installed packages. Installed files are never written."""


@main.command()
@click.argument("target", required=False)
@click.option("--stat", is_flag=True, help="Count the changed lines of each file instead.")
@_feature
@_path
@_rules
def diff(target: str | None, stat: bool, features: tuple[str, ...], path: Path | None, rules_file: Path | None) -> None:
    """Show the rewrites as a unified diff.

    TARGET is a package or one module; by default, everything. The output is coloured on a terminal, and fit for
    `patch -p1` in a pipe. Declined rules are named on standard error.

    \b
    Examples:
      patchkit diff trl
      patchkit diff transformers.models.qwen3
      patchkit diff trl --stat --feature head
    """
    results = _inspect(target, features, path, rules_file)
    diffs = {r.file.path: list(_diff_lines(r.file, r.rewritten)) for r in results if r.file and r.rewritten}
    for name, lines in diffs.items():
        if stat:
            added, removed = (sum(line.startswith(sign) for line in lines[2:]) for sign in (b"+", b"-"))
            click.echo(f"{name:{max(map(len, diffs))}} | +{added} -{removed}")
        else:
            for line in lines:
                _echo_diff_line(line)
    for result in results:
        for outcome in result.outcomes:
            if outcome.status == "declined":
                click.echo(f"patchkit: {outcome.complaint()}", err=True)
    if not diffs:
        click.echo("patchkit: nothing changes.", err=True)


@main.command()
@click.argument("package", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with one object for each rule and module.")
@_feature
@_path
@_rules
def check(
    package: str | None, as_json: bool, features: tuple[str, ...], path: Path | None, rules_file: Path | None
) -> None:
    """Say which rules apply. Exits with 1 if any is declined.

    PACKAGE is a package or one module; by default, everything.

    \b
    applied      the rule fits this source
    not-needed   this source has nothing for the rule to do
    declined     it should have applied and did not, so that trainer runs as stock

    \b
    Examples:
      patchkit check
      patchkit check trl --path ~/src/trl --json
    """
    outcomes = [outcome for result in _inspect(package, features, path, rules_file) for outcome in result.outcomes]
    if as_json:
        click.echo(json.dumps(list(map(asdict, outcomes)), indent=2))
    else:
        click.echo(rule_table(outcomes) if outcomes else "There are no such rules.")
    if any(outcome.status == "declined" for outcome in outcomes):
        sys.exit(1)


@main.command()
@click.option("--clear", is_flag=True, help="Remove every entry. They are rebuilt when next needed.")
def cache(clear: bool) -> None:
    """Show or clear the cache of rewritten source.

    It lives in PATCHKIT_CACHE_DIR if that is set, and otherwise in your user's cache folder.
    """
    store = Cache()
    entries = store.entries()
    size = sum(path.stat().st_size for entry in entries for path in entry.rglob("*") if path.is_file())
    summary = f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {size / 1024:.0f} KiB"
    if not clear:
        click.echo(f"{store.folder}: {summary}")
        for entry in entries:
            for path in sorted(entry.rglob("*.py")):
                click.echo(f"  {path.relative_to(store.folder)}")
        return
    try:
        store.clear()
    except OSError as error:
        raise click.ClickException(f"cannot clear {store.folder}: {error}") from None
    click.echo(f"{store.folder}: removed {summary}")


main.add_command(run)
main.add_command(verify)
