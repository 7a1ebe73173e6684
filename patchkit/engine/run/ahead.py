"""Plan and launch a micro-batch while the last one's backward pass is still on the GPU.

A plan needs the batch on the host, and a copy on the main stream would wait for that whole backward pass. So what a
trainer does before it calls the model, and then that copy, run on another stream. The model never does.
Numbers that are only logged or checked are read when the last backward pass has been launched.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from patchkit.engine import context

Use = Callable[[Any], None]


@functools.cache
def _streams(device: torch.device) -> tuple[torch.cuda.Stream, ...]:
    """Two, because the backward pass may still read what its micro-batch has allocated on one."""
    return tuple(torch.cuda.Stream(device, priority=-1) for _ in range(2))


class Ahead:
    """For a run of micro-batches whose tensors all exist by the time that the first is scored."""

    def __init__(self, device: torch.device) -> None:
        self._main, self._streams = torch.cuda.current_stream(device), _streams(device)
        self._aside: torch.cuda.Stream | None = None
        self._has_begun = self.is_ready = False
        self._unread: list[tuple[Tensor, Use]] = []
        self._made = torch.cuda.Event()

    @contextlib.contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        """It starts on another stream if the last one was scored by the engine, which is where this one comes back."""
        if self.is_ready:
            self._aside = self._streams[0]
            torch.cuda.set_stream(self._aside)
        self.is_ready = False
        try:
            with context.using(ahead=self):
                yield
            if is_last:
                self.settle()
        finally:
            self.rejoin()
            self._streams[0].wait_stream(self._main)
            self._streams = self._streams[::-1]

    def later(self, scalar: Tensor, use: Use) -> None:
        if scalar.device != self._main.device:
            return use(scalar.item())
        self._made.record(self._main)
        return self._unread.append((scalar.detach(), use))

    def settle(self) -> None:
        unread, self._unread = self._unread, []
        with torch.cuda.stream(self._streams[0]):
            self._made.wait()
            for scalar, use in unread:
                use(scalar.item())

    def rejoin(self) -> torch.cuda.Stream | None:
        aside, self._aside = self._aside, None
        if aside is not None:
            torch.cuda.set_stream(self._main)
            self._main.wait_stream(aside)
        return aside

    def score(self) -> torch.cuda.Stream | None:
        if not self._has_begun:
            self._streams[1].wait_stream(self._main)
        self._has_begun = self.is_ready = True
        return self.rejoin()


def reader() -> Callable[[Tensor, Use], None]:
    """It hands a tensor's number to a function: at once, or else in order and before the optimizer's step."""
    ahead = context.current().ahead
    return (lambda scalar, use: use(scalar.item())) if ahead is None else ahead.later


def rejoin() -> None:
    """Before anything calls a model."""
    if (ahead := context.current().ahead) is not None:
        ahead.rejoin()


def rejoin_to_score() -> contextlib.AbstractContextManager[object]:
    """As `rejoin`. Inside what it returns, tensors that exist by now can be read without waiting."""
    ahead = context.current().ahead
    aside = None if ahead is None else ahead.score()
    return contextlib.nullcontext() if aside is None else torch.cuda.stream(aside)
