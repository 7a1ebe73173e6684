"""`patchkit cache`."""

import shutil
from pathlib import Path

import click

from patchkit.patcher import eviction
from patchkit.patcher.cache import chosen_folder


def _size(path: Path) -> int:
    try:
        return path.stat().st_size if path.is_file() else 0
    except FileNotFoundError:  # a writer has just renamed it
        return 0


@click.command()
@click.option("--clear", is_flag=True, help="Remove every entry. They are rebuilt when next needed.")
def cache(clear: bool) -> None:
    """Show or clear the cache of rewritten source.

    It lives in PATCHKIT_CACHE_DIR if that is set, and otherwise in your user's cache folder.
    """
    if (folder := chosen_folder()) is None:
        raise click.ClickException("there is no home folder, and so no cache. Set PATCHKIT_CACHE_DIR.")
    entries = eviction.entries(folder)  # and nothing else that the folder may hold
    size = sum(_size(path) for entry in entries for path in entry.rglob("*"))
    summary = f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {size / 1024:.0f} KiB"
    if not clear:
        click.echo(f"{folder}: {summary}")
        for entry in entries:
            for path in sorted(entry.rglob("*.py")):
                click.echo(f"  {path.relative_to(folder)}")
        return
    try:
        for entry in entries:
            shutil.rmtree(entry)
    except OSError as error:
        raise click.ClickException(f"cannot clear {folder}: {error}") from None
    click.echo(f"{folder}: removed {summary}")
