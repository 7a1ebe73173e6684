"""An import hook that loads chosen modules, under their real names, from other source. Knows nothing of rules."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType


@dataclass(frozen=True)
class Substitute:
    """The source to run, the file that shows it, and a way to get its code."""

    content: bytes
    filename: str
    compile: Callable[[], CodeType]


class SubstituteLoader(SourceFileLoader):
    def __init__(self, fullname: str, path: str, substitute: Substitute) -> None:
        super().__init__(fullname, path)
        self._substitute = substitute

    def get_code(self, fullname: str) -> CodeType:
        # Overridden here, above the bytecode cache, so that stock's .pyc is neither read nor written.
        return self._substitute.compile()

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(self._substitute.content)

    def exec_module(self, module: ModuleType) -> None:
        # `inspect` finds a class's source through `__file__`, but a module that uses it is looking for its data.
        if b"__file__" not in self._substitute.content:
            module.__file__ = self._substitute.filename
        super().exec_module(module)


def has_plain_source(spec: ModuleSpec) -> bool:
    """False for a module that another import hook loads, or that comes from a zip file or bytecode."""
    return type(spec.loader) in (SourceFileLoader, SubstituteLoader)


class Finder(MetaPathFinder):
    def __init__(self, wants: Callable[[str], bool], substitute: Callable[[ModuleSpec], Substitute | None]) -> None:
        self._wants, self._substitute = wants, substitute

    def install(self) -> None:
        """Put this finder first, even if another hook has got ahead of it."""
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if finder is not self)]

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not self._wants(fullname):
            return None
        # Only the finders behind this one: one ahead of it may be the caller.
        behind = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next((spec for finder in behind if (spec := finder.find_spec(fullname, path, target))), None)
        if spec is not None and spec.origin and (substitute := self._substitute(spec)):
            spec.loader = SubstituteLoader(fullname, spec.origin, substitute)
        return spec
