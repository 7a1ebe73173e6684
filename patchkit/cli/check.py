"""`patchkit check`."""

import itertools
import json
import sys
from collections.abc import Collection
from dataclasses import asdict
from pathlib import Path

import click
from tabulate import tabulate

from patchkit.cli.inspection import chosen_features, feature_option, inspect, path_option
from patchkit.cli.releases import releases_named, unpacked
from patchkit.cli.rules_file import rules_option
from patchkit.patcher.report import RuleOutcome, rule_table
from patchkit.patcher.sources import package_of
from patchkit.replacements import NEEDS, RL_REPLACEMENTS
from patchkit.replacements.coverage import coverage_of


def _feature_table(package: str, outcomes: list[RuleOutcome], chosen: Collection[str]) -> str:
    """Neighbouring releases with the same statuses share a column. Below it is why a feature is left out."""
    releases = itertools.groupby(outcomes, lambda outcome: outcome.version)
    tables = [
        (version, {key: cell[:2] for key, cell in coverage_of(group).items() if not chosen or key[1] in chosen})
        for version, group in releases
    ]
    columns = {}
    for table, run in itertools.groupby(tables, lambda pair: pair[1]):
        versions = [version for version, _ in run]
        many = f"{len(versions)} from {versions[0]} to {versions[-1]}"
        columns[many if len(versions) > 2 else ", ".join(versions)] = table
    keys = dict.fromkeys(key for table in columns.values() for key in table)
    rows = [(*key, *(table.get(key, ["-"])[0] for table in columns.values())) for key in keys]
    left_out: dict[tuple[str, str], dict[str, None]] = {}
    for (subject, feature), table in itertools.product(keys, columns.values()):
        if reason := table.get((subject, feature), ("", ""))[1]:
            left_out.setdefault((subject, reason), {})[feature] = None
    notes = [f"{subject} ({', '.join(features)}): {reason}" for (subject, reason), features in left_out.items()]
    grid = tabulate(rows, (package, "feature", *columns), disable_numparse=True)
    return "\n".join([grid, *["\nNot needed:"] * bool(notes), *(f"  {note}" for note in notes)])


def _refuse_unknown(package: str) -> None:
    known = sorted({package_of(rule.module) for rule in RL_REPLACEMENTS.rules})
    if package not in known:
        raise click.UsageError(f"No rule changes {package}. There are rules for: {', '.join(known)}.")


@click.command()
@click.argument("package", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with one object for each rule and module.")
@click.option(
    "--versions",
    metavar="LIST",
    help="Download these releases with pip, and check them instead: exact versions, latest, or a range.",
)
@feature_option
@path_option
@rules_option
def check(
    package: str | None,
    as_json: bool,
    versions: str | None,
    features: tuple[str, ...],
    path: Path | None,
    rules_file: Path | None,
) -> None:
    """Say which rules apply, and which features each trainer gets. Exits with 1 if any rule is declined.

    PACKAGE is a package or one module. By default it is everything, or trl with --versions.

    \b
    applied      the rule fits this source
    not-needed   this source has nothing for the rule to do
    declined     it should have applied and did not, so that trainer runs as stock

    \b
    Examples:
      patchkit check
      patchkit check trl --path ~/src/trl --json
      patchkit check --versions 0.24.0,latest
      patchkit check transformers.trainer --versions '>=5.20'
    """
    chosen = chosen_features(features, rules_file)
    needed = chosen.union(*(NEEDS.get(feature, ()) for feature in chosen))
    if versions is None:
        results = inspect(package, needed, path)
    elif path is not None:
        raise click.UsageError("Give either --versions or --path.")
    else:
        _refuse_unknown(name := package_of(target := package or "trl"))
        folders = unpacked(name, releases_named(name, versions))
        results = [result for folder in folders for result in inspect(target, needed, folder)]

    outcomes = [outcome for result in results for outcome in result.outcomes]
    declined = [outcome for outcome in outcomes if outcome.status == "declined"]
    if as_json:
        click.echo(json.dumps(list(map(asdict, outcomes)), indent=2))
    else:
        parts = [rule_table(outcomes)] if outcomes and versions is None else []
        for name, group in itertools.groupby(outcomes, lambda outcome: outcome.package):
            parts.append(_feature_table(name, list(group), chosen))
        if declined and versions is not None:
            parts.append("\n  ".join(["Declined:", *(outcome.complaint() for outcome in declined)]))
        click.echo("\n\n".join(parts) or "There are no such rules.")
    if declined:
        sys.exit(1)
