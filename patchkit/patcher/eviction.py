"""Keep the cache within bounds. Only a process that adds an entry prunes, so a warm start never lists the folder.

It takes no lock, which can hang on a network file system. A running process has its code and source in memory.
"""

import contextlib
import functools
import os
import re
import shutil
import stat
import time
from pathlib import Path

UNFINISHED = ".tmp"
MOST_ENTRIES = 256
_DAY = 24 * 3600
_LONGEST_UNUSED = 30 * _DAY
_NAME = re.compile(r"patchkit-[0-9a-f]{40}")


def entry_name(key: str) -> str:
    """Unlike a bare digest, it cannot be another program's in a shared folder."""
    return f"patchkit-{key[:40]}"


def entries(folder: Path) -> list[Path]:
    """This user's own, and no links."""
    found = []
    for path in folder.glob("*"):
        with contextlib.suppress(OSError):  # another process has just pruned it
            status = path.lstat()
            is_own = not hasattr(os, "getuid") or status.st_uid == os.geteuid()
            if stat.S_ISDIR(status.st_mode) and is_own and _NAME.fullmatch(path.name):
                found.append(path)
    return sorted(found)


@functools.cache
def prune_once(folder: Path) -> None:
    ages = {}
    for entry in entries(folder):
        with contextlib.suppress(OSError):
            ages[entry] = _age(entry)
    for rank, entry in enumerate(sorted(ages, key=ages.__getitem__)):
        with contextlib.suppress(OSError):
            if _age(entry) > (_LONGEST_UNUSED if rank < MOST_ENTRIES else _DAY):  # it may have been used since
                shutil.rmtree(entry)
            for path in entry.glob(f"*{UNFINISHED}"):
                if _age(path) > _DAY:  # its writer was killed
                    path.unlink()


def _age(path: Path) -> float:
    return time.time() - path.lstat().st_mtime
