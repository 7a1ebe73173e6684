"""Sample beside other ranks, any of which may be in stock's loop. None waits for a collective that another skips.

With `synced_gpus`, stock's ranks ask each other before each step whether any is unfinished, and all run the model until
none is. The sampler answers that same question, so the two kinds of rank need not know of each other. Only to gather
FSDP2's weights must they agree.
"""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import distributed
from transformers import GenerationMixin

from patchkit.engine.context import Function, around_call, wrapped
from patchkit.engine.model.fsdp import compute_device, is_sharded
from patchkit.engine.model.rows import separate_random_state
from patchkit.engine.provenance.wrappers import inside_wrapper
from patchkit.engine.reasons import Reason, Why
from patchkit.engine.sample import shards
from patchkit.engine.sample.choice import is_rowwise
from patchkit.engine.sample.job import Job
from patchkit.engine.sample.loop import sample
from patchkit.engine.swaps import Swap

GATHERED, IN_STEP = "on weights gathered once", "in step with the other ranks"
_QUESTION = "_has_unfinished_sequences"


class Vote(enum.IntEnum):
    """The least of the ranks' holds."""

    UNKNOWN_LOOP = 0
    IN_STEP = 1
    GATHER = 2


def _has_peers() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


class Ranks:
    """For one call of `generate`."""

    def __init__(self, module: Any, may_gather: bool) -> None:
        self._module, self._may_gather = module, may_gather and is_sharded(module)
        self._must_vote, self._skips_question = False, False
        self._alarms = contextlib.ExitStack()

    @contextlib.contextmanager
    def around(self, options: dict[str, Any], is_known: bool) -> Iterator[None]:
        """A rank that does not reach the sampler votes just before its first collective, and only if it makes one."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(shards.without_zeros_trace(inside_wrapper(self._module)))
            if is_sharded(self._module):
                stack.enter_context(shards.forward_ended(self._module))
            if self._may_gather and _has_peers() and options.get("synced_gpus") in (None, True):
                self._must_vote, vote = True, Vote.IN_STEP if is_known else Vote.UNKNOWN_LOOP
                stack.enter_context(wrapped(GenerationMixin, _QUESTION, functools.partial(self._ask, vote), Swap.RANKS))
                stack.enter_context(self._alarms)
                for unit in filter(is_sharded, self._module.modules()):
                    self._alarms.enter_context(around_call(unit, functools.partial(self._call, vote), None))
            yield

    def _call(self, vote: Vote, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._agree(vote)
        return call(*args, **kwargs)

    def _ask(self, vote: Vote, stock: Function, inner: Any, is_done: bool, synced_gpus: bool, device: Any) -> bool:
        """No rank has finished when stock first asks, so the vote takes that collective's place."""
        if synced_gpus:
            self._agree(vote)
            if self._skips_question:
                self._skips_question = False
                return True
        return stock(inner, is_done, synced_gpus, device)

    def _agree(self, vote: Vote) -> Vote:
        if self._must_vote:
            self._must_vote = False
            self._alarms.close()
            votes = torch.tensor(float(vote), device=compute_device(self._module, None))
            distributed.all_reduce(votes, distributed.ReduceOp.MIN)
            vote = Vote(int(votes))
            self._skips_question = vote == Vote.IN_STEP
        return vote

    def decode(self, find: Callable[[], Job | Reason], is_synced: bool, as_stock: Function) -> Any:
        """What `generate` returns. `as_stock` takes the reason, and any of the loop's arguments that are to change."""
        self._alarms.close()
        if isinstance(job := find(), Reason):
            self._agree(Vote.IN_STEP)
            return as_stock(job)
        is_apart = shards.is_apart(job.model.root)
        if is_apart and _has_peers() and not is_synced:  # the caller sees to it that the ranks take the same steps
            self._agree(Vote.IN_STEP)
            return as_stock(Why.SHARDED_SAMPLING())

        def alone(job: Job, how: str) -> Any:
            if isinstance(result := sample(job), Reason):
                return as_stock(result, synced_gpus=False)
            job.caller.record("sampling", how)
            return result

        fits = self._may_gather and shards.can_gather(job.model)
        if self._agree(Vote.GATHER if fits else Vote.IN_STEP) == Vote.GATHER:
            with shards.gathered(job.model):
                return alone(job, GATHERED)
        if is_apart:
            if what := _out_of_step(job):
                return as_stock(Why.OUT_OF_STEP(what=what))
            caller = replace(job.caller, features=set(job.caller.features) - {"layers"})
            with _in_step(job, is_synced):
                return alone(replace(job, caller=caller, is_in_step=True), IN_STEP)
        job = replace(job, model=replace(job.model, unfused=None))  # no collective depends on which modules are called
        with shards.without_engines_timers(job.model.root):
            result = sample(job)
        if isinstance(result, Reason):
            return as_stock(result)
        while is_synced and _any_unfinished(job, is_done=True):
            pass
        return result


def _any_unfinished(job: Job, is_done: bool) -> bool:
    return getattr(job.model.inner, _QUESTION)(is_done, True, device=job.input_ids.device)


def _out_of_step(job: Job) -> str | None:
    """What would make the sampler gather weights in another order than a rank in stock's loop."""
    if job.images:
        return "images"
    if job.decoder.recurrent:
        return "recurrent layers"
    return None if all(map(is_rowwise, (*job.processors, *job.criteria))) else "a processor that may call the model"


class _Torn(Exception):
    """Memory ran out between one pass's collectives, so no smaller pass can take its place."""


@contextlib.contextmanager
def _in_step(job: Job, is_synced: bool) -> Iterator[None]:
    """Each call of the model is one of stock's passes, be it a prefill or a step. Idle ones follow until all end."""
    inner, asks_after = job.model.inner, hasattr(GenerationMixin, "_prefill")  # which runs before the first question

    def paced(call: Function, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal asks_after
        if is_synced and not asks_after:
            _any_unfinished(job, is_done=False)
        try:
            outputs = call(*args, **kwargs)
        except torch.OutOfMemoryError as error:
            raise _Torn(error) from None
        if is_synced and asks_after:
            _any_unfinished(job, is_done=False)
        asks_after = False
        return outputs

    try:
        with around_call(inner, paced, Swap.RANKS):
            yield
    except _Torn as torn:
        raise torn.args[0] from None
    with separate_random_state(job.model.device):
        while is_synced and _any_unfinished(job, is_done=True):
            with job.autocast():
                inner(input_ids=job.input_ids[:1, -1:], use_cache=False)
