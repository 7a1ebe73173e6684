"""The `patchkit` command. Importing it imports no torch."""

import click

from patchkit import __version__
from patchkit.cli.cache import cache
from patchkit.cli.check import check
from patchkit.cli.diff import diff
from patchkit.cli.explain import explain
from patchkit.cli.run import run
from patchkit.cli.verify import verify


@click.group(
    commands=[explain, diff, check, run, verify, cache], context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__)
def main() -> None:
    """See what patchkit would save and change, and run or verify a script. Installed files are never written."""
