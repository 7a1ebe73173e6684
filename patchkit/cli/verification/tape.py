"""Record the stock run's samples and rewards, and give them to the other runs in place of their own."""

import functools
import os
import pickle
import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch

from patchkit.cli.verification.digests import digest
from patchkit.cli.verification.hooks import Wrapper, around, intercept
from patchkit.cli.verification.meter import Meter

_SAMPLERS = (
    "transformers.generation.utils:GenerationMixin.generate",
    "transformers.generation.continuous_batching.continuous_api:ContinuousMixin.generate_batch",
)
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

    def install(self) -> None:
        for target in _SAMPLERS:
            intercept(target, self.wrapper(target.rpartition(".")[2]))

    def attach(self, trainer: Any) -> None:
        for name in _OF_A_TRAINER.split():
            owner, _, method = name.rpartition(".")
            around(getattr(trainer, owner, None) if owner else trainer, method, self.wrapper(name))
        for home in {kind.__module__ for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")}:
            around(sys.modules[home], "get_reward", self.wrapper("get_reward"))

    def wrapper(self, name: str) -> Wrapper:
        return functools.partial(self._call, name)

    def _call(self, name: str, original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        if self._busy or os.getpid() != self._process:  # inside another such call, or in a data loader's worker
            return original(*args, **kwargs)
        self._busy = True
        try:
            with self._meter.paused():
                self.calls += 1
                call = name, digest([args, kwargs])
                return self._record(call, original(*args, **kwargs)) if self._recording else self._replay(call)
        finally:
            self._busy = False

    def _record(self, call: tuple[str, str], result: Any) -> Any:
        kept = result
        if isinstance(result, dict) and "past_key_values" in result:  # large, and of no use to a trainer
            kept = type(result)(**{key: value for key, value in result.items() if key != "past_key_values"})
        on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        with self._path.open("ab") as file:
            pickle.dump((call, kept, random.getstate(), np.random.get_state(), torch.get_rng_state(), on_gpu), file)
        return result

    def _replay(self, call: tuple[str, str]) -> Any:
        """Leaves the random generators as the real call did, since the shuffle that follows draws on them."""
        if not self._path.exists() or self._position == self._path.stat().st_size:
            self._diverge(call[0])
        with self._path.open("rb") as file:
            file.seek(self._position)
            recorded, result, in_python, in_numpy, in_torch, on_gpu = pickle.load(file)
            self._position = file.tell()
        if recorded != call:
            self._diverge(call[0])
        random.setstate(in_python)
        np.random.set_state(in_numpy)
        torch.set_rng_state(in_torch)
        if on_gpu is not None:
            torch.cuda.set_rng_state(on_gpu)
        return result
