"""Fill GRPO's and RLOO's table of completions while the GPU runs a backward pass, and not while it waits for work."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from patchkit.replacements.planning.losses import is_trls_own

# What runs between a chore's stock place and its new one. A subclass's own might read the table.
_BETWEEN = ("_generate_and_score_completions", "_prepare_inputs", "compute_loss", "_compute_loss")
_CHORES: ContextVar[list[Callable[[], object]] | None] = ContextVar("chores", default=None)


@contextlib.contextmanager
def postponing(trainer: Any) -> Iterator[None]:
    """Around a micro-batch's forward and backward. Its chores are done, in order, when the block ends."""
    chores: list[Callable[[], object]] = []
    token = _CHORES.set(chores if all(is_trls_own(trainer, method) for method in _BETWEEN) else None)
    try:
        yield
    finally:
        _CHORES.reset(token)
    for chore in chores:
        chore()


def postpone(chore: Callable[[], object]) -> None:
    """Outside `postponing`, as in evaluation, it is done at once."""
    if (chores := _CHORES.get()) is None:
        chore()
    else:
        chores.append(chore)
