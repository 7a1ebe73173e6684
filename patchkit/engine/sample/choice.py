"""From the live rows' logits to their tokens, with the random numbers that `generate` draws for the whole batch."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from transformers.generation import GenerateDecoderOnlyOutput

from patchkit.engine.provenance.origins import is_foreign, package_of
from patchkit.engine.provenance.reach import foreign_behind
from patchkit.engine.sample.job import Job
from patchkit.kernels.attention.layout import Indices


class Chooser(ABC):
    """It holds the batch's tokens so far. A row's entry of `ends` is 0 until the row has ended, and then its length."""

    name: str  # for the report
    drops_rows = True  # so they may also run in waves
    is_repeatable = True  # so stock may start again

    def __init__(self, job: Job) -> None:
        pad = job.config._pad_token_tensor
        self.job, self.pad, self.sequences = job, 0 if pad is None else int(pad), job.input_ids.long()
        self.ends = self.dropped = self.sequences.new_zeros(len(self.sequences))  # the second are for the cache

    def widen(self, width: int) -> None:
        if width > self.sequences.shape[1]:
            added = self.sequences.new_full((len(self.ends), width - self.sequences.shape[1]), self.pad)
            self.sequences = torch.cat([self.sequences, added], 1)

    @abstractmethod
    def choose(self, logits: Tensor, rows: Tensor, latest: Tensor, column: int) -> None:
        """Fills that column of the `rows`, and puts the tokens in `latest` too."""

    @abstractmethod
    def live(self, rows: Indices) -> Indices:
        """Those that must still run, as far as the host knows."""

    def read_ends(self) -> Indices:
        """Waits for the device."""
        return self.ends.cpu().numpy().copy()

    def result(self, width: int) -> Any:
        sequences = self.sequences[:, :width].clone(memory_format=torch.contiguous_format)
        return GenerateDecoderOnlyOutput(sequences) if self.job.config.return_dict_in_generate else sequences


def is_rowwise(step: object) -> bool:
    """Whether this processor or criterion is transformers' own, looks at one row at a time, and remembers nothing."""
    kind, state = type(step), getattr(step, "__dict__", {})
    if package_of(kind.__module__) != "transformers" or is_foreign(step) or foreign_behind(kind, ("__call__",)):
        return False
    return "state" not in state and not any(map(callable, state.values()))


class ByProcessors(Chooser):
    """Runs transformers' processors and criteria on the whole batch, and so waits for the device at each token."""

    name = "transformers' processors"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        asked = job.config.return_dict_in_generate
        self._scores: tuple[Tensor, ...] | None = () if asked and job.config.output_scores else None
        self._logits: tuple[Tensor, ...] | None = () if asked and job.config.output_logits else None
        self._pads = any(hasattr(each, "eos_token_id") for each in job.criteria)
        # Stock goes on running a row that has ended. So must we, if anything can see that row's logits or tokens.
        is_seen = self._scores is not None or self._logits is not None or (not self._pads and len(job.criteria) > 1)
        self.is_repeatable = all(map(is_rowwise, (*job.processors, *job.criteria)))
        self.drops_rows = self.is_repeatable and not is_seen
        self.dropped = self.ends if self.drops_rows else torch.zeros_like(self.ends)

    def choose(self, logits: Tensor, rows: Tensor, latest: Tensor, column: int) -> None:
        job = self.job
        whole = logits.new_zeros(len(self.ends), logits.shape[1], dtype=torch.float32).index_copy_(
            0, rows, logits.float()
        )
        scores = job.processors(self._up_to(column), whole)
        self._scores = None if self._scores is None else (*self._scores, scores)
        self._logits = None if self._logits is None else (*self._logits, whole)
        if job.config.do_sample:
            tokens = torch.multinomial(nn.functional.softmax(scores, dim=-1), num_samples=1).squeeze(1)
        else:
            tokens = torch.argmax(scores, dim=-1)
        tokens = tokens.masked_fill(self.ends != 0, self.pad) if self._pads else tokens
        self.sequences[rows, column] = latest.copy_(tokens[rows])
        has_ended = job.criteria(self._up_to(column + 1), self._scores) & (self.ends == 0)
        self.ends[rows] += has_ended[rows] * (column + 1)

    def _up_to(self, column: int) -> Tensor:
        return self.sequences[:, :column].clone(memory_format=torch.contiguous_format)

    def live(self, rows: Indices) -> Indices:
        running = rows[self.read_ends()[rows] == 0]
        return running if self.drops_rows or not len(running) else rows

    def result(self, width: int) -> Any:
        if isinstance(result := super().result(width), Tensor):
            return result
        return GenerateDecoderOnlyOutput(result.sequences, self._scores, self._logits)
