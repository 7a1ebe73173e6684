"""Bring a prompt's completions, which GRPO and RLOO have shuffled apart, back into the same micro-batch."""

import math
import weakref
from typing import Any

import torch
from torch import Tensor
from transformers.trainer_utils import has_length

from patchkit.replacements.models.eligibility import find_parts
from patchkit.replacements.outcomes import Decline, record
from patchkit.replacements.planning.decoder import decoder_of
from patchkit.replacements.planning.losses import depends_on_grouping, has_other_inputs
from patchkit.replacements.planning.noise import pins_rows
from patchkit.replacements.planning.origins import Origins, remember, take_census
from patchkit.replacements.planning.trial import keeps_means

# For each trainer: its state and optimizer step when it last took a micro-batch, and how many that step has taken.
_TAKEN: weakref.WeakKeyDictionary[Any, tuple[Any, int, int]] = weakref.WeakKeyDictionary()


def _taken_in_this_step(trainer: Any) -> int:
    state, step, count = _TAKEN.get(trainer, (None, 0, 0))
    return count if state is trainer.state and step == trainer.state.global_step else 0


def count_micro_batch(trainer: Any, batch: dict[str, Any]) -> dict[str, Any]:
    """The trainer's own counter drifts from the optimizer's steps after a short step or an interrupted run."""
    _TAKEN[trainer] = trainer.state, trainer.state.global_step, _taken_in_this_step(trainer) + 1
    return batch


def _block(trainer: Any) -> int:
    """A number n such that each run of n micro-batches shares an optimizer step, in every iteration over them."""
    generation, accumulation = trainer.args.steps_per_generation, trainer.args.gradient_accumulation_steps
    left = getattr(trainer, "current_gradient_accumulation_steps", accumulation) - _taken_in_this_step(trainer)
    loader = trainer.callback_handler.train_dataloader
    epoch = len(loader) if has_length(loader) else 0
    return math.gcd(generation, accumulation, left, epoch, trainer._step % generation)


def _obstacle(trainer: Any, batch: dict[str, Any]) -> Decline | None:
    parts = find_parts(trainer.model_wrapped)
    decoder = parts if isinstance(parts, Decline) else decoder_of(parts, trainer)
    if isinstance(parts, Decline) or isinstance(decoder, Decline) or has_other_inputs(batch) or pins_rows(parts):
        return Decline("the rows stay padded", expected=True)
    if decoder.length_dependent:
        return Decline("RoPE's scaling depends on each micro-batch's width", expected=True)
    if _block(trainer) == 1 < trainer.args.steps_per_generation:
        return Decline("the micro-batches belong to different optimizer steps", expected=True)
    return depends_on_grouping(trainer, batch)


def _moves_means(trainer: Any, origins: Origins) -> Decline | None:
    if not origins.can_be_weighted:
        return Decline("only this rank's completions are all one token long", expected=True)
    if not keeps_means(trainer):
        return Decline("tried on a small batch, a logged mean depends on which rows share a micro-batch")
    return None


def regroup_rows(trainer: Any, batch: dict[str, Any], *, trimmed: bool = False) -> dict[str, Any]:
    """A generation batch, about to be cut into micro-batches, reordered if that is exact. Draws no random numbers.

    With `trimmed`, each micro-batch will be cut down to its longest completion.
    """
    remember(trainer, None)
    if trainer.args.steps_per_generation == 1:
        return batch
    origins = take_census(trainer, batch, trainer.args.steps_per_generation, trimmed=trimmed)
    obstacle = _obstacle(trainer, batch) or _moves_means(trainer, origins)
    record("shared-prompt", trainer, "regrouping", obstacle or "by prompt")
    if obstacle:
        return batch
    prompts = batch["prompt_ids"].masked_fill(batch["prompt_mask"] == 0, -1)
    live = (batch["advantages"] != 0).reshape(len(prompts), -1).any(1, keepdim=True)
    size = len(prompts) // trainer.args.steps_per_generation * _block(trainer)
    blocks = torch.cat([live.to(prompts), prompts], dim=1).cpu().split(size)
    order = [i * size + row for i, block in enumerate(blocks) for row in _by_prompt(block[:, 1:], block[:, 0])]
    remember(trainer, origins.after(order))
    return {name: _permuted(column, order) for name, column in batch.items()}


def _by_prompt(prompts: Tensor, live: Tensor) -> list[int]:
    """Rows group by group. Groups with no gradient come last, so that they fill whole micro-batches."""
    groups: dict[bytes, list[int]] = {}
    for row, prompt in enumerate(prompts.numpy()):
        groups.setdefault(prompt.tobytes(), []).append(row)
    return [row for rows in sorted(groups.values(), key=lambda rows: not live[rows].any()) for row in rows]


def _permuted(column: Any, order: list[int]) -> Any:
    if isinstance(column, Tensor):
        return column[order] if column.ndim else column
    return None if column is None else [column[row] for row in order]
