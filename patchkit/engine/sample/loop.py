"""Decode a batch: all at once, or if memory is short, in waves.

A wave is some rows, from some column on. It runs their tokens so far as prompts, and draws the random numbers that the
whole batch would from there. So the tokens do not depend on how the rows are divided.
"""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchkit.engine.images.batch import placeholder_of
from patchkit.engine.model.rows import random_state, set_random_state
from patchkit.engine.reasons import Reason, Why
from patchkit.engine.run.steps import IMAGES
from patchkit.engine.sample.choice import ByProcessors, Chooser
from patchkit.engine.sample.job import Job
from patchkit.engine.sample.prefill import prefill
from patchkit.engine.sample.step import Stepper
from patchkit.engine.sample.trained_tokens import merged_once
from patchkit.kernels.attention.layout import Indices, to_device
from patchkit.kernels.backend import backend_for, imported
from patchkit.kernels.decode.cache import Rows
from patchkit.patcher.report import JOURNAL

MOST_STEPS = 2**15  # of one wave, for which its tables are made
_RECENT = 64  # random states that are kept: more steps than the host can run past the last row's end


class _Wave(NamedTuple):
    rows: Indices
    column: int
    random_state: Tensor


def sample(job: Job) -> Any | Reason:
    """What `generate` returns. With a Reason, the generator is as it was."""
    with contextlib.nullcontext() if job.is_in_step else merged_once(job.model):
        return _in_waves(job)


def _in_waves(job: Job) -> Any | Reason:
    device, (count, width) = job.model.device, job.input_ids.shape
    first = last = _Wave(np.arange(count), width, random_state(device))
    waves, chooser, stepper = [first], _chooser_for(job), Stepper(job)
    while waves:
        wave = waves.pop()
        if job.images and placeholder_of(job.model) in chooser.sequences[wave.rows, width : wave.column]:
            set_random_state(first.random_state, device)  # as a prompt's, such a token would ask for an image
            return Why.SAMPLER_MEMORY()
        states, fitted = _attempt(job, wave, chooser, stepper)
        ends = chooser.read_ends()[wave.rows]
        left = wave.rows[ends == 0] if chooser.drops_rows or ends.all() else wave.rows
        column = max(states) if len(left) else int(ends.max())
        rest = _Wave(left, column, states[column])
        if not len(left):
            last = max(last, rest, key=lambda each: each.column)
        elif fitted:
            waves.append(rest)
        elif len(wave.rows) > 1 and chooser.drops_rows:
            waves += [rest._replace(rows=half) for half in np.array_split(left, 2) if len(half)]
        else:
            set_random_state(first.random_state, device)
            return Why.SAMPLER_MEMORY()
    set_random_state(last.random_state, device)
    JOURNAL.tokens.update(sampled=int((chooser.read_ends() - width).sum()))
    stepper.report()
    job.caller.record("sampling", chooser.name)
    if job.images:
        job.caller.record("sampling", IMAGES)
    return chooser.result(last.column)


def _chooser_for(job: Job) -> Chooser:
    if backend_for(job.model.device.type) == "triton" and not job.is_in_step:  # the kernel runs past the end
        kernel = imported("patchkit.engine.sample.kernel_choice")
        if kernel.covers(job):
            return kernel.ByKernel(job)
    return ByProcessors(job)


def _attempt(job: Job, wave: _Wave, chooser: Chooser, stepper: Stepper) -> tuple[dict[int, Tensor], bool]:
    """The generator's state before each of the last columns and the next, and whether memory sufficed."""
    states = {wave.column: wave.random_state}
    set_random_state(wave.random_state, job.model.device)
    try:
        with torch.cuda.device_of(job.input_ids):
            _decode(job, wave, chooser, stepper, states)
    except torch.OutOfMemoryError:
        if not chooser.is_repeatable:
            raise
        return states, False
    finally:
        stepper.release()
    return states, True


def _decode(job: Job, wave: _Wave, chooser: Chooser, stepper: Stepper, states: dict[int, Tensor]) -> None:
    device, start = job.model.device, wave.column
    stop = min(job.max_length, start + MOST_STEPS)
    ids = chooser.sequences[:, :start].cpu().numpy()
    live, logits, cache, stepper.own_states = prefill(
        job, ids, wave.rows, chooser.dropped, stop - start - 1, stepper.head
    )
    chooser.widen(stop)
    rows = Rows(cache, live, chooser.sequences.new_zeros(len(live)), start + job.shifts[live])
    for column in range(start, stop):
        if column > start:
            if stepper.drops(rows, len(live)):
                (kept,) = to_device([np.flatnonzero(np.isin(rows.numbers, live))], device)
                rows = Rows(cache, live, rows.latest[kept], column - 1 + job.shifts[live])
            cache.advance(live)
            logits = stepper(rows)
        chooser.choose(logits, rows.rows, rows.latest, column)
        states[column + 1] = random_state(device)
        states.pop(column - _RECENT, None)
        if not len(live := chooser.live(live)):
            return
