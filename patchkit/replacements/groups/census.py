"""Weight each regrouped row as the micro-batch that stock gives it would, so that the logged means are stock's.

TRL logs the average of its micro-batches' means. Rows move only within an optimizer step, so if each token counts for
one over the size of its stock micro-batch, the values of a step add up to stock's. A mean over rows needs no weights,
since all micro-batches have as many.

Where TRL adds up the ranks' sums and counts, a rank that has regrouped gives stock's count, and a sum that is scaled
to suit. So a rank that has not runs stock's formula.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from patchkit.engine.images import pixels
from patchkit.engine.model.text import TYPES

# Which positions a mean is over: the loss's tokens; those of them with a log-prob from the sampler; and the loss's
# tokens, except that in a micro-batch one token wide GRPO counts every row.
_TOKENS, _SAMPLED, _TOKENS_OR_ROWS = range(3)


@dataclass(frozen=True)
class Census:
    """Stock's micro-batches of one generation batch. Each tensor's first dimension is the kind of mean."""

    batch: dict[str, Any]  # in stock's order
    step: int  # the optimizer step in which it was made
    counted: Tensor  # [kinds, micro-batches, rows, positions], in the order in which the rows are trained on
    homes: Tensor  # [micro-batches, rows]: stock's micro-batch for each
    counts: Tensor  # [kinds, micro-batches], on this rank
    totals: Tensor  # the same over all ranks
    widths: list[int]  # of each one's completions
    trimmed: bool  # to the longest of them
    routing_sums: dict[int, Tensor] = field(default_factory=dict)  # by micro-batch, as `balancing` has met them

    def after(self, order: list[int]) -> "Census":
        """Once the rows are in that order."""
        index = torch.tensor(order[: self.homes.numel()], device=self.homes.device).view_as(self.homes)
        return replace(self, counted=self.counted.flatten(1, 2)[:, index], homes=self.homes.flatten()[index])

    def stocks_micro_batches(self) -> list[dict[str, Any]]:
        rows, full = self.homes.shape[1], self.counted.shape[-1]

        def trimmed(name: str, column: Any, width: int) -> Any:
            if name in pixels.NAMES:
                return column and torch.cat(column)
            if name in TYPES and column is not None:  # which cover the prompts too
                return column[:, : column.shape[1] - full + width]
            is_per_token = isinstance(column, Tensor) and column.shape[1:2] == (full,) and not name.startswith("prompt")
            return column[:, :width] if is_per_token else column

        parts = (rows_of(self.batch, list(range(i * rows, (i + 1) * rows))) for i in range(len(self.widths)))
        return [
            {name: trimmed(name, column, width) for name, column in part.items()}
            for part, width in zip(parts, self.widths, strict=True)
        ]

    @property
    def can_be_weighted(self) -> bool:
        """GRPO takes a batch one token wide for one value a row, which gets no weight."""
        totals = self.totals[_TOKENS_OR_ROWS]
        return max(self.widths) > 1 or bool((totals == totals[0]).all())


def rows_of(batch: dict[str, Any], rows: list[int]) -> dict[str, Any]:
    def picked(column: Any) -> Any:
        if isinstance(column, Tensor):
            return column[rows] if column.ndim else column
        return None if column is None else [column[row] for row in rows]

    return {name: picked(column) for name, column in batch.items()}


def take_census(trainer: Any, batch: dict[str, Any], parts: int, *, trimmed: bool) -> Census:
    """Before `batch` is cut into that many parts. Every rank must call this, whether or not it will regroup."""
    device = trainer.accelerator.device
    if not isinstance(present := batch.get("completion_mask"), Tensor):  # a subclass may have columns of its own
        present = torch.zeros(len(batch.get("advantages", ())), 1)
    rows, width = len(present) // parts, present.shape[1]

    def cut(column: Any, default: Tensor) -> Tensor:
        column = column if isinstance(column, Tensor) and column.shape == present.shape else default
        return column[: parts * rows].to(device).unflatten(0, (parts, rows))

    real = cut(present, present) != 0
    tokens = real & (cut(batch.get("tool_mask"), present) != 0) if hasattr(trainer, "tools") else real
    sampled = tokens & ~cut(batch.get("sampling_per_token_logps"), present).isnan()
    positions = torch.arange(width, device=device)
    widths = torch.full((parts,), width, device=device)
    if trimmed:
        multiple = trainer.pad_to_multiple_of or 1
        widths = (((real.any(1) * positions).amax(1) // multiple + 1) * multiple).clamp(max=width)
    counted = torch.stack([tokens, sampled, torch.where(widths[:, None, None] == 1, positions == 0, tokens)])
    counts = counted.sum((2, 3), dtype=torch.int32)
    homes = torch.arange(parts, device=device)[:, None].expand(parts, rows)
    totals = trainer.accelerator.reduce(counts, reduction="sum")
    return Census(batch, trainer.state.global_step, counted, homes, counts, totals, widths.tolist(), trimmed)


def gather_lengths(trainer: Any, prompts: Tensor, completions: Tensor) -> tuple[Tensor, ...]:
    """Two of stock's collective calls as one of half the bytes, which pays for the census's."""
    both = trainer.accelerator.gather(torch.stack([prompts, completions], 1).int())
    return both.to(prompts.dtype).unbind(1)


def remember(trainer: Any, census: Census | None) -> None:
    """For the micro-batches that the trainer is about to buffer. None if they are stock's."""
    trainer._patchkit_census = census


def census_of(trainer: Any) -> Census | None:
    return getattr(trainer, "_patchkit_census", None)


def least_width(trainer: Any) -> int:
    """To which a micro-batch may be trimmed. At 1 GRPO would count rows, which is right only if stock always does."""
    return 1 if (census := census_of(trainer)) is None else min(2, max(census.widths))


def added_padding(trainer: Any) -> int:
    """How many more positions the micro-batch in training has than stock's."""
    if (census := census_of(trainer)) is None or not trainer._buffered_inputs:
        return 0
    index = trainer._step % len(census.widths)
    rows, width = trainer._buffered_inputs[index]["completion_ids"].shape
    return int(rows * (width - census.widths[index]))


class Place(NamedTuple):
    census: Census
    number: int

    def mean(self, values: Tensor, kind: int, sizes: Tensor) -> Tensor:
        counted = self.census.counted[kind, self.number, :, : values.shape[1]]
        sums = values.detach().where(counted, 0).sum(1, dtype=torch.float32)
        return (sums / sizes[kind, self.census.homes[self.number]].clamp(min=1)).sum()


def place_of(trainer: Any, inputs: dict[str, Any]) -> Place | None:
    """None unless this is a regrouped micro-batch."""
    if (census := census_of(trainer)) is None:
        return None
    return next((Place(census, i) for i, batch in enumerate(trainer._buffered_inputs or ()) if batch is inputs), None)


def _local(kind: int, trainer: Any, inputs: dict[str, Any], stock: Tensor, values: Tensor) -> Tensor:
    place = place_of(trainer, inputs)
    return stock if place is None else place.mean(values, kind, place.census.counts).to(stock.dtype)


def _pooled(kind: int, trainer: Any, inputs: dict[str, Any], values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    if (place := place_of(trainer, inputs)) is None:
        return (values * mask).sum(), mask.sum().float()
    counts, totals = place.census.counts, place.census.totals
    total = place.mean(values, kind, totals) * totals[kind, place.number].clamp(min=1)
    return total, counts[kind, place.number].float()


def token_mean(trainer: Any, inputs: dict[str, Any], stock: Tensor, values: Tensor) -> Tensor:
    """In place of `stock`, which is the mean of `values` over this rank's tokens."""
    return _local(_TOKENS, trainer, inputs, stock, values)


def sampled_mean(trainer: Any, inputs: dict[str, Any], stock: Tensor, values: Tensor) -> Tensor:
    """The same, over those to which the sampler gave a log-prob."""
    return _local(_SAMPLED, trainer, inputs, stock, values)


def token_sums(trainer: Any, inputs: dict[str, Any], values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """This rank's sum and count, for a mean over the tokens of all ranks."""
    return _pooled(_TOKENS, trainer, inputs, values, mask)


def token_or_row_sums(trainer: Any, inputs: dict[str, Any], values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The same, where stock counts the rows of a micro-batch that is one token wide."""
    return _pooled(_TOKENS_OR_ROWS, trainer, inputs, values, mask)
