"""Rewrites on disk, addressed by everything that decides them.

    <folder>/<key>/manifest.json                     verdicts, and a checksum of each file
    <folder>/<key>/trl/trainer/grpo_trainer.py       mirrors the package path, from which transformers derives names
    <folder>/<key>/trl/trainer/grpo_trainer.code     its bytecode behind a checksum, once it has been imported

Each file appears by an atomic rename, and the manifest follows the source. Concurrent writers agree, so there are
no locks. The code that runs is the bytes that were checked; the file serves tracebacks and `inspect`.
"""

import atexit
import contextlib
import functools
import hashlib
import json
import marshal
import os
import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Mapping
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import CodeType

import platformdirs

from patchkit.patcher.building import Built
from patchkit.patcher.errors import PatchkitWarning
from patchkit.patcher.registry import Resolved
from patchkit.patcher.rewrite import Rewrite, Verdict, rewrite
from patchkit.patcher.sources import SourceFile

Files = Mapping[str, SourceFile | None]
_MANIFEST = "manifest.json"
_KEY = re.compile(r"[0-9a-f]{64}")
_STAND_INS: dict[Path, Path] = {}  # an unusable folder -> the one that this process uses in its place


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


@functools.cache
def _patcher_digest() -> str:
    return _digest(*(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def _key(rules: list[Resolved], files: Files, blocked: Mapping[str, str]) -> str:
    paths = {module: file and file.path for module, file in files.items()}
    settings = (_patcher_digest(), sys.implementation.cache_tag, rules, paths, sorted(blocked.items()))
    return _digest(repr(settings).encode(), *(file.content for file in files.values() if file is not None))


class Cache:
    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        chosen = folder or os.environ.get("PATCHKIT_CACHE_DIR") or platformdirs.user_cache_dir("patchkit")
        self.folder = Path(os.path.abspath(os.path.expanduser(chosen)))

    def rewrite(
        self, rules: list[Resolved], files: Files, blocked: Mapping[str, str]
    ) -> tuple[dict[str, Rewrite], Path]:
        """What `rewrite.rewrite` returns, and the folder that holds the new files."""
        key = _key(rules, files, blocked)
        entry = _STAND_INS.get(self.folder, self.folder) / key
        if (cached := _read(entry, files)) is not None:
            return cached, entry
        result = rewrite(rules, files, blocked)
        try:
            _write(entry, files, result)
        except OSError as error:
            message = f"patchkit cannot keep its cache in {self.folder} ({error}), so it rewrites on every start"
            warnings.warn(f"{message}. Set PATCHKIT_CACHE_DIR to a private folder.", PatchkitWarning, stacklevel=1)
            with contextlib.suppress(OSError):  # if this fails too, the loader serves the source from memory
                _STAND_INS[self.folder] = _temporary_folder()
                entry = _STAND_INS[self.folder] / key
                _write(entry, files, result)
        return result, entry

    def entries(self) -> list[Path]:
        return sorted(path for path in self.folder.glob("*") if _KEY.fullmatch(path.name) and path.is_dir())

    def clear(self) -> None:
        """Remove the entries, and nothing else that the folder may hold."""
        for entry in self.entries():
            shutil.rmtree(entry)


def compiled(content: bytes, entry: Path, path: str) -> CodeType:
    """The code of `content`, which is that file of that entry. Compiling would be most of a warm start."""
    source, store = entry / path, (entry / path).with_suffix(".code")

    def seal(code: bytes) -> bytes:
        return _digest(code, content, os.fsencode(source), MAGIC_NUMBER, bytes([sys.flags.optimize])).encode()

    with contextlib.suppress(OSError):
        checksum, _, stored = (store.read_bytes() if _is_private(entry) else b"").partition(b"\n")
        if checksum == seal(stored):
            return marshal.loads(stored)
    code = compile(content, str(source), "exec", dont_inherit=True)
    with contextlib.suppress(OSError):
        if _is_private(entry):
            _write_atomically(store, seal(stored := marshal.dumps(code)) + b"\n" + stored)
    return code


@functools.cache
def _temporary_folder() -> Path:
    folder, owner = tempfile.mkdtemp(prefix="patchkit-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # not a forked child
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)


def _checksum(entry: Path, records: object) -> str:
    return _digest(entry.name.encode(), json.dumps(records).encode())


def _is_private(folder: Path) -> bool:
    if not hasattr(os, "getuid"):
        return True
    status = folder.lstat()
    return status.st_uid == os.getuid() and not status.st_mode & 0o022


def _read(entry: Path, files: Files) -> dict[str, Rewrite] | None:
    """None for an entry that is missing, damaged, edited or open to other users."""
    try:
        if not _is_private(entry):
            return None
        manifest = json.loads((entry / _MANIFEST).read_bytes())
        records = manifest["modules"]
        if manifest["checksum"] != _checksum(entry, records):
            return None
        result = {}
        for module, file in files.items():
            record, built = records[module], None
            if file is not None and "checksum" in record:
                built = Built((entry / file.path).read_bytes(), record["functions"], record["preamble"])
                if _digest(built.content) != record["checksum"]:
                    return None
            result[module] = Rewrite([Verdict(*verdict) for verdict in record["verdicts"]], built)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return result


def _write(entry: Path, files: Files, result: Mapping[str, Rewrite]) -> None:
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    entry.mkdir(mode=0o700, exist_ok=True)
    if not _is_private(entry):
        raise PermissionError(f"other users can write to {entry}")
    records: dict[str, dict[str, object]] = {}
    for module, file in files.items():
        built = result[module].built
        records[module] = {"verdicts": result[module].verdicts}
        if file is not None and built is not None:
            _write_atomically(entry / file.path, built.content)
            records[module].update(checksum=_digest(built.content), functions=built.functions, preamble=built.preamble)
    manifest = {"checksum": _checksum(entry, records), "modules": records}
    _write_atomically(entry / _MANIFEST, json.dumps(manifest).encode())


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".tmp")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
