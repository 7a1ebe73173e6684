"""Run a script or a module in this process, as `python` itself would."""

import builtins
import os
import pkgutil
import runpy
import signal
import sys
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType


@dataclass(frozen=True)
class Script:
    target: str
    arguments: tuple[str, ...]
    is_module: bool

    def enter(self) -> None:
        """Put the script's `sys.argv` and `sys.path[0]` in place of ours."""
        sys.argv[:] = ["-m" if self.is_module else self.target, *self.arguments]
        if not sys.flags.safe_path:
            del sys.path[0]
        if self._is_archive():
            sys.path.insert(0, os.path.abspath(self.target))
        elif not sys.flags.safe_path:
            sys.path.insert(0, os.getcwd() if self.is_module else os.path.dirname(os.path.realpath(self.target)))

    def run(self) -> None:
        """After `enter`. An uncaught exception is printed without our frames, and becomes SystemExit."""
        # `runpy.run_path` would restore `__main__` on return, too soon for threads and exit handlers that pickle.
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main)["__builtins__"] = builtins
        if "__mp_main__" in sys.modules:  # where a spawned worker's results are looked up
            sys.modules["__mp_main__"] = main
        try:
            if self.is_module or self._is_archive():
                name = self.target if self.is_module else "__main__"
                runpy._run_module_as_main(name, self.is_module)  # type: ignore[attr-defined]  # what `python -m` calls
            else:
                path = os.path.abspath(self.target)
                loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
                vars(main).update(__file__=path, __cached__=None, __loader__=loader)
                if isinstance(loader, SourceFileLoader):  # `get_code` would leave a __pycache__
                    code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
                else:
                    code = loader.get_code("__main__")  # type: ignore[assignment]
                exec(code, vars(main))
        except SystemExit:
            raise
        except BaseException as error:  # noqa: BLE001 - reported as the interpreter would
            frames = error.__traceback__ and error.__traceback__.tb_next
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            sys.exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)

    def _is_archive(self) -> bool:
        """A folder or a zip file, whose `__main__.py` is run."""
        return not self.is_module and pkgutil.get_importer(self.target) is not None
