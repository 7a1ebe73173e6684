"""Wrap other packages' functions as the script imports them.

Importing them first would come before the script's own `os.environ["CUDA_VISIBLE_DEVICES"] = ...` or `HF_HOME`.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

Wrapper = Callable[..., Any]  # takes the original function, and then its arguments

_WAITING: defaultdict[str, list[Callable[[Any], object]]] = defaultdict(list)
_UNFINISHED: set[str] = set()  # in `sys.modules`, but still being imported


def around(owner: object, name: str, wrapper: Wrapper) -> None:
    """Does nothing if there is no such function, as in another release."""
    if callable(original := getattr(owner, name, None)):

        @functools.wraps(original, updated=() if isinstance(original, type) else functools.WRAPPER_UPDATES)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)


def when_imported(module: str, action: Callable[[Any], object]) -> None:
    _watch_imports()
    if module in sys.modules and module not in _UNFINISHED:
        action(sys.modules[module])
    else:
        _WAITING[module].append(action)


def intercept(target: str, wrapper: Wrapper) -> None:
    """`around`, for a target that is written `package.module:function` or `package.module:Class.method`."""
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    when_imported(module, lambda found: around(getattr(found, owner, None) if owner else found, name, wrapper))


@functools.cache
def _watch_imports() -> None:
    """Not by a finder with a loader of its own: the patcher leaves alone a module that another hook loads."""

    def execute(original: Wrapper, loader: SourceFileLoader, module: ModuleType) -> None:
        _UNFINISHED.add(loader.name)
        try:
            original(loader, module)
        finally:
            _UNFINISHED.discard(loader.name)
        for action in _WAITING.pop(loader.name, ()):
            action(module)

    around(SourceFileLoader, "exec_module", execute)
