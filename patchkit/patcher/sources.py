"""Find and read a package's source without importing it."""

import codecs
import contextlib
import importlib.util
import io
import tokenize
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


def package_of(module: str) -> str:
    return module.partition(".")[0]


def decode(source: bytes) -> tuple[list[str], str]:
    """The lines, as Python counts them and with their endings kept, and the encoding that restores the bytes."""
    # The compiler finds a coding cookie among any bytes and after any line ending. `tokenize` needs UTF-8 and LF.
    mark = codecs.BOM_UTF8 * source.startswith(codecs.BOM_UTF8)
    opening = b"\n".join(source.removeprefix(mark).splitlines()[:2]).decode("ascii", "replace").encode()
    encoding, _ = tokenize.detect_encoding(io.BytesIO(mark + opening).readline)
    return list(io.StringIO(source.decode(encoding), newline="")), encoding


def newline_of(lines: list[str]) -> str:
    return lines[0][len(lines[0].rstrip("\r\n")) :] or "\n"


@contextlib.contextmanager
def no_compiler_warnings() -> Iterator[None]:
    """Stock loads from bytecode and gives none. Under `-W error`, one would be a SyntaxError."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SyntaxWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        yield


@dataclass(frozen=True)
class SourceFile:
    path: str  # relative to the tree's root, with forward slashes
    content: bytes


@dataclass(frozen=True)
class SourceTree:
    """A folder that holds packages, such as site-packages or an unpacked wheel."""

    root: Path

    @classmethod
    def around(cls, module: str, origin: str) -> "SourceTree":
        """The tree in which `module` is the file `origin`."""
        path = Path(origin).absolute()
        return cls(path.parents[min(module.count(".") + (path.stem == "__init__"), len(path.parents) - 1)])

    @classmethod
    def installed(cls, package: str) -> "SourceTree | None":
        """The tree from which `import package` would load."""
        spec = importlib.util.find_spec(package)
        if spec is not None and spec.submodule_search_locations:
            return cls(Path(next(iter(spec.submodule_search_locations))).absolute().parent)
        return cls.around(package, spec.origin) if spec is not None and spec.has_location and spec.origin else None

    def read(self, module: str) -> SourceFile | None:
        path = self._path(module)
        return SourceFile(path, (self.root / path).read_bytes()) if path else None

    def holds(self, module: str, origin: str) -> bool:
        """Whether `origin` is the file that `read` reads."""
        path = self._path(module)
        return path is not None and self.root / path == Path(origin).absolute()

    def _path(self, module: str) -> str | None:
        stem = module.replace(".", "/")
        return next((path for path in (f"{stem}/__init__.py", f"{stem}.py") if (self.root / path).is_file()), None)

    def modules(self, glob: str) -> list[str]:
        """Those whose names fit."""
        paths = sorted(self.root.glob(f"{glob.replace('.', '/')}.py"))
        return [".".join(path.relative_to(self.root).with_suffix("").parts) for path in paths]

    def version(self, package: str) -> str:
        import importlib.metadata  # slow to import, and only reports need it

        found = list(importlib.metadata.distributions(name=package, path=[str(self.root)]))
        if not found and self == self.installed(package):  # an editable install keeps its metadata elsewhere
            found = list(importlib.metadata.distributions(name=package))
        return found[0].version if found else "unknown"
