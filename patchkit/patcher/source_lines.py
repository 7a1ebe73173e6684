"""Make tracebacks and `inspect` show the source that runs, whatever becomes of its file."""

import contextlib
import linecache
import os
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, ModuleType

from patchkit.patcher.sources import decode


@dataclass(frozen=True)
class Substitute:
    """The source to run, the file name that its code carries, and a way to get that code."""

    content: bytes
    filename: str
    code: Callable[[], CodeType]
    on_disk: bool

    def lines(self) -> list[str]:
        lines = decode(self.content)[0]
        is_plain = b"\r" not in self.content and self.content.endswith(b"\n")
        return lines if is_plain else [line.rstrip("\r\n") + "\n" for line in lines]


def show(module: ModuleType, origin: str, substitute: Substitute | None) -> None:
    """`origin` is the module's installed file."""
    module.__file__ = origin
    if substitute is None:
        return
    # With no time stamp, `linecache` never looks at the disk again.
    linecache.cache[substitute.filename] = len(substitute.content), None, substitute.lines(), substitute.filename
    # `inspect` finds a class's source through `__file__`, and transformers 4 opens it. But a package's data, and that
    # of a module that uses the name, lie beside the installed file.
    if substitute.on_disk and b"__file__" not in substitute.content and "__path__" not in vars(module):
        module.__file__ = substitute.filename
        with contextlib.suppress(OSError):  # IPython's autoreload would take a newer file for an edit
            if (installed := os.stat(origin).st_mtime_ns) < (status := os.stat(substitute.filename)).st_mtime_ns:
                os.utime(substitute.filename, ns=(status.st_atime_ns, installed))
