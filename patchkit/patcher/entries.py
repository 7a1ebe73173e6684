"""One entry of the cache.

    manifest.txt                      verdicts and a checksum of each file, as JSON behind a checksum
    trl/trainer/grpo_trainer.py       mirrors the package path, from which transformers derives names
    trl/trainer/grpo_trainer.code     its bytecode behind a checksum, once it has been imported

Each file appears by an atomic rename, and the manifest follows the source. Concurrent writers agree, so none waits for
another. The code that runs is the bytes that were checked; the file serves those who open a module's `__file__`.
"""

import contextlib
import hashlib
import json
import marshal
import os
import stat
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import CodeType

from patchkit.patcher.builder import Built
from patchkit.patcher.eviction import UNFINISHED
from patchkit.patcher.rewrite import Rewrite, Verdict
from patchkit.patcher.sources import SourceFile, no_compiler_warnings

Files = Mapping[str, SourceFile | None]
_MANIFEST = "manifest.txt"


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def is_private(status: os.stat_result) -> bool:
    return not hasattr(os, "getuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


@dataclass(frozen=True)
class Entry:
    folder: Path
    on_disk: bool = True

    def read(self, files: Files) -> dict[str, Rewrite] | None:
        """None for an entry that is missing, damaged, edited or open to other users."""
        try:
            if not is_private(self.folder.lstat()):
                return None
            with contextlib.suppress(OSError):  # a read-only cache
                os.utime(self.folder)  # for eviction
            records = json.loads(self._read_sealed(_MANIFEST, self.folder.name.encode()))
            result = {}
            for module, file in files.items():
                record, built = records[module], None
                if file is not None and "checksum" in record:
                    built = Built(self._read(file.path), record["functions"], record["preamble"])
                    if digest(built.content) != record["checksum"]:
                        return None
                result[module] = Rewrite([Verdict(*verdict) for verdict in record["verdicts"]], built)
        except OSError:
            return None
        return result

    def create(self) -> None:
        self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        if not is_private(self.folder.lstat()):
            raise PermissionError(f"other users can write to {self.folder}")

    def write(self, files: Files, result: Mapping[str, Rewrite]) -> None:
        records: dict[str, dict[str, object]] = {}
        for module, file in files.items():
            built = result[module].built
            record = records[module] = {"verdicts": result[module].verdicts}
            if file is not None and built is not None:
                self._write(file.path, built.content)
                record.update(checksum=digest(built.content), functions=built.functions, preamble=built.preamble)
        self._write_sealed(_MANIFEST, json.dumps(records).encode(), self.folder.name.encode())

    def compiled(self, content: bytes, path: str) -> CodeType:
        """The code of `content`, which is that file. Compiling would be most of a warm start."""
        source, store = self.folder / path, f"{path.removesuffix('.py')}.code"
        context = content, os.fsencode(source), MAGIC_NUMBER, bytes([sys.flags.optimize])
        with contextlib.suppress(OSError):
            if self.on_disk:
                return marshal.loads(self._read_sealed(store, *context))
        with no_compiler_warnings():
            code = compile(content, str(source), "exec", dont_inherit=True)
        with contextlib.suppress(OSError):
            if self.on_disk and is_private(self.folder.lstat()):
                self._write_sealed(store, marshal.dumps(code), *context)
        return code

    def _read_sealed(self, path: str, *context: bytes) -> bytes:
        """Only what `_write_sealed` wrote with the same `context`, so nothing damaged reaches a parser."""
        checksum, _, content = self._read(path).partition(b"\n")
        if checksum != digest(content, *context).encode():
            raise OSError(f"{path} is damaged")
        return content

    def _write_sealed(self, path: str, content: bytes, *context: bytes) -> None:
        self._write(path, digest(content, *context).encode() + b"\n" + content)

    def _read(self, path: str) -> bytes:
        """Checks the file that it has opened, since whoever can write to a folder above can swap what lies below."""
        no_wait = getattr(os, "O_NONBLOCK", 0)  # for a pipe
        with open(self.folder / path, "rb", opener=lambda name, flags: os.open(name, flags | no_wait)) as file:
            status = os.fstat(file.fileno())
            if not (stat.S_ISREG(status.st_mode) and is_private(status)):
                raise PermissionError(f"{file.name} is not a private file")
            return file.read()

    def _write(self, path: str, content: bytes) -> None:
        with contextlib.suppress(OSError):
            if self._read(path) == content:  # another writer's, which a running process may be showing
                return
        for parent in reversed(Path(path).parents[:-1]):
            (self.folder / parent).mkdir(mode=0o700, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=self.folder, suffix=UNFINISHED)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(content)
            os.replace(temporary, self.folder / path)
        finally:
            Path(temporary).unlink(missing_ok=True)
