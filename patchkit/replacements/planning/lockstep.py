"""Skip zero rows under FSDP, where all ranks must make the same forward and backward passes.

Each rank always makes one pass with a backward, and either all of them add a pass without one, or none does. A rank
that skipped alone would gain nothing anyway, because it waits for the others at every layer.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from patchkit.replacements.models.eligibility import find_parts
from patchkit.replacements.models.probing import ordinary_ids
from patchkit.replacements.outcomes import Decline
from patchkit.replacements.planning.losses import has_other_inputs
from patchkit.replacements.planning.noise import separate_random_state


@dataclass
class _Promise:
    kept: bool = False


_SECOND_PASS: ContextVar[_Promise | None] = ContextVar("second_pass", default=None)


@contextlib.contextmanager
def in_step(trainer: Any, batch: dict[str, Any], idle: Tensor) -> Iterator[Tensor | Decline]:
    """Around the scoring of a micro-batch. Yields those of the `idle` rows that this rank may set apart."""
    parts = find_parts(trainer.model)
    is_plain = not isinstance(parts, Decline) and not parts.has_foreign_code  # which must not see a made-up pass
    able = is_plain and len(idle) > 1 and not has_other_inputs(batch)
    willing = (2 * idle.sum() >= len(idle)) & able  # for fewer, gathering the weights again is not worth it
    if trainer.accelerator.reduce((~willing).long(), "sum") or isinstance(parts, Decline):
        yield Decline("under FSDP, every rank needs an advantage of 0 in half its rows", expected=True)
        return
    promise = _Promise()
    token = _SECOND_PASS.set(promise)
    try:
        yield torch.cat([idle[:1] & ~idle.all(), idle[1:]])
    finally:
        _SECOND_PASS.reset(token)
    if not promise.kept:  # this rank's batch could not be split after all
        with torch.no_grad(), separate_random_state(parts.device):
            trainer.model(input_ids=ordinary_ids(parts, 1, 2), use_cache=False)


def note_second_pass() -> None:
    if promise := _SECOND_PASS.get():
        promise.kept = True
