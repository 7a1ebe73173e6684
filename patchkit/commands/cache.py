"""`patchkit cache`."""

import click

from patchkit.patcher.cache import Cache


@click.command()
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
