"""`patchkit diff`."""

import difflib
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from patchkit.cli.inspection import chosen_features, feature_option, inspect, path_option, rules_option
from patchkit.patcher.sources import SourceFile

_COLOURS = {b"---": "yellow", b"+++": "yellow", b"@@": "cyan", b"-": "red", b"+": "green"}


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


@click.command()
@click.argument("target", required=False)
@click.option("--stat", is_flag=True, help="Count the changed lines of each file instead.")
@feature_option
@path_option
@rules_option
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
    results = inspect(target, chosen_features(features, rules_file), path)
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
