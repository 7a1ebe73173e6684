"""TRL's per-token loops as array operations, each beside the one form of function that it stands for.

An operation returns None for a batch that is not plain lists of integers, and TRL's function then runs on that batch.
"""

import ast
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from datasets.formatting.formatting import LazyBatch
from numpy.typing import NDArray

from patchkit.replacements.dataset.functions import form, form_of
from patchkit.replacements.dataset.rows import Columns, row_by_row, rows_of

_IGNORED = -100
Operation = Callable[..., Any]


class _Lists(NamedTuple):
    values: NDArray[Any]
    lengths: NDArray[np.int64]

    def offsets(self) -> NDArray[np.int64]:
        return np.concatenate([[0], np.cumsum(self.lengths)])

    def arrow(self, kind: Any = pa.ListArray) -> Any:
        return kind.from_arrays(self.offsets(), self.values)


def _read(table: Any, name: str) -> _Lists | None:
    if name not in table.column_names or not isinstance(table[name].type, pa.ListType | pa.LargeListType):
        return None
    lists = table[name].combine_chunks()
    values = lists.flatten()
    if not (pa.types.is_integer(values.type) or pa.types.is_boolean(values.type)) or values.type == pa.uint64():
        return None
    if lists.null_count or values.null_count or not len(values):  # from no values, stock would infer no type
        return None
    return _Lists(values.to_numpy(zero_copy_only=False), np.diff(lists.offsets.to_numpy()).astype(np.int64))


_LABELS = """
def f(row, names):
    masks = [row[name] for name in names]
    labels = [token if all(bits) else -100 for token, *bits in zip(row["input_ids"], *masks, strict=False)]
    return {"labels": labels}
"""


def _labels(table: Any, names: list[str]) -> Columns | None:
    tokens = _read(table, "input_ids")
    if tokens is None or tokens.values.dtype == bool or "labels" in table.column_names:
        return None
    labels = tokens.values.astype(np.int64)
    for name in names:
        mask = _read(table, name)
        if mask is None or not np.array_equal(mask.lengths, tokens.lengths):
            return None
        labels[mask.values == 0] = _IGNORED
    return {"labels": _Lists(labels, tokens.lengths).arrow()}


_TRUNCATE = """
def f(row, part):
    return {"input_ids": row["input_ids"][part], "labels": row["labels"][part]}
"""


def _truncate(table: Any, part: object) -> Columns | None:
    if not isinstance(part, slice) or part.step is not None:
        return None
    result = {}
    for name in "input_ids", "labels":
        if (lists := _read(table, name)) is None:
            return None
        pieces = [row[part] for row in np.split(lists.values, lists.offsets()[1:-1])]
        kind = pa.ListArray if pa.types.is_list(table[name].type) else pa.LargeListArray
        result[name] = _Lists(np.concatenate(pieces), np.array([len(piece) for piece in pieces])).arrow(kind)
    return result


_HAS_LABELS = """
def f(row):
    return any(label != -100 for label in row["labels"])
"""


def _has_labels(table: Any) -> list[bool] | None:
    if (labels := _read(table, "labels")) is None:
        return None
    before = np.searchsorted(np.flatnonzero(labels.values.astype(np.int64, copy=False) != _IGNORED), labels.offsets())
    return (np.diff(before) > 0).tolist()


def _form(source: str) -> str:
    (definition,) = ast.parse(source).body
    assert isinstance(definition, ast.FunctionDef)
    return form(definition)


_OPERATIONS: dict[tuple[str, str | None], Operation] = {
    ("map", _form(_LABELS)): _labels,
    ("map", _form(_TRUNCATE)): _truncate,
    ("filter", _form(_HAS_LABELS)): _has_labels,
}


def operation_for(method: str, function: object) -> Operation | None:
    """The array operation that does what `function` does, as the argument of that method of a dataset."""
    return _OPERATIONS.get((method, form_of(function))) if isinstance(function, FunctionType) else None


def _apply(operation: Operation, function: FunctionType, batch: LazyBatch, arguments: dict[str, Any]) -> Any:
    bound = inspect.signature(function).bind(batch.pa_table, **arguments)
    bound.apply_defaults()
    return operation(*bound.args)


def map_columns(operation: Operation, function: FunctionType, batch: LazyBatch, /, **arguments: Any) -> Columns | None:
    if (result := _apply(operation, function, batch, arguments)) is None:
        return row_by_row(function, None, batch, **arguments)
    batch.update(result)  # `map` refuses Arrow arrays as a result, but passes them on from its input
    return {}


def filter_columns(operation: Operation, function: FunctionType, batch: LazyBatch, /, **arguments: Any) -> list[bool]:
    result = _apply(operation, function, batch, arguments)
    return [function(row, **arguments) for row in rows_of(batch)] if result is None else result
