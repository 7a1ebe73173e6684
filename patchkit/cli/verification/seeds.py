"""Make a script that sets no seed draw the same numbers in every run."""

import itertools
import random
from typing import Any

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
