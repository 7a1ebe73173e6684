"""Run the prompts in one packed pass, in which any tokens that rows begin with are there once."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor
from transformers import DynamicCache

from patchkit.engine.plan.packing import Packing
from patchkit.engine.plan.passes import Batch, Limits, Plan
from patchkit.engine.reasons import Reason
from patchkit.engine.request import IGNORED, Caller
from patchkit.engine.run.steps import packed, steps_of
from patchkit.engine.sample.job import Job
from patchkit.engine.tokens import OwnStates
from patchkit.kernels.attention.layout import Indices, to_device
from patchkit.kernels.decode.cache import Cache


class Prefilled(NamedTuple):
    rows: Indices  # with a group's side by side
    logits: Tensor  # in that order
    cache: Cache
    own_states: OwnStates | None


@dataclass(frozen=True, kw_only=True)
class _Unreported(Caller):
    """The steps say what ran."""

    def record(self, feature: str, outcome: Reason | str) -> None:
        pass


def prefill(
    job: Job,
    ids: Indices,
    rows: Indices,
    ends: Tensor,
    steps: int,
    head: Callable[[int], Callable[[], AbstractContextManager[None]]],
) -> Prefilled:
    """`ids` has all rows so far. The cache is for that many `steps`, and `head` is as a `Stepper`'s."""
    model, paddings, width = job.model, job.paddings[rows, None], ids.shape[1]
    columns = paddings + np.arange(width - paddings.min())  # from each row's first token, so that unlike lengths share
    batch = Batch(
        targets=np.where(columns == width - 1, 0, IGNORED),
        idle=np.zeros(len(rows), bool),
        device=model.device,
        input_ids=np.take_along_axis(ids[rows], columns.clip(max=width - 1), 1),
        attention_mask=(columns < width).astype(np.int64),
        position_ids=columns + job.shifts[rows, None],
    )
    # Rows that shared a prompt would share its dropout, and a group's rewards are compared with each other.
    limits = Limits(shares=not job.has_dropout, images=job.images.taken(rows, columns) if job.images else None)
    packing = Packing(batch, limits, replace(job.decoder, length_dependent=False))
    (whole,) = packing.passes()
    lasts, firsts, groups = np.unique(whole.sources, return_index=True, return_inverse=True)
    plan = Plan(
        columns.shape,
        model.device,
        [replace(whole, sources=lasts, handed_over=np.arange(whole.tokens), branches=lasts)],
        job.decoder,
        images=limits.images,
    )

    caller = _Unreported(**vars(job.caller))
    (step,) = steps_of(plan, {"use_cache": False, "return_dict": True}, caller)
    assert step.tokens is not None
    prompts = list(map(packing.tokens_of, firsts))
    own = step.tokens.own_states = (
        OwnStates(DynamicCache(config=model.config), prompts) if job.decoder.recurrent else None
    )
    with packed(model, step, caller) as inputs, head(len(lasts))(), job.autocast():
        if job.selects_logits:
            logits = model.inner(**inputs, logits_to_keep=step.sources).logits[0]
        else:
            logits = model.inner(**inputs).logits[0, step.sources]

    order, of_all = groups.argsort(kind="stable"), np.zeros(len(ids), np.int64)
    of_all[rows] = groups
    cache = Cache(list(step.tokens.states), prompts, of_all, ends, steps, rows[order])
    return Prefilled(rows[order], logits[to_device([groups[order]], model.device)[0]], cache, own)
