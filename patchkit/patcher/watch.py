"""Notice a module that was loaded past our finder, by a hook that got ahead of it.

Python announces no such thing, so we look whenever any import does reach the finder, and once more at exit.
"""

import atexit
import fnmatch
import itertools
import re
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec

from patchkit.patcher.hook import loaded_spec

# A module goes to the end of `sys.modules` when its import starts, and again when that ends. So those loaded since the
# last look are last, but for the imports around them that have ended too.
_ENCLOSING = 32


class Watch:
    def __init__(self, is_stray: Callable[[ModuleSpec], bool], tell: Callable[[ModuleSpec], None]) -> None:
        self._is_stray, self._tell = is_stray, tell
        self._names: re.Pattern[str] | None = None
        self._size = 0
        self._told: dict[str, ModuleSpec] = {}

    def aim(self, globs: Iterable[str]) -> None:
        pattern = "|".join(map(fnmatch.translate, globs))
        self._names, self._size = re.compile(pattern) if pattern else None, len(sys.modules)
        atexit.unregister(self._look_at_all)
        atexit.register(self._look_at_all)

    def strays(self, names: Iterable[str]) -> list[ModuleSpec]:
        specs = map(loaded_spec, filter(self._names.match, names)) if self._names else ()
        return [spec for spec in specs if spec and self._is_stray(spec)]

    def glance(self) -> None:
        """Quick enough for every import. It imports nothing, since it is called in the middle of finding a module."""
        grown, self._size = max(len(sys.modules) - self._size, 0), len(sys.modules)
        # `map` puts off making the iterator until `list` runs, during which no other thread can add a module.
        newest = itertools.chain.from_iterable(map(reversed, [sys.modules]))
        self._look(list(itertools.islice(newest, grown + _ENCLOSING)))

    def _look_at_all(self) -> None:
        self._look(list(sys.modules))

    def _look(self, names: list[str]) -> None:
        for spec in self.strays(name for name in names if isinstance(name, str)):
            if self._told.get(spec.name) is not spec:
                self._told[spec.name] = spec
                self._tell(spec)
