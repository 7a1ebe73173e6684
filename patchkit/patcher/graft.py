"""Patch a module that is already loaded, by swapping the code of its live functions.

Classes, instances, subclasses and `from module import name` copies all keep working, and all see the change.
"""

import __future__

import contextlib
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType

Functions = dict[str, FunctionType]
_MOST_WRAPPERS = 1000  # a mock or a proxy makes up a new attribute whenever it is asked


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _code_named(module_code: CodeType, qualified_name: str) -> CodeType:
    return next(code for code in nested_code(module_code) if code.co_qualname == qualified_name)


def _without_positions(code: CodeType) -> CodeType:
    constants = tuple(_without_positions(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_firstlineno=1, co_linetable=b"", co_consts=constants)


def _wrapped_functions(value: object) -> Iterator[FunctionType]:
    """`value` and every function behind its decorators."""
    queue, seen = [value], set[int]()
    while queue and len(seen) < _MOST_WRAPPERS:
        value = queue.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        queue += filter(None, (getattr(value, name, None) for name in ("__wrapped__", "__func__", "fget", "func")))
        if callable(value) and not isinstance(value, type):  # a decorator may have made an object of it
            queue += (method for method in vars(type(value)).values() if isinstance(method, FunctionType))
        if isinstance(value, FunctionType):
            yield value
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # an empty cell
                    if isinstance(cell.cell_contents, FunctionType):
                        queue.append(cell.cell_contents)


def _member(module: ModuleType, qualified_name: str) -> object:
    value: object = module
    owner = ""
    for name in qualified_name.split("."):
        is_mangled = owner and name.startswith("__") and not name.endswith("__")
        value = getattr(value, "__dict__", {}).get(f"_{owner}{name}" if is_mangled else name)
        owner = name.lstrip("_")
    return value


def live_functions(module: ModuleType, running: CodeType, names: Iterable[str]) -> Functions:
    """The functions behind `names`, less any that is no longer what `running` defined."""
    functions = {}
    for name in names:
        expected = _without_positions(_code_named(running, name))
        candidates = _wrapped_functions(_member(module, name))
        if found := next((f for f in candidates if _without_positions(f.__code__) == expected), None):
            functions[name] = found
    return functions


def define(module: ModuleType, preamble: str, new: CodeType) -> None:
    """Run `preamble` in the module, as it would have run in `new`."""
    flags = new.co_flags & __future__.annotations.compiler_flag
    exec(compile(preamble, new.co_filename, "exec", flags, dont_inherit=True), vars(module))


def graft(functions: Functions, new: CodeType) -> None:
    """Give each function its code in `new`."""
    for name, function in functions.items():
        function.__code__ = _code_named(new, name)


def renumber_classes(module: ModuleType, code: CodeType) -> None:
    """From Python 3.13, `inspect` looks for a class at the line that the class records, in the module's `__file__`."""
    for body in nested_code(code):
        value = _member(module, body.co_qualname)
        if isinstance(value, type) and "__firstlineno__" in vars(value) and value.__module__ == module.__name__:
            type.__setattr__(value, "__firstlineno__", body.co_firstlineno)
