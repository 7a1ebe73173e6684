"""Where a sharded model's weights are when `generate` is called, and how FSDP2's become whole for the length of it."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from patchkit.engine.model.describe import Model
from patchkit.engine.model.fsdp import is_sharded
from patchkit.engine.model.zero import is_gathering, is_partitioned
from patchkit.engine.provenance.origins import functions_of, home_of
from patchkit.engine.swaps import Swap
from patchkit.kernels import card
from patchkit.patcher.report import JOURNAL

WEIGHTS_SHARE = 3 / 4  # of the free memory. The rest is for the cache, whose rows run in waves if they need more.
_FSDP, _ZERO, _ENGINE = "torch.distributed.fsdp.", "deepspeed.runtime.zero.", "deepspeed.runtime.engine"


def _is_from(package: str, hook: Callable[..., Any]) -> bool:
    return any(home_of(function).startswith(package) for function in functions_of(hook))


@contextlib.contextmanager
def _without_hooks(package: str, modules: Iterable[nn.Module]) -> Iterator[None]:
    """Afterwards each is in its old place."""

    def put_back(table: Any, order: list[int], hooks: dict[int, Any]) -> None:
        table.update(hooks)
        for key in filter(table.__contains__, dict.fromkeys([*order, *table])):
            table.move_to_end(key)

    with contextlib.ExitStack() as stack:
        for module in modules:
            for table in module._forward_pre_hooks, module._forward_hooks:
                if keys := [key for key, hook in table.items() if _is_from(package, hook)]:
                    JOURNAL.swaps.add((Swap.SHARDS, f"{type(module).__name__}'s hooks"))
                    stack.callback(put_back, table, list(table), {key: table.pop(key) for key in keys})
        yield


def is_apart(root: nn.Module) -> bool:
    """Whether its forward gathers weights. To sample, TRL gathers all of ZeRO-3's and takes its hooks off."""
    states = (each.ds_status.name for each in root.parameters() if hasattr(each, "ds_status"))
    return is_sharded(root) or is_gathering(root) or (is_partitioned(root) and not {*states} <= {"AVAILABLE"})


def without_zeros_trace(root: object) -> contextlib.AbstractContextManager[None]:
    """TRL leaves one hook on, in which the first two forwards compare the ranks' traces. It drops those afterwards."""
    if isinstance(root, nn.Module) and is_partitioned(root) and not is_apart(root):
        return _without_hooks(_ZERO, [root])
    return contextlib.nullcontext()


def without_engines_timers(root: nn.Module) -> contextlib.AbstractContextManager[None]:
    """At every stage, DeepSpeed's engine times each forward and waits for the device to do so, as no capture may."""
    return _without_hooks(_ENGINE, [root])


def _groups_of(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    return list(filter(None, vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]))


def _units_of(model: Model) -> list[Any]:
    """One module of each, since several may be sharded together."""
    units: list[Any] = list(filter(is_sharded, model.description.modules))
    return list({unit._get_fsdp_state(): unit for unit in units}.values())


def can_gather(model: Model) -> bool:
    """Whether FSDP2's weights fit on this rank, and the model runs on them without the casts between its units."""
    units = _units_of(model)
    policies = [unit._get_fsdp_state()._mp_policy for unit in units]
    dtype = policies[0].param_dtype
    if any(each.param_dtype != dtype or each.output_dtype not in (None, dtype or torch.float32) for each in policies):
        return False
    absent = [group for unit in units for group in _groups_of(unit) if not group.is_unsharded]
    shards = [[each.sharded_param for each in group.fsdp_params] for group in absent]
    sizes = [sum(each.numel() * (dtype or each.dtype).itemsize for each in group) for group in shards]
    # A unit arrives in a buffer of its own, and is copied out of that.
    return sum(sizes) + 2 * max(sizes, default=0) <= WEIGHTS_SHARE * card.free_memory(model.device)


@contextlib.contextmanager
def gathered(model: Model) -> Iterator[None]:
    """Every rank must enter. Inside, the model is as if FSDP2 had never had it, and no forward is a collective.

    Afterwards a unit stays whole if it was, or if it would after any forward: the next would only gather it again.
    """
    root: Any = model.root
    root._get_fsdp_state()._lazy_init()  # as its first forward does
    with contextlib.ExitStack() as stack:
        stack.callback(model.description.refresh)
        for unit in _units_of(model):
            if any(group._reshard_after_forward and not group.is_unsharded for group in _groups_of(unit)):
                stack.callback(unit.reshard)
            unit.unshard()
        stack.enter_context(_without_hooks(_FSDP, filter(is_sharded, model.description.modules)))
        model.description.refresh()
        if root is model.inner:  # Trainer's wrapper shards it only if its own forward has ended, as in stock's loop
            stack.callback(_end_forward, root)
        yield


def _end_forward(root: Any) -> None:
    if (state := root._get_fsdp_state())._training_state.name == "FORWARD":
        state._post_forward(root, (), None)


@contextlib.contextmanager
def forward_ended(root: Any) -> Iterator[None]:
    """Trainer makes all of `generate` one forward of FSDP2's root, which an error would leave open."""
    was_idle = root._get_fsdp_state()._training_state.name == "IDLE"
    try:
        yield
    finally:
        if was_idle:
            _end_forward(root)
