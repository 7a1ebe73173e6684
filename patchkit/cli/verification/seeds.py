"""Make a script that sets no seed draw the same numbers in every run."""

import itertools
import random
from typing import Any, NamedTuple

import numpy as np

from patchkit.cli.verification.hooks import Wrapper, around, when_imported


def seed_everything() -> None:
    """A seed that the script sets comes later, and so counts."""
    seeds = itertools.count()

    def default_rng(original: Wrapper, seed: Any = None) -> Any:
        return original(next(seeds) if seed is None else seed)

    random.seed(0)
    np.random.seed(0)
    around(np.random, "default_rng", default_rng)
    when_imported("torch", lambda torch: torch.manual_seed(0))


class RandomStates(NamedTuple):
    in_python: Any
    in_numpy: Any
    on_cpu: Any
    on_gpus: dict[tuple[str, int], Any]  # by device type and index


def random_states() -> RandomStates:
    import torch  # not before the script does

    kinds = {"mps": torch.mps} | {x: module for x in ("cuda", "xpu") if (module := getattr(torch, x)).is_initialized()}
    on_gpus = {(x, i): module.get_rng_state(i) for x, module in kinds.items() for i in range(module.device_count())}
    return RandomStates(random.getstate(), np.random.get_state(), torch.get_rng_state(), on_gpus)


def set_random_states(states: RandomStates) -> None:
    import torch

    random.setstate(states.in_python)
    np.random.set_state(states.in_numpy)
    torch.set_rng_state(states.on_cpu)
    for (kind, index), state in states.on_gpus.items():
        getattr(torch, kind).set_rng_state(state, index)
