"""The Rust tokenizer's threads, which one environment variable controls."""

import contextlib
import ctypes
import multiprocessing
import os
from collections.abc import Iterator

from patchkit.replacements import FIRST_PROCESS

_VARIABLE = "TOKENIZERS_PARALLELISM"
_OFF = {"", "off", "false", "f", "no", "n", "0"}


def _is_child() -> bool:
    return os.getpid() != FIRST_PROCESS or multiprocessing.parent_process() is not None


def may_hang() -> bool:
    """A fork leaves the threads behind. The library then does without them, unless it is told to use them."""
    return _is_child() and os.environ.get(_VARIABLE, "").lower() not in _OFF


@contextlib.contextmanager
def as_the_user_set_them() -> Iterator[None]:
    """After any `map(num_proc=...)`, `datasets` (4.8 to 5.2) restores `os.environ` but not the real environment."""
    if os.name != "posix" or _is_child():
        yield
        return
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    real = getenv(_VARIABLE.encode())
    _set(os.environ.get(_VARIABLE))
    try:
        yield
    finally:
        _set(real)


def _set(value: str | bytes | None) -> None:
    os.unsetenv(_VARIABLE) if value is None else os.putenv(_VARIABLE, value)
