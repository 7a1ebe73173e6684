"""`patchkit.tokenwise`. Imports no torch."""

import functools
from types import MethodType
from typing import TypeVar

T = TypeVar("T")

_MARK = "__tokenwise__"
marks = 0  # how many there have been, so that a description notices a new one


def tokenwise(code: T) -> T:
    """Vouch that a hook, function or module class treats each token alone, whatever the batch's shape.

    Its calls of transformers' attention interface are excepted. It then gets packed tokens, `[1, tokens, ...]`, with
    no padding and each shared prompt once, and the model keeps its savings. Returns its argument, as a decorator does.
    """
    global marks
    target = code.__func__ if isinstance(code, MethodType | staticmethod | classmethod) else code
    if not callable(target) or not hasattr(target, "__dict__"):
        raise TypeError(f"tokenwise takes a hook, a function or a module class that is written in Python, not {code!r}")
    # The mark is the object itself, so that neither a subclass nor a copy by `functools.wraps` has it.
    if isinstance(target, type):
        setattr(target, _MARK, target)
    else:
        vars(target)[_MARK] = target
    marks += 1
    return code


def is_vouched(code: object) -> bool:
    """Whether it is marked, or is a method, a partial or an instance of something that is."""
    if getattr(code, "__dict__", {}).get(_MARK) is code:
        return True
    if isinstance(code, MethodType | staticmethod | classmethod):
        return is_vouched(code.__func__) or is_vouched(getattr(code, "__self__", type))
    if isinstance(code, functools.partial):
        return is_vouched(code.func)
    return not isinstance(code, type) and is_vouched(type(code))
