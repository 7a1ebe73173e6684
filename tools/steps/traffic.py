"""Count collective calls at torch's dispatcher. All pass through it: those from Python, and DDP's from C++."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

_LOCAL = "check_for_nan", "monitored_barrier_"  # the first is no collective, and the second is torch's own check


class Call(NamedTuple):
    name: str
    bytes: int  # of the whole tensor: what is reduced, or what a gather returns


_listeners: list[list[Call]] = []


def _counted(name: str, operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if _listeners:
        sizes = (sum(leaf.nbytes for leaf in tree_leaves(each) if torch.is_tensor(leaf)) for each in args)
        _listeners[-1].append(Call(name.strip("_"), max(sizes)))
    return operator.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)


@functools.cache
def _listen() -> Any:
    library = torch.library.Library("c10d", "IMPL")
    for space, _, name in (each.partition("::") for each in torch._C._dispatch_get_all_op_names()):
        if space == "c10d" and name not in _LOCAL:
            kernel = functools.partial(_counted, name, getattr(torch.ops.c10d, name).default)
            library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library


@contextlib.contextmanager
def counting() -> Iterator[list[Call]]:
    """This process's calls meanwhile, but for those in an inner `counting`."""
    _listen()
    _listeners.append([])
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()
