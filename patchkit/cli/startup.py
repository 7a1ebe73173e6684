"""Switch patchkit on for a script, and for the workers that it spawns."""

import functools
import multiprocessing.spawn
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import patchkit
from patchkit.cli.rules_file import load


@dataclass(frozen=True)
class Patching:
    """`options` has those arguments of `patch_all` that the command line gave."""

    options: dict[str, Any]
    rules_file: Path | None

    def as_arguments(self) -> list[str]:
        """For `patchkit run` in another process."""
        words = [f"--{name}={feature}" for name in ("only", "skip") for feature in self.options.get(name, ())]
        paths = {"--cache-dir": self.options.get("cache_dir"), "--rules": self.rules_file}
        words += [f"{flag}={path}" for flag, path in paths.items() if path]
        return [*words, "--strict"] if self.options.get("strict") else words

    def extend_path(self) -> None:
        """The rules can import what lies beside them, but the script's own folder stays first."""
        if self.rules_file is not None and str(self.rules_file.parent) not in sys.path:
            sys.path.insert(1, str(self.rules_file.parent))

    def load_rules(self) -> None:
        load(self.rules_file, only=self.options.get("only", ()), skip=self.options.get("skip", ()))

    def switch_on(self) -> None:
        """The script may call `patch_all` again, but cannot undo an option of the command line."""
        patch_all, preparation = patchkit.patch_all, multiprocessing.spawn.get_preparation_data

        @functools.wraps(patch_all)
        def with_options(**arguments: Any) -> None:
            patch_all(**arguments | self.options)

        def with_patching(name: str) -> dict[str, Any]:
            return preparation(name) | {"patchkit": _OnArrival(self)}

        if self.options:
            patchkit.patch_all = with_options
        multiprocessing.spawn.get_preparation_data = with_patching
        with_options()


@dataclass(frozen=True)
class _OnArrival:
    """Unpickling this, which a spawned worker does before it imports the script, patches that worker."""

    patching: Patching

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.patching, sys.path)


def _arrive(patching: Patching, path: list[str]) -> None:
    sys.path[:] = path
    patching.load_rules()
    patching.switch_on()
