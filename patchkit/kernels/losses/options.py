"""What every public loss does with its keywords before it looks at them."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

P = ParamSpec("P")
T = TypeVar("T")


def public_loss(*others: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """For a function whose options are its keyword-only parameters and `others`. They become its `option_names`."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        parameters = inspect.signature(function).parameters.values()
        inputs = {p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD}
        options = dict.fromkeys([*(p.name for p in parameters if p.kind is p.KEYWORD_ONLY), *others])

        @functools.wraps(function)
        def checked(*args: Any, **keywords: Any) -> T:
            check_names(keywords.keys() - inputs, options)
            keywords = {name: x.item() if isinstance(x, np.generic) else x for name, x in keywords.items()}
            if not isinstance(keywords.get("ignore_index", 0), int):
                raise TypeError(f"ignore_index must be an int, not {type(keywords['ignore_index']).__name__}")
            return function(*args, **keywords)

        public = torch.compiler.disable(checked)
        public.option_names = options
        return public

    return decorate


def check_names(names: Iterable[str], options: Collection[str]) -> None:
    if unknown := sorted(name for name in names if name not in options):
        raise TypeError(f"unknown option {', '.join(unknown)}; the options are {', '.join(options)}")
