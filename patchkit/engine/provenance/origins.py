"""Whose code a callable is. Names are no guide, since `functools.wraps` copies them: a function's code and file are."""

import functools
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from patchkit.engine.provenance.vouch import is_vouched
from patchkit.patcher.graft import nested_code

# These patch other libraries by design, so wherever their code is bound is where they bound it.
COMPANIONS = frozenset({"bitsandbytes", "deepspeed", "fla", "liger_kernel"})
KNOWN = COMPANIONS | {"accelerate", "causal_conv1d", "kernels", "patchkit", "peft", "torch", "transformers", "trl"}
# The layers that GPT-QModel trains with, which round only their weights. Some of its others round their input, or
# repack themselves when a probe runs them.
_WEIGHT_ONLY = "", ".torch", ".tritonv2", ".torch_awq", ".gemm_awq", ".gemm_awq_triton"
_KNOWN_FILES = frozenset(f"gptqmodel.nn_modules.qlinear{name}" for name in _WEIGHT_ONLY)
# Importing it puts these in the way of every transformers model. Neither sees a token.
_SHIMS = "__getattr__", "_compute_default_rope_parameters_compat"
_KNOWN_FUNCTIONS = {("gptqmodel.utils.hf", f"_patch_transformers_remote_code_compat.<locals>.{x}") for x in _SHIMS}
_STANDARD = sysconfig.get_path("stdlib"), os.path.dirname(functools.__file__), "<frozen "


@dataclass(frozen=True)
class Foreign:
    """A piece of code that patchkit does not know."""

    name: str
    vouched: bool = False
    vouchable: bool = True  # not if a fast path would run in its place
    checkpoints: bool = False  # by hand


def home_of(function: FunctionType) -> str:
    """The module that it was defined in, or "" if its code does not come from that module's file."""
    name = function.__globals__.get("__name__") or ""
    if getattr(sys.modules.get(name), "__dict__", None) is not function.__globals__:
        return ""
    return name if _is_file_of(name, function.__code__.co_filename) else ""


@functools.cache
def _is_file_of(module: str, file: str) -> bool:
    if package_of(module) in sys.stdlib_module_names:
        return file.startswith(_STANDARD)
    path = module.replace(".", os.sep)
    return file.endswith((f"{path}.py", f"{path}{os.sep}__init__.py"))


def package_of(module: str) -> str:
    return module.partition(".")[0]


def is_known(function: FunctionType) -> bool:
    if _is_known_package(package_of(home := home_of(function))) or home in _KNOWN_FILES:
        return True
    return (home, function.__code__.co_qualname) in _KNOWN_FUNCTIONS or kernel_of(function) is not None


def _is_known_package(name: str) -> bool:
    if name == "kernels":  # a name that users give their own files too
        return hasattr(sys.modules.get(name), "kernelize")
    return name in KNOWN or (name in sys.stdlib_module_names and name != "unittest")  # a mock stands for anything


def kernel_of(function: object) -> ModuleType | None:
    """The loaded Hub kernel that defines it, if that is one of Hugging Face's own."""
    package = package_of(getattr(function, "__globals__", {}).get("__name__") or "")
    for loaded in getattr(sys.modules.get("kernels"), "get_loaded_kernels", list)():
        is_theirs = getattr(loaded.repo_info, "repo_id", "").startswith("kernels-community/")
        if is_theirs and loaded.module.__name__ == package:
            return loaded.module
    return None


def is_foreign(value: object) -> bool:
    """Whether calling it enters code that is not known, before any that it looks up by name."""
    return not all(map(is_known, functions_of(value)))


def closure_of(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # an empty cell
            continue


def uncompiled(value: Any) -> Any:
    """What `torch.compile` was given, if this is what it returned."""
    inner = getattr(value, "_torchdynamo_orig_callable", None) if isinstance(value, FunctionType) else None
    return uncompiled(inner) if inner is not None and home_of(value).startswith("torch._dynamo.") else value


def functions_of(value: object) -> Iterator[FunctionType]:
    """The Python functions that a call goes through: it, and behind each known decorator what that wraps."""
    return (function for function, _ in marked_functions_of(value))


def marked_functions_of(value: object) -> Iterator[tuple[FunctionType, bool]]:
    """Each with whether the user has vouched for it."""
    queue: list[tuple[Any, bool]] = [(value, False)]
    seen: set[int] = set()
    for each, inherited in queue:
        if id(each := uncompiled(each)) in seen:
            continue
        seen.add(id(each))
        vouched = inherited or is_vouched(each)
        if isinstance(each, FunctionType):
            yield each, vouched
        queue += ((inner, vouched) for inner in _behind(each))


def _behind(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        held = list(filter(_is_routine, closure_of(value)))
        return held if held and is_known(value) else []
    owner = value.__self__ if isinstance(value, MethodType) else None
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):  # its `apply`
        return [owner.forward, owner.setup_context, owner.backward]
    if isinstance(value, MethodType | staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, functools.partial | functools.partialmethod):
        return [value.func, *filter(_is_routine, (*value.args, *value.keywords.values()))]
    if isinstance(value, type) or not callable(value):
        return []
    if name := _compiled_name(value):
        package = package_of(name)
        is_listed = _is_known_package(package) if isinstance(value, BuiltinFunctionType) else package in KNOWN
        return [] if is_listed else [_unreadable(name)]
    entry = value.forward if isinstance(value, nn.Module) else type(value).__call__
    return [entry, *filter(_is_routine, getattr(value, "__dict__", {}).values())]


def _compiled_name(value: Any) -> str | None:
    """The full name of a callable that has no Python code."""
    if isinstance(value, BuiltinFunctionType):
        return f"{value.__module__ or 'builtins'}.{value.__name__}"
    if isinstance(value, torch.jit.ScriptFunction):
        return value.qualified_name.removeprefix("__torch__.")
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return re.sub(r"^(aten|prims?)\.", "torch.", str(value))
    return None


@functools.cache
def _unreadable(name: str) -> FunctionType:
    """A foreign function to stand for such a callable."""
    return FunctionType((lambda: None).__code__.replace(co_qualname=name, co_filename="compiled", co_firstlineno=0), {})


def _is_routine(value: object) -> bool:
    return callable(value) and not isinstance(value, type | nn.Module)


@functools.cache
def _source_of(module: ModuleType) -> tuple[frozenset[str], frozenset[str]]:
    """The qualified names that its file defines, and the packages that it may import."""
    origin = getattr(module.__spec__, "origin", None) or ""
    code = SourceFileLoader(module.__name__, origin).get_code(module.__name__) if _is_source(origin) else None
    parts = list(nested_code(code)) if code else []
    names = (package_of(name) for part in parts for name in part.co_names)
    return frozenset(part.co_qualname for part in parts), frozenset(names)


def _is_source(path: str) -> bool:
    return path.endswith(".py") and os.path.isfile(path)


def is_installed(function: FunctionType) -> bool:
    return "-packages" in function.__code__.co_filename


def is_dependency(function: FunctionType, module: ModuleType) -> bool:
    """Whether it is from an installed package that this module imports, as some models do einops."""
    return is_installed(function) and package_of(home_of(function)) in _source_of(module)[1]


def is_displaced(module: ModuleType, name: str, value: object) -> bool:
    """Whether the module defines a function of this qualified name, and `value` has come to stand in its place."""
    if not isinstance(value, FunctionType | BuiltinFunctionType | MethodType | functools.partial):
        return False
    if isinstance(value, functools.partial) and module in (torch, nn.functional):  # most of theirs have no source
        return True
    if package_of(module.__name__) not in KNOWN or name not in _source_of(module)[0]:
        return False
    functions = list(functions_of(value))
    is_own = not isinstance(value, functools.partial) and any(
        f.__globals__ is vars(module) and f.__code__.co_qualname == name for f in functions
    )
    return not is_own and COMPANIONS.isdisjoint(package_of(home_of(f)) for f in functions)


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that it uses."""
    return {name for part in nested_code(code) for name in part.co_names}


def strings_in(code: CodeType) -> set[str]:
    """Its string constants, and the keywords that it passes."""
    constants = [constant for part in nested_code(code) for constant in part.co_consts]
    return {x for each in constants for x in (each if isinstance(each, tuple) else (each,)) if isinstance(x, str)}


def label(value: object) -> str:
    """A name by which its author would find it."""
    functions = list(functions_of(value))
    if not functions:
        return getattr(value, "__qualname__", type(value).__qualname__)
    code = next((function for function in functions if not is_known(function)), functions[-1]).__code__
    place = f" ({os.path.basename(code.co_filename)}:{code.co_firstlineno})" if code.co_firstlineno else ""
    return code.co_qualname.rpartition("<locals>.")[2] + place
