"""Patch a module that is already loaded, by swapping the code of its live functions.

Classes, instances, subclasses and `from module import name` copies all keep working, and all see the change.
"""

import contextlib
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType

from patchkit.patcher.errors import Mismatch

Functions = dict[str, FunctionType]


def _code_named(module_code: CodeType, qualified_name: str) -> CodeType:
    def walk(code: CodeType) -> Iterator[CodeType]:
        yield code
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from walk(constant)

    return next(code for code in walk(module_code) if code.co_qualname == qualified_name)


def _without_positions(code: CodeType) -> CodeType:
    constants = tuple(_without_positions(c) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_firstlineno=1, co_linetable=b"", co_consts=constants)


def _wrapped_functions(value: object) -> Iterator[FunctionType]:
    """`value` and every function behind its decorators."""
    queue, seen = [value], set()
    while queue:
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


def live_functions(module: ModuleType, running: CodeType, names: Iterable[str]) -> Functions:
    """The functions behind `names`. Raises Mismatch unless each is still what `running` defined."""
    functions = {}
    for name in names:
        value: object = module
        for part in name.split("."):
            value = getattr(value, "__dict__", {}).get(part)
        expected = _without_positions(_code_named(running, name))
        found = next((f for f in _wrapped_functions(value) if _without_positions(f.__code__) == expected), None)
        if found is None:
            raise Mismatch(f"`{name}` is already loaded and differs from the file; something else has changed it")
        functions[name] = found
    return functions


def graft(module: ModuleType, functions: Functions, new: CodeType, preamble: str) -> None:
    """Run `preamble` in the module, then give each function its code in `new`."""
    exec(compile(preamble, new.co_filename, "exec", dont_inherit=True), vars(module))
    for name, function in functions.items():
        function.__code__ = _code_named(new, name)
