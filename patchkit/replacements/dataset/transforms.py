"""TRL before 1.0 puts a transform on the dataset, which strips None from each row as it is read.

`map` then decodes every column, and writes back only what the function returns. A batched pass runs on the dataset
without its transform, and `rows` applies that to one row at a time, as stock does.
"""

from collections.abc import Callable
from typing import Any

import pyarrow as pa
from datasets import Dataset

from patchkit.replacements.dataset.functions import foreign_name
from patchkit.replacements.reasons import DatasetWhy, Reason

Transform = Callable[[dict[str, list[Any]]], dict[str, list[Any]]]


def transform_of(dataset: Dataset) -> Transform | None:
    return dataset.format["format_kwargs"].get("transform")


def obstacle(dataset: Dataset) -> Reason | None:
    """Why the rows of a batch cannot be formatted as the dataset would format each."""
    kind, transform = dataset.format["type"], transform_of(dataset)
    if kind is None:
        return None
    if transform is None:
        return DatasetWhy.DATASET_FORMAT(format=kind)
    if foreign := foreign_name(transform):
        return DatasetWhy.DATASET_TRANSFORM(name=foreign)
    if dataset._format_columns is not None or dataset.format["output_all_columns"]:
        return DatasetWhy.DATASET_COLUMNS()
    if any(map(_holds_files, dataset.data.schema.types)):
        return DatasetWhy.DATASET_MEDIA()
    return None


def _holds_files(kind: Any) -> bool:
    return pa.types.is_binary(kind) or any(_holds_files(kind.field(index).type) for index in range(kind.num_fields))


def map_batches(dataset: Dataset, function: Any, options: dict[str, Any]) -> Dataset:
    """`function` gets each batch untransformed. The result has the format of `dataset`."""
    if (transform := transform_of(dataset)) is None:
        return dataset.map(function, **options | {"batched": True})
    return map_batches(dataset.with_format(None), function, options).with_transform(transform)
