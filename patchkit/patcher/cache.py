"""Rewrites on disk, addressed by everything that decides them: which entry to use, and where to keep it."""

import functools
import importlib.resources
import os
import sys
from collections.abc import Mapping
from pathlib import Path

import platformdirs

from patchkit.patcher import eviction
from patchkit.patcher.entries import Entry, Files, digest, is_private
from patchkit.patcher.errors import warn
from patchkit.patcher.reasons import Reason
from patchkit.patcher.registry import Resolved
from patchkit.patcher.rewrite import Rewrite, is_repeatable, rewrite
from patchkit.patcher.sources import SourceTree

_UNUSABLE: set[Path | None] = set()  # the folders that this process has warned of
_NOWHERE = Path(os.sep, "patchkit-in-memory")  # only for the file names that code carries


def _patcher_digest() -> str:
    """With libcst's version, since a later one may parse what this one could not."""
    files = sorted(importlib.resources.files("patchkit.patcher").iterdir(), key=lambda file: file.name)
    version = (tree := SourceTree.installed("libcst")) and tree.read("libcst._version")
    return digest(repr(version).encode(), *(f.read_bytes() for f in files if f.name.endswith((".py", ".pyc"))))


_PATCHER = _patcher_digest()  # taken now, in case patchkit is upgraded while this process runs


def _entry_name(rules: list[Resolved], files: Files, blocked: Mapping[str, Reason]) -> str:
    paths = {module: file and file.path for module, file in files.items()}
    settings = (_PATCHER, sys.implementation.cache_tag, rules, paths, sorted(blocked.items()))
    contents = (file.content for file in files.values() if file is not None)
    return eviction.entry_name(digest(repr(settings).encode(), *contents))


def chosen_folder(folder: str | os.PathLike[str] | None = None) -> Path | None:
    """None if it would be in the home folder, and the user has none."""
    try:
        chosen = folder or os.environ.get("PATCHKIT_CACHE_DIR") or platformdirs.user_cache_dir("patchkit")
        return Path(os.path.abspath(Path(chosen).expanduser()))
    except RuntimeError:
        return None


def _temporary_folder() -> Path:
    """Always the same for one user, so that killed processes leave none behind. `tempfile` may choose the cwd."""
    roots = (os.environ.get(name, "") for name in ("TMPDIR", "TEMP", "TMP"))
    root = next(filter(os.path.isabs, roots), os.path.abspath("/tmp"))
    folder = Path(root, f"patchkit-{os.getuid() if hasattr(os, 'getuid') else 'cache'}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if not is_private(folder.lstat()):
        raise PermissionError(f"other users can write to {folder}")
    return folder


class Cache:
    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def rewrite(
        self, rules: list[Resolved], files: Files, blocked: Mapping[str, Reason]
    ) -> tuple[dict[str, Rewrite], Entry]:
        """What `rewrite.rewrite` returns, and the entry that holds the new files."""
        name = _entry_name(rules, files, blocked)
        compute = functools.cache(lambda: rewrite(rules, files, blocked))
        in_memory = Entry(_NOWHERE / name, on_disk=False)

        def fetch(folder: Path) -> tuple[dict[str, Rewrite], Entry]:
            entry = Entry(folder / name)
            if (cached := entry.read(files)) is not None:
                return cached, entry
            eviction.prune_once(folder)  # first, in case the disk is full
            entry.create()
            if not is_repeatable(compute()):
                return compute(), in_memory
            entry.write(files, compute())
            return compute(), entry

        problem = "there is no home folder"
        if self.folder is not None:
            try:
                return fetch(self.folder)
            except OSError as error:
                problem = str(error)
        try:
            result, outcome = fetch(fallback := _temporary_folder()), f"uses {fallback}"
        except OSError:
            result, outcome = (compute(), in_memory), "rewrites on every start"
        if self.folder not in _UNUSABLE:
            _UNUSABLE.add(self.folder)
            where = self.folder or "the user's cache folder"
            message = f"patchkit cannot keep its cache in {where} ({problem}), so it {outcome}"
            warn(f"{message}. Set PATCHKIT_CACHE_DIR to a private folder.")
        return result
