"""Check the rules on every release in releases.toml, against the committed table of trainer, feature and release.

python tools/compatibility.py              # fails on any departure from the table
python tools/compatibility.py --update     # rewrites the table, and its summary in docs/reference/rules.md
python tools/compatibility.py --installed  # the installed releases must get every feature of the newest listed
"""

import argparse
import csv
import difflib
import io
import itertools
import json
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterable
from pathlib import Path

from packaging.version import Version
from tabulate import tabulate

from patchkit.patcher.report import RuleOutcome
from patchkit.replacements.coverage import Coverage, coverage_of

ROOT = Path(__file__).parent.parent
PINNED = tomllib.loads((ROOT / "tools" / "releases.toml").read_text())
EXPECTED, PAGE = ROOT / "docs" / "data" / "compatibility.csv", ROOT / "docs" / "reference" / "rules.md"
FIELDS = ("package", "trainer", "feature", "first", "last", "status", "rules")
Row = dict[str, str]
_GENERATED = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", re.DOTALL)


def check(*arguments: str) -> list[RuleOutcome]:
    command = [sys.executable, "-m", "patchkit", "check", "--json", *arguments]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if not result.stdout:
        raise SystemExit(result.returncode)
    return [RuleOutcome(**fields) for fields in json.loads(result.stdout)]


def check_pinned(package: str) -> list[RuleOutcome]:
    return check(package, "--versions", ",".join(PINNED["checked"][package]))


def rows_of(package: str, outcomes: list[RuleOutcome]) -> list[Row]:
    """One for each run of listed releases on which the same rules give a trainer a feature."""
    versions = PINNED["checked"][package]
    tables = {version: coverage_of(o for o in outcomes if o.version == version) for version in versions}
    rows = []
    for key in dict.fromkeys(key for table in tables.values() for key in table):
        cells = [(version, tables[version].get(key, Coverage("not-needed", "", ""))) for version in versions]
        for (status, rules), run in itertools.groupby(cells, lambda cell: (cell[1].status, cell[1].rules)):
            span = [version for version, _ in run]
            rows.append(dict(zip(FIELDS, (package, *key, span[0], span[-1], status, rules), strict=True)))
    return rows


def expected_rows() -> list[Row]:
    return list(csv.DictReader(io.StringIO(EXPECTED.read_text())))


def departures(package: str, outcomes: list[RuleOutcome]) -> list[str]:
    expected = [row for row in expected_rows() if row["package"] == package]
    old, new = ([",".join(row.values()) for row in rows] for rows in (expected, rows_of(package, outcomes)))
    changes = list(difflib.unified_diff(old, new, "expected", "found", lineterm="", n=0))
    return changes + _complaints(outcomes)


def _complaints(outcomes: list[RuleOutcome]) -> list[str]:
    return [outcome.complaint() for outcome in outcomes if outcome.status == "declined"]


def losses(outcomes: list[RuleOutcome]) -> list[str]:
    """What the newest listed releases get, and these do not."""
    found = coverage_of(outcomes)
    newest = (row for row in expected_rows() if row["last"] == PINNED["checked"][row["package"]][-1])
    lost = [
        f"{row['trainer']} has lost {row['feature']}. {cell.reason if cell else ''}"
        for row in newest
        if row["status"] == "applied"
        and ((cell := found.get((row["trainer"], row["feature"]))) is None or cell.status != "applied")
    ]
    return lost + _complaints(outcomes)


def _within(row: Row, versions: Iterable[str]) -> list[str]:
    return [version for version in versions if Version(row["first"]) <= Version(version) <= Version(row["last"])]


def _ranges(package: str, rows: list[Row]) -> str:
    covered = {version for row in rows for version in _within(row, PINNED["checked"][package])}
    runs = [list(run) for inside, run in itertools.groupby(PINNED["checked"][package], covered.__contains__) if inside]
    return ", ".join(" to ".join(dict.fromkeys([run[0], run[-1]])) for run in runs)


def page_with(rows: list[Row]) -> str:
    """The trainers' own rules for `layers` only move work on the host, and are left out, as are TRL's helpers."""
    shown = [
        row
        for row in rows
        if row["status"] == "applied"
        and row["trainer"] != "helpers"
        and (row["package"], row["feature"]) != ("trl", "layers")
    ]
    features: dict[tuple[str, str, str, str], list[str]] = {}
    for (package, trainer, feature), group in itertools.groupby(shown, lambda row: tuple(row.values())[:3]):
        own = list(group)
        trained = [version for row in own for version in _within(row, PINNED["trained"][package])]
        features.setdefault((package, trainer, _ranges(package, own), ", ".join(trained)), []).append(f"`{feature}`")
    lines = [
        (trainer, ", ".join(names), f"{package} {span}", trained)
        for (package, trainer, span, trained), names in features.items()
    ]
    table = tabulate(lines, ("Trainer", "Features", "Applies", "Trained and compared"), "github", disable_numparse=True)
    return _GENERATED.sub(lambda _: table + "\n", PAGE.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--update", action="store_true")
    mode.add_argument("--installed", action="store_true")
    options = parser.parse_args()
    if options.installed:
        faults = losses(check())
    else:
        found = {package: check_pinned(package) for package in PINNED["checked"]}
        if options.update:
            rows = [row for package, outcomes in found.items() for row in rows_of(package, outcomes)]
            with EXPECTED.open("w", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows([FIELDS, *(row.values() for row in rows)])
            PAGE.write_text(page_with(rows))
        faults = [fault for package, outcomes in found.items() for fault in departures(package, outcomes)]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
