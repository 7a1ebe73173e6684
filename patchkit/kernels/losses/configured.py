"""A loss function as a module."""

import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor


def check_names(function: Callable[..., Any], names: Iterable[str], others: Collection[str] = ()) -> None:
    """Each must be a keyword of `function`, or one of the `others` that it takes."""
    if unknown := [name for name in names if name not in others]:
        own = inspect.unwrap(function).__kwdefaults__
        if unknown := [name for name in unknown if name not in own]:
            raise TypeError(f"unknown option {', '.join(unknown)}; the options are {', '.join([*own, *others])}")


class Configured(torch.nn.Module):
    """Holds a function's keywords. Tensors among them are buffers, so that they follow the module's device."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any], others: Collection[str] = ()) -> None:
        super().__init__()
        check_names(function, options, others)
        self.options = {name: value for name, value in options.items() if not isinstance(value, Tensor)}
        for name in options.keys() - self.options.keys():
            self.register_buffer(name, options[name])

    def keywords(self, overrides: dict[str, Any]) -> dict[str, Any]:
        return self.options | dict(self._buffers) | overrides

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.options.items())
