"""An import hook that loads chosen modules, under their real names, from other source. Knows nothing of rules.

The finder only puts our loader in the spec. Finding is not importing, it runs under the interpreter's global import
lock, and another hook may yet discard the spec; so the source is chosen when the loader is asked to run it.
"""

import inspect
import sys
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any, Protocol

from patchkit.patcher.source_lines import Substitute, show


class Listener(Protocol):
    def wants(self, module: str) -> bool:
        """Asked about every import that reaches the finder."""

    def found(self, spec: ModuleSpec) -> None:
        """A wanted module was found. It has our loader, unless it needs another."""

    def loading(self, spec: ModuleSpec) -> AbstractContextManager[Substitute | None]:
        """Gives what to run in the module's place, if anything, and lasts while that runs."""


class SubstituteLoader(SourceFileLoader):
    def __init__(self, spec: ModuleSpec, listener: Listener) -> None:
        super().__init__(spec.name, str(spec.origin))
        self._spec, self._listener = spec, listener
        self._has_chosen = False
        self._substitute: Substitute | None = None

    def serve(self, module: ModuleType, substitute: Substitute | None) -> None:
        self._has_chosen, self._substitute = True, substitute
        show(module, self.path, substitute)

    def exec_module(self, module: ModuleType) -> None:
        with self._listener.loading(module.__spec__ or self._spec) as substitute:
            self.serve(module, substitute)
            super().exec_module(module)

    def get_code(self, fullname: str) -> CodeType | None:
        # Overridden here, above the bytecode cache, so that stock's .pyc is neither read nor written.
        if not self._has_chosen:  # `python -m` takes the code and runs it by itself
            with self._listener.loading(self._spec) as substitute:
                self._has_chosen, self._substitute = True, substitute
        return self._substitute.code() if self._substitute else super().get_code(fullname)

    def get_source(self, fullname: str) -> str | None:
        return "".join(self._substitute.lines()) if self._substitute else super().get_source(fullname)

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceFileLoader, (self.name, self.path)


def foreign_loader(spec: ModuleSpec) -> str | None:
    """What loads the module, if that is another import hook, or reads a zip file or bytecode."""
    loader, kind = spec.loader, type(spec.loader)
    if kind not in (SourceFileLoader, SubstituteLoader):
        return f"{kind.__module__}.{kind.__name__}"
    if kind is SourceFileLoader and (extra := [name for name, value in vars(loader).items() if callable(value)]):
        return f"a SourceFileLoader with its own `{extra[0]}`"
    for name in "get_code", "source_to_code":  # which our loader would go round
        code = getattr(getattr(SourceFileLoader, name), "__code__", None)
        if code is None or not code.co_filename.startswith("<frozen importlib"):
            return f"a replaced `SourceFileLoader.{name}`"
    return None


def loaded_spec(name: str) -> ModuleSpec | None:
    """None for a module that is absent, a stub or another's alias. Does not set off a lazy module."""
    spec = inspect.getattr_static(sys.modules.get(name), "__spec__", None)
    return spec if isinstance(spec, ModuleSpec) and spec.name == name and spec.origin else None


def is_running(spec: ModuleSpec) -> bool:
    """Whether the module is in the middle of its first import."""
    return getattr(spec, "_initializing", False)


class Finder(MetaPathFinder):
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._asking: set[tuple[int, str]] = set()

    def install(self) -> None:
        """Put this finder first. It never moves by itself: a hook that got ahead may leave by `meta_path.pop(0)`."""
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if finder is not self)]

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        question = threading.get_ident(), fullname
        if question in self._asking or not self._listener.wants(fullname):  # a finder that we ask may ask us
            return None
        # Only the finders behind this one: one ahead of it may be the caller.
        finders = list(sys.meta_path)
        behind = [f for f in finders[finders.index(self) + 1 if self in finders else 0 :] if hasattr(f, "find_spec")]
        self._asking.add(question)
        try:
            spec = next((spec for finder in behind if (spec := finder.find_spec(fullname, path, target))), None)
        finally:
            self._asking.remove(question)
        if spec is not None and spec.origin:
            if foreign_loader(spec) is None:
                spec.loader = SubstituteLoader(spec, self._listener)
            self._listener.found(spec)
        return spec
