"""Call a function of one row on each row of a batch, with the result that an unbatched `Dataset.map` would write.

`map` writes 1,000 rows at a time either way, so it infers the same types from the same values.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from datasets.formatting.formatting import LazyBatch, LazyRow

from patchkit.replacements.dataset.transforms import Transform

Columns = Mapping[str, Any]


class Row(LazyRow):
    """A column is decoded, for the whole batch, when a row first reads it. The others stay in Arrow."""

    def __init__(self, batch: LazyBatch, index: int) -> None:
        self.data = dict.fromkeys(batch.data)
        self.keys_to_format = set(batch.data)
        self._batch, self._index = batch, index

    def format(self, key: str) -> Any:
        return self._batch[key][self._index]


def unread(batch: LazyBatch) -> LazyBatch:
    """The same rows, to be decoded anew. Nothing that is done to them shows in `batch`."""
    return LazyBatch(batch.pa_table, batch.formatter)


def rows_of(batch: LazyBatch, transform: Transform | None = None) -> list[Any]:
    indices = range(batch.pa_table.num_rows)
    if transform is None:
        return [Row(batch, index) for index in indices]
    columns = dict(unread(batch))
    singles = (transform({key: [column[index]] for key, column in columns.items()}) for index in indices)
    return [{key: column[0] for key, column in single.items()} for single in singles]


def gather(batch: LazyBatch, rows: Sequence[Any], outputs: Sequence[Any]) -> Columns | None:
    """What a batched function returns, given what the unbatched one returned for each row, and did to it."""
    if outputs[0] is None:
        return None
    if not isinstance(rows[0], Row):  # what was done to a transformed row counts only if it was returned
        rows = rows_of(batch)
    for row, output in zip(rows, outputs, strict=True):
        if output is not row:
            row.update(output)
    for key in batch.keys() - rows[0].keys():
        del batch[key]
    for key in rows[0]:
        if not all(key in row.keys_to_format for row in rows):
            batch[key] = [row[key] for row in rows]
    # `remove_columns` applies to a returned input, but not to the keys of a new dictionary.
    return batch if isinstance(outputs[0], Row) else {key: batch[key] for key in outputs[0]}


def row_by_row(
    function: Callable[..., Any], transform: Transform | None, batch: LazyBatch, /, **arguments: Any
) -> Columns | None:
    rows = rows_of(batch, transform)
    return gather(batch, rows, [function(row, **arguments) for row in rows])
