"""Say which objects' attributes have changed, quickly enough for each call of a model with thousands of modules.

Each has a copy of its `__dict__`, and the interpreter compares the two.
"""

import operator
from collections.abc import Collection, Sequence
from itertools import compress, count
from typing import Any

import numpy as np
from torch import nn

from patchkit.engine.provenance.hooks import KINDS

SCALARS = (bool, int, float, str, np.generic)
# Trainers switch these between calls. What depends on one reads it when it needs it.
SWITCHED = frozenset(
    {"training", "gradient_checkpointing", "_disable_adapters", "_adapters_disabled", "_active_adapter"}
    | {"active_adapter", "use_cache", "max_seq_len_cached"}
    | {"ds_grads_remaining", "applied_pre_backward_ref_cnt"}  # ZeRO-3 counts with these
)
_TORCHS = frozenset(vars(nn.Module())) - KINDS.keys() - SWITCHED
# ZeRO-3 gives these to every module. Like torch's own, they are quickest to compare as they are.
_ZEROS = frozenset({"_original_parameters", "_external_params", "ds_external_parameters", "all_parameters"})
_ZEROS |= {"ds_recompute_parameters", "pre_bwd_fn", "post_bwd_fn"}


class _Anything:
    def __eq__(self, other: object) -> bool:
        return True


_ANYTHING = _Anything()


def _kept(value: Any) -> Any:
    """Equal to the value for as long as that stays as it is. It holds no tensor, which may be an activation."""
    if isinstance(value, dict):
        return {key: _kept(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_kept, value))
    return _ANYTHING if hasattr(type(value), "__array__") and not isinstance(value, SCALARS) else value


def _empty_hooks(copy: dict[str, Any]) -> list[Any]:
    """For each kind, the table if it is empty. Nearly all are, and to see that they still are beats comparing them."""
    return [None if table else table for table in map(copy.get, KINDS)]


class Fingerprint:
    def __init__(self, objects: Sequence[Any], names: Collection[str] | None = None) -> None:
        """The values that count are those of `names`, or by default all. A new attribute always does."""
        self._objects, self._names = objects, names
        self._copies = list(map(self._copy, objects))
        self._tables = [table for copy in self._copies for table in _empty_hooks(copy)]

    def _copy(self, holder: object) -> dict[str, Any]:
        def copied(name: str, value: Any) -> Any:
            if name in _TORCHS or name in _ZEROS or (name in KINDS and not value):
                return value
            counts = self._names is None or name in self._names or name in KINDS or isinstance(value, SCALARS)
            return _kept(value) if counts and name not in SWITCHED else _ANYTHING

        return {name: copied(name, value) for name, value in vars(holder).items()}

    def take_changes(self) -> list[Any]:
        """The objects that have changed since it was last called."""
        places, each = range(len(self._objects)), len(KINDS)
        try:
            changed = set(compress(places, map(operator.ne, self._copies, map(vars, self._objects))))
        except (RuntimeError, ValueError):  # a number has become an array, which has no truth value
            changed = set(places)
        if any(self._tables):
            changed.update(filled // each for filled in compress(count(), self._tables))
        for place in changed:
            self._copies[place] = self._copy(self._objects[place])
            self._tables[place * each : (place + 1) * each] = _empty_hooks(self._copies[place])
        return [self._objects[place] for place in sorted(changed)]
