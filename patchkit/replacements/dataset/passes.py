"""`map` and `filter` for functions of one row, run a batch at a time wherever the result is the same."""

import contextlib
from dataclasses import dataclass
from functools import partial
from typing import Any

from datasets import Dataset, IterableDataset

from patchkit.replacements.dataset import columns, threads, token_batches, transforms
from patchkit.replacements.dataset.closures import detached
from patchkit.replacements.dataset.functions import VOICES, foreign_name
from patchkit.replacements.dataset.rows import row_by_row
from patchkit.replacements.reasons import DatasetWhy, Reason, record

_OPTIONS = {"batched", "desc", "fn_kwargs", "num_proc", "remove_columns"}


def sft_prepare_dataset(trainer: Any, dataset: Any) -> Any:
    """An object whose `map` and `filter` return what those of `dataset` would."""
    if isinstance(dataset, IterableDataset):
        record("dataset", trainer, "streaming", DatasetWhy.DATASET_STREAM())
    return _Passes(trainer, dataset) if isinstance(dataset, Dataset) else dataset


@dataclass(frozen=True)
class _Passes:
    trainer: Any
    dataset: Dataset

    def map(self, function: Any = None, *others: Any, **options: Any) -> Dataset:
        arguments = options.get("fn_kwargs") or {}
        if not (decline := self._obstacle(others, options)):
            transform, loose = transforms.transform_of(self.dataset), detached(function)
            if transform is None and (operation := columns.operation_for("map", function)):
                self._record(options, "arrays")
                return transforms.map_batches(self.dataset, partial(columns.map_columns, operation, function), options)
            if name := token_batches.tokenizer_argument(arguments):
                if not (decline := token_batches.obstacle(loose, arguments, name)):
                    return self._tokenized(token_batches.Tokenize(loose, name, transform), options)
            elif foreign := foreign_name(loose, but=VOICES):
                decline = DatasetWhy.DATASET_FUNCTION(name=foreign)
            else:
                self._record(options, "TRL's code, in batches")
                return transforms.map_batches(self.dataset, partial(row_by_row, loose, transform), options)
        self._record(options, decline)
        return self.dataset.map(function, *others, **options)

    def filter(self, function: Any = None, *others: Any, **options: Any) -> Dataset:
        decline = self._obstacle(others, options)
        if decline is None and transforms.transform_of(self.dataset):
            decline = DatasetWhy.DATASET_TRANSFORMED_FILTER()
        if decline is None and (operation := columns.operation_for("filter", function)):
            self._record(options, "arrays")
            test = partial(columns.filter_columns, operation, function)
            return self.dataset.filter(test, **options | {"batched": True})
        self._record(options, decline or DatasetWhy.DATASET_FILTER())
        return self.dataset.filter(function, *others, **options)

    def _obstacle(self, others: tuple[Any, ...], options: dict[str, Any]) -> Reason | None:
        if options.get("batched"):
            return DatasetWhy.DATASET_BATCHED()
        if unknown := sorted(options.keys() - _OPTIONS) or ["a positional argument"] * len(others):
            return DatasetWhy.DATASET_ARGUMENT(argument=unknown[0])
        if type(self.dataset) is not Dataset:
            return DatasetWhy.DATASET_CLASS(name=type(self.dataset).__name__)
        if self.dataset.list_indexes():
            return DatasetWhy.DATASET_INDEX()
        return transforms.obstacle(self.dataset)

    def _tokenized(self, tokenize: token_batches.Tokenize, options: dict[str, Any]) -> Dataset:
        with contextlib.nullcontext() if options.get("num_proc") else threads.as_the_user_set_them():
            result = transforms.map_batches(self.dataset, tokenize, options)
        is_batched = tokenize.together >= tokenize.alone
        self._record(options, "batched tokenizer" if is_batched else DatasetWhy.TOKENIZER_UNBATCHED())
        return result

    def _record(self, options: dict[str, Any], outcome: Reason | str) -> None:
        record("dataset", self.trainer, options.get("desc") or "preparing", outcome)
