"""Record the stock run's samples and rewards, and give them to the other runs in place of their own."""

import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from patchkit.cli.verification.digests import digest
from patchkit.cli.verification.hooks import Wrapper, around, intercept
from patchkit.cli.verification.meter import Meter
from patchkit.cli.verification.sampling import Sampling
from patchkit.cli.verification.seeds import random_states, set_random_states

_GENERATE = "transformers.generation.utils:GenerationMixin.generate"
_GENERATE_BATCH = "transformers.generation.continuous_batching.continuous_api:ContinuousMixin.generate_batch"
_CACHES = "cache", "past_key_values"  # in a result: large, and of no use to a trainer
# From the trainer, in one release or another. None of them scores the policy, and patchkit does not ask whose they are:
# it declines when it finds a wrapper around `compute_loss`, `training_step` or their like.
_OF_A_TRAINER = """
    vllm_generation.generate vllm_client.generate vllm_client.chat llm.generate llm.chat rollout_func _tool_call_loop
    _calculate_rewards _calculate_rewards_from_functions judge.judge
"""


class Tape:
    def __init__(self, path: Path, recording: bool, meter: Meter, diverge: Callable[[str], NoReturn]) -> None:
        self.calls = 0
        self._path, self._recording, self._meter, self._diverge = path, recording, meter, diverge
        self._process, self._position, self._busy = os.getpid(), 0, False

    def install(self, sampling: Sampling) -> None:
        sampling.install()
        intercept(_GENERATE, self.wrapper("generate", sampling))
        intercept(_GENERATE_BATCH, self.wrapper("generate_batch"))

    def attach(self, trainer: Any) -> None:
        for name in _OF_A_TRAINER.split():
            owner, _, method = name.rpartition(".")
            around(getattr(trainer, owner, None) if owner else trainer, method, self.wrapper(name))
        for home in {kind.__module__ for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")}:
            around(sys.modules[home], "get_reward", self.wrapper("get_reward"))

    def wrapper(self, name: str, sampling: Sampling | None = None) -> Wrapper:
        """With `sampling`, a call that is replayed is also made, to be compared."""
        return functools.partial(self._call, name, sampling)

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        self._busy = True
        try:
            yield
        finally:
            self._busy = False

    def _call(self, name: str, sampling: Sampling | None, original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        if self._busy or os.getpid() != self._process:  # inside another such call, or in a data loader's worker
            return original(*args, **kwargs)

        def run(stocks: Any) -> Any:
            if sampling:
                return sampling.run(stocks, original, *args, **kwargs)
            with self._meter.counting("replayed"):
                return original(*args, **kwargs)

        with self.stopped(), self._meter.paused():
            self.calls += 1
            call = name, digest([args, kwargs])
            return self._record(call, run) if self._recording else self._replay(call, run if sampling else None)

    def _record(self, call: tuple[str, str], run: Callable[[Any], Any]) -> Any:
        before = random_states()
        kept = result = run(None)
        if isinstance(result, dict) and any(name in result for name in _CACHES):
            kept = type(result)(**{key: value for key, value in result.items() if key not in _CACHES})
        with self._path.open("ab") as file:
            pickle.dump((call, kept, before, random_states()), file)
        return result

    def _replay(self, call: tuple[str, str], run: Callable[[Any], Any] | None) -> Any:
        """Leaves the random generators as stock's call did, since the shuffle that follows draws on them."""
        if not self._path.exists() or self._position == self._path.stat().st_size:
            self._diverge(call[0])
        with self._path.open("rb") as file:
            file.seek(self._position)
            recorded, result, before, after = pickle.load(file)
            self._position = file.tell()
        if recorded != call:
            self._diverge(call[0])
        if run is not None:
            set_random_states(before)
            run(result)
        set_random_states(after)
        return result
