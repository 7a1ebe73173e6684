"""Make Triton's interpreter (3.6 to 3.9) round as a GPU does, and skip work that changes no result."""

import dataclasses
import functools
import inspect

import torch
from triton.language.core import is_builtin
from triton.runtime import interpreter


def round_to_nearest():
    """It truncates float32 to bfloat16."""
    convert = interpreter._convert_float

    def rounded_first(values, source, target, mode):
        if source.is_fp32() and target.is_bf16():
            values = torch.tensor(values).bfloat16().float().numpy()
        return convert(values, source, target, mode)

    interpreter._convert_float = rounded_first


def skip_overflow_checks():
    """It tests each integer sum and product for overflow, and outside debug mode drops the answer."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def patch_the_language_once():
    """At each call of a device function it replaces all of `triton.language`. Once a launch and module is enough."""
    launch, patch, modules = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def launched(*arguments, **options):
        modules.clear()
        return launch(*arguments, **options)

    def patched(function):
        if function.__module__ in modules:
            return None  # which only the launch's own call, the first, would use
        modules.add(function.__module__)
        return patch(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launched, patched


def find_the_builtins_once():
    """At each launch it searches the language's modules for what to replace."""

    @functools.cache
    def names_in(namespace):
        return [name for name, _ in inspect.getmembers(namespace, is_builtin)]

    def patch(namespace, *context):
        for name in names_in(namespace):
            if is_builtin(member := getattr(namespace, name)):  # not if it is still replaced
                interpreter._patch_attr(namespace, name, member, *context)

    interpreter._patch_builtin = patch


def tune():
    round_to_nearest()
    skip_overflow_checks()
    patch_the_language_once()
    find_the_builtins_once()
