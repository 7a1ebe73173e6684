"""The `patchkit` command. Importing it imports no torch."""

import click

from patchkit import __version__
from patchkit.commands.cache import cache
from patchkit.commands.check import check
from patchkit.commands.diff import diff
from patchkit.commands.run import run
from patchkit.commands.verify import verify


@click.group(commands=[diff, check, run, verify, cache], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """See what patchkit changes, and run or verify a script with it. Installed files are never written."""
