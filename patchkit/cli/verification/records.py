"""What a run is told, and what it leaves behind."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from patchkit.cli.script import Script
from patchkit.cli.startup import Patching

# The control is stock once more: it tells a script that does not repeat from a patch that is wrong.
Side = Literal["stock", "patched", "float32", "control"]
# Of a step's time. What is replayed, such as rewards, runs only in stock.
Part = Literal["sampling", "replayed", "update"]
Sketches = dict[str, NDArray[np.float32]]


@dataclass(frozen=True)
class Job:
    script: Script
    patching: Patching
    side: Side
    steps: int
    draws: int
    folder: Path

    @property
    def result(self) -> Path:
        return self.folder / f"{self.side}.result"

    @property
    def progress(self) -> Path:
        return self.folder / f"{self.side}.progress"

    @property
    def scratch(self) -> Path:
        """The script's temporary files, and its `output_dir`."""
        return self.folder / "tmp"


@dataclass
class Cost:
    seconds: defaultdict[Part, float] = field(default_factory=lambda: defaultdict(float))
    compiling: float = 0.0  # seconds in Triton's compiler, which are in no part
    queued: float = 0.0  # seconds of the parts in which other processes had the cores
    columns: int = 0  # that were sampled
    peak_bytes: int = 0


@dataclass(frozen=True)
class Step:
    """One optimizer step. `weights` and `batches` are digests."""

    weights: str
    batches: str
    losses: tuple[float, ...]  # one for each backward pass
    gradients: Sketches  # by parameter, before clipping and without the loss scale
    overflowed: bool  # under a loss scaler, which skips such a step
    cost: Cost


@dataclass(frozen=True)
class Sample:
    """What one call of `generate` gave on this side, from stock's random state."""

    tokens: NDArray[np.int64]  # with the prompts
    start: int  # the first new column
    pad: int
    state: str  # a digest of torch's generators afterwards
    logprobs: NDArray[np.float32] | None  # of stock's first new tokens
    has_callbacks: bool  # the script gave it processors or stopping criteria
    by_sampler: bool


@dataclass(frozen=True)
class Draws:
    """The gradients of one micro-batch, by kind of parameter."""

    plain: Sketches = field(default_factory=dict)  # without dropout
    drawn: Sequence[Sketches] = ()
    apart: Sequence[Sketches] = ()  # with no prompt shared. The same draws, if none was.
    is_scaled: bool = False  # by a loss scaler, under which an overflow is no fault
    has_fast_path: bool = False
    lost: Sequence[str] = ()  # why a feature did less than without dropout
    untried: str = "training ended before the last step that was asked for"  # why, if nothing was drawn

    def is_finite(self) -> bool:
        return all(np.isfinite(part).all() for each in (self.plain, *self.drawn, *self.apart) for part in each.values())


@dataclass
class Run:
    steps: list[Step] = field(default_factory=list)
    samples: list[Sample | None] = field(default_factory=list)  # None for a call that cannot be compared
    dropout: str = ""  # the rates that were switched off
    draws: Draws = field(default_factory=Draws)
    precision: str = "float32"  # the lowest that was seen
    device: str = "cpu"
    notes: list[str] = field(default_factory=list)  # what verify changed, or could not check. They may repeat.
    fast_paths: list[str] = field(default_factory=list)  # the features, and the user's own rules, that ran
    changed_steps: bool = True  # whether any of those acts within a step, so that the times may be compared
    as_stock: str = ""  # why the training pass ran as stock, where a fast one was asked for
    report: str = ""
    diverged: str = ""  # the call at which this run stopped, because stock's had other arguments
    refused: str = ""  # why this script cannot be verified
    misuse: str = ""  # what is wrong with the command line, or with the file of rules
