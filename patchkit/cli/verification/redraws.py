"""After the last step, switch dropout back on, and take one micro-batch's gradient many times."""

import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchkit.cli.verification.digests import BUCKETS, digest, sketch
from patchkit.cli.verification.models import Rate
from patchkit.cli.verification.records import Draws, Job, Sketches
from patchkit.cli.verification.seeds import random_states
from patchkit.patcher.report import JOURNAL, PathOutcome
from patchkit.replacements import ACTIVE

_A_LINE = 8  # draws to a line of progress
_SAMPLED = {"prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "advantages"}


class MicroBatch(NamedTuple):
    """The arguments of a trainer's `compute_loss`."""

    model: Any
    inputs: Mapping[str, Any]
    count: Any
    is_trainers: bool  # or the `training_step` is another than transformers', and may not call it so

    @property
    def is_sampled(self) -> bool:
        return self.inputs.keys() >= _SAMPLED


def redraw(
    job: Job,
    trainer: Any,
    batch: MicroBatch,
    weights: Mapping[str, Tensor],
    rates: Sequence[Rate],
    say: Callable[[str], None],
) -> Draws | None:
    """None if training runs none of that dropout. It leaves the trainer and its model unfit to go on."""
    from patchkit.replacements.groups.census import remember  # imports transformers

    if batch.is_sampled:  # the planner may have regrouped this side's rows, so all take stock's
        path = job.folder / "micro-batch"
        if job.side == "stock":
            path.write_bytes(pickle.dumps(batch[1:]))
        batch = MicroBatch(batch.model, *pickle.loads(path.read_bytes()))
        remember(trainer, None)
    for module in batch.model.modules():
        if "neftune_noise_alpha" in vars(module):  # the steps have checked it, and it would hide weaker noise
            vars(module)["neftune_noise_alpha"] = 0.0

    def gradient() -> Sketches:
        for weight in weights.values():
            weight.grad = None
        with torch.enable_grad():
            with type(trainer).compute_loss_context_manager(trainer):
                loss = trainer.compute_loss(batch.model, dict(batch.inputs), num_items_in_batch=batch.count)
            trainer.accelerator.backward(loss / trainer.args.gradient_accumulation_steps)
        return by_kind(weights, scaler.get_scale() if (scaler := trainer.accelerator.scaler) else 1.0)

    def gradients(name: str) -> Iterator[Sketches]:
        for done in range(job.draws):
            if done % _A_LINE == 0:
                say(f"{name}, draws {done + 1} to {min(done + _A_LINE, job.draws)} of {job.draws}")
            yield gradient()

    torch.manual_seed(1 + ("stock", "patched", "control").index(job.side))
    switch(rates, on=True)
    before, state = JOURNAL.paths(), digest(random_states()[2:])
    drawn = [next(rest := gradients("dropout"))]
    if job.side == "stock" and digest(random_states()[2:]) == state:
        return None
    drawn += rest
    paths = _paths_since(before)
    ran = {path.feature for path in paths if path.status == "ran"}

    apart = drawn
    if "shared-prompt" in ran:  # rows that share a prompt share its dropout, which may change the spread
        ACTIVE.remove("shared-prompt")
        apart = list(gradients("dropout with no prompt shared"))
        ACTIVE.add("shared-prompt")

    torch.manual_seed(0)  # for any noise that has no rate
    switch(rates, on=False)
    before, plain = JOURNAL.paths(), gradient()
    anyway = {(path.feature, path.code) for path in _paths_since(before)}
    lost = {f"{path.feature}: {path.reason}" for path in paths if path.code and (path.feature, path.code) not in anyway}
    return Draws(plain, drawn, apart, bool(trainer.accelerator.scaler), bool(ran), sorted(lost))


def _paths_since(before: Sequence[PathOutcome]) -> list[PathOutcome]:
    """A row has its count of calls in it."""
    return [path for path in JOURNAL.paths() if path not in before]


def switch(rates: Iterable[Rate], *, on: bool) -> None:
    for rate in rates:
        setattr(rate.holder, rate.name, rate.value if on else 0.0)


def by_kind(weights: Mapping[str, Tensor], scale: float = 1.0) -> Sketches:
    """One sketch for the parameters whose names differ only in their numbers, such as every layer's `q_proj`."""
    sums: Sketches = defaultdict(lambda: np.zeros(BUCKETS, np.float32))
    for seed, (name, weight) in enumerate(weights.items()):
        total = sums[re.sub(r"\b\d+\b", "*", name)]
        if weight.grad is not None:
            part = sketch(weight.grad, seed) / scale
            total += np.roll(np.pad(part, (0, BUCKETS - len(part))), seed * len(part))  # small ones lie side by side
    return dict(sums)
