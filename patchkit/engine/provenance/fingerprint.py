"""Say which objects' attributes have changed, quickly enough for each call of a model with thousands of modules.

Each has a copy of its `__dict__`, and the interpreter compares the two.
"""

import operator
from collections.abc import Collection, Sequence
from itertools import compress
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


class Fingerprint:
    def __init__(self, objects: Sequence[Any], names: Collection[str] | None = None) -> None:
        """The values that count are those of `names`, or by default all. A new attribute always does."""
        self._objects, self._names = objects, names
        self._copies = list(map(self._copy, objects))
        self._note_empty_hooks()

    def _copy(self, holder: object) -> dict[str, Any]:
        def copied(name: str, value: Any) -> Any:
            if name in _TORCHS or name in _ZEROS or (name in KINDS and not value):
                return value
            counts = self._names is None or name in self._names or name in KINDS or isinstance(value, SCALARS)
            return _kept(value) if counts and name not in SWITCHED else _ANYTHING

        return {name: copied(name, value) for name, value in vars(holder).items()}

    def _note_empty_hooks(self) -> None:
        """Nearly all tables of hooks are empty. It is quicker to see that they still are than to compare copies."""
        self._tables = [copy[kind] for copy in self._copies for kind in KINDS if kind in copy and not copy[kind]]

    def take_changes(self) -> list[Any]:
        """The objects that have changed since it was last called."""
        places = range(len(self._objects))
        try:
            changed = list(compress(places, map(operator.ne, self._copies, map(vars, self._objects))))
        except (RuntimeError, ValueError):  # a number has become an array, which has no truth value
            changed = list(places)
        if is_hooked := any(self._tables):
            filled = set(map(id, filter(None, self._tables)))
            changed += (i for i in places if not filled.isdisjoint(map(id, self._copies[i].values())))
        is_hooked |= any(self._copies[place].get(kind) for place in changed for kind in KINDS)
        for place in changed:
            self._copies[place] = self._copy(self._objects[place])
        if is_hooked:
            self._note_empty_hooks()
        return [self._objects[place] for place in changed]
