"""`patchkit diff`."""

import difflib
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click
from tabulate import tabulate

from patchkit.cli.inspection import chosen_features, feature_option, inspect, path_option
from patchkit.cli.rules_file import rules_option
from patchkit.engine.swaps import Swap
from patchkit.patcher.sources import SourceFile, package_of
from patchkit.replacements import PACKAGES

_COLOURS = {b"---": "yellow", b"+++": "yellow", b"@@": "cyan", b"-": "red", b"+": "green"}
_SWAPS = """\
Besides its changes to source, patchkit may make these swaps on the live model while a trainer scores tokens.
Each is for that call and thread only. patchkit.report() lists those that were made.
"""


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


def _swap_comment(swaps: list[Swap]) -> str:
    """`patch` and `git apply` skip whatever comes before the first file."""
    table = tabulate([(swap.feature, swap.replaces, swap.runs) for swap in swaps], ("feature", "replaces", "runs"))
    return "\n".join(f"# {line}".rstrip() for line in f"{_SWAPS}\n{table}".splitlines())


@click.command()
@click.argument("target", required=False)
@click.option("--stat", is_flag=True, help="Count the changed lines of each file instead.")
@feature_option
@path_option
@rules_option
def diff(target: str | None, stat: bool, features: tuple[str, ...], path: Path | None, rules_file: Path | None) -> None:
    """Show the rewrites as a unified diff, below a comment that lists what is swapped at run time.

    TARGET is a package or one module; by default, everything. The output is coloured on a terminal, and fit for
    `patch -p1` in a pipe. Declined rules are named on standard error.

    \b
    Examples:
      patchkit diff trl
      patchkit diff transformers.models.qwen3
      patchkit diff trl --stat --feature head
    """
    results = inspect(target, chosen_features(features, rules_file), path)
    diffs = {r.file.path: list(_diff_lines(r.file, r.rewritten)) for r in results if r.file and r.rewritten}
    meets_models = target is None or package_of(target) in PACKAGES
    swaps = [swap for swap in Swap if meets_models and (not features or swap.feature in features)]
    if swaps and not stat:
        click.echo(_swap_comment(swaps), err=not diffs)  # `patch` refuses a comment that no file follows
    for name, lines in diffs.items():
        if stat:
            added, removed = (sum(line.startswith(sign) for line in lines[2:]) for sign in (b"+", b"-"))
            click.echo(f"{name:{max(map(len, diffs))}} | +{added} -{removed}")
        else:
            for line in lines:
                _echo_diff_line(line)
    if swaps and stat:
        counts = ", ".join(f"{feature} {count}" for feature, count in Counter(swap.feature for swap in swaps).items())
        click.echo(f"swaps at run time: {counts} (listed without --stat)")
    for result in results:
        for outcome in result.outcomes:
            if outcome.status == "declined":
                click.echo(f"patchkit: {outcome.complaint()}", err=True)
    if not diffs:
        click.echo("patchkit: no source changes.", err=True)
