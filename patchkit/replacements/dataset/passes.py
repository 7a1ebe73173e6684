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
from patchkit.replacements.outcomes import Decline, record

_OPTIONS = {"batched", "desc", "fn_kwargs", "num_proc", "remove_columns"}
_STREAM = Decline("a stream is prepared a row at a time, as it is read", expected=True)


def sft_prepare_dataset(trainer: Any, dataset: Any) -> Any:
    """An object whose `map` and `filter` return what those of `dataset` would."""
    if isinstance(dataset, IterableDataset):
        record("dataset", trainer, "streaming", _STREAM)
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
                return self._batched(partial(columns.map_columns, operation, function), options)
            if name := token_batches.tokenizer_argument(arguments):
                if not (decline := token_batches.obstacle(loose, arguments, name)):
                    return self._tokenized(token_batches.Tokenize(loose, name, transform), options)
            elif foreign := foreign_name(loose, but=VOICES):
                decline = Decline(f"it uses `{foreign}`, which is not part of TRL", expected=True)
            else:
                self._record(options, "TRL's code, in batches")
                return self._batched(partial(row_by_row, loose, transform), options)
        self._record(options, decline)
        return self.dataset.map(function, *others, **options)

    def filter(self, function: Any = None, *others: Any, **options: Any) -> Dataset:
        decline = self._obstacle(others, options)
        if decline is None and transforms.transform_of(self.dataset):
            decline = Decline("the test is of transformed rows", expected=True)
        if decline is None and (operation := columns.operation_for("filter", function)):
            self._record(options, "arrays")
            test = partial(columns.filter_columns, operation, function)
            return self.dataset.filter(test, **options | {"batched": True})
        self._record(options, decline or Decline("it filters rows by an unknown test"))
        return self.dataset.filter(function, *others, **options)

    def _obstacle(self, others: tuple[Any, ...], options: dict[str, Any]) -> Decline | None:
        if options.get("batched"):
            return Decline("it is batched already", expected=True)
        if unknown := sorted(options.keys() - _OPTIONS) or ["a positional argument"] * len(others):
            return Decline(f"a pass over the dataset is given {unknown[0]}")
        if type(self.dataset) is not Dataset:
            return Decline(f"{type(self.dataset).__name__} is a custom dataset class")
        if self.dataset.list_indexes():
            return Decline("the dataset has a search index", expected=True)
        return transforms.obstacle(self.dataset)

    def _batched(self, function: Any, options: dict[str, Any]) -> Dataset:
        return transforms.map_batches(self.dataset, function, options)

    def _tokenized(self, tokenize: token_batches.Tokenize, options: dict[str, Any]) -> Dataset:
        with contextlib.nullcontext() if options.get("num_proc") else threads.as_the_user_set_them():
            result = self._batched(tokenize, options)
        unbatched = Decline("most rows pad their text, or do more with the tokenizer than encode it", expected=True)
        self._record(options, unbatched if tokenize.alone > tokenize.together else "batched tokenizer")
        return result

    def _record(self, options: dict[str, Any], outcome: Decline | str) -> None:
        record("dataset", self.trainer, options.get("desc") or "preparing", outcome)
