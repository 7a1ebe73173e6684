"""Train scenarios in this process, stock or patched, and save what happened.

    python -m tests.trainers.worker stock|patched OUTPUT_FOLDER SCENARIO...

The optimizer's steps are zero, and seeded noise moves the weights instead. So two processes take every gradient at the
very same weights, and the policy still drifts from the old policy and the reference.
"""

import contextlib
import functools
import gc
import importlib
import os
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

if PATCHED := sys.argv[1] == "patched":
    import patchkit

    patchkit.patch_all()
    tree = patchkit.patcher.sources.SourceTree
    tree.version = functools.cache(tree.version)  # or each report parses a package's metadata once for every module

import torch
import transformers
import trl
from accelerate.state import AcceleratorState
from torch.utils._pytree import tree_leaves

from tests.trainers import luck, zero
from tests.trainers.factory import ON_GPU, build, on_grid, save_model
from tests.trainers.foreign import Intruder
from tests.trainers.ranks import (
    allow_ddp_on_one_gpu,
    allow_fsdp_on_cpus,
    allow_gloo,
    assign,
    collectives_so_far,
    gathered,
)
from tests.trainers.setups import SCENARIOS
from tools.steps.traffic import counting

# A trainer calls `generate` in the first of these that it has.
SAMPLING_METHODS = """
    _generate_single_turn _generate_transformers _generate_with_model generate_on_policy_outputs generate_from_model
    _generate
"""


class Recorder(transformers.TrainerCallback):
    """Its own collective calls stay out of `traffic`, which has each step's, from the end of the step before."""

    def __init__(self, trainer, exact_in_bfloat16, drift=1.0):
        self.trainer, self.gradients, self.exact, self.drift = trainer, [], exact_in_bfloat16, drift
        self.generator = torch.Generator().manual_seed(1)
        self.traffic, self.calls = [], []

    @torch.no_grad()
    @counting()
    def nudge(self, model, size=1.0):
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad:
                continue
            with zero.editable(parameter):
                noise = torch.randn(parameter.shape, generator=self.generator) * (0.1 if "lora_" in name else 0.02)
                noise *= size
                values = gathered(parameter)  # if exact, they stay on a grid that bfloat16 and float16 both hold
                assign(parameter, on_grid(on_grid(values) + on_grid(noise)) if self.exact else values + noise)

    @counting()
    def record(self, read):
        self.gradients.append({name: gathered(gradient) for name, gradient in read().items()})

    def on_train_begin(self, args, state, control, model, **_):
        self.nudge(model)
        self.calls.clear()
        if self.trainer.is_deepspeed_enabled:
            engine = self.trainer.model_wrapped
            zero.before_each_step(engine, lambda: self.record(lambda: zero.whole_gradients(engine)))

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        if not self.trainer.is_deepspeed_enabled:
            self.record(lambda: {name: p.grad for name, p in model.named_parameters() if p.grad is not None})

    def on_step_end(self, args, state, control, model, **_):
        self.traffic.append(self.calls.copy())
        self.calls.clear()
        self.nudge(model, self.drift)


def record_samples(trainer):
    """A list that gets the tokens or texts from each call. A wrapper on `generate` itself would stop the sampler."""
    samples = []
    if name := next((name for name in SAMPLING_METHODS.split() if hasattr(trainer, name)), None):
        method = getattr(trainer, name)

        def recorded(*args, **kwargs):
            result = method(*args, **kwargs)
            leaves = tree_leaves(trainer._buffered_inputs if result is None else result)
            samples.append([leaf.tolist() if torch.is_tensor(leaf) else leaf for leaf in leaves])
            return result

        setattr(trainer, name, recorded)
    return samples


def paths_so_far():
    paths = patchkit.report().paths if PATCHED else ()
    counts = Counter()
    for p in paths:  # several reasons may have one code
        counts[p.trainer, p.feature, p.stage, p.status, p.backend or p.code] += p.calls
    return counts


def tokens_so_far():
    return Counter(patchkit.report().tokens if PATCHED else {})


@functools.lru_cache(maxsize=1)
def switch_on(features):
    patchkit.patch_all(only=features)


def train(scenario, folder):
    if PATCHED:
        switch_on(scenario.only)
    before, tokens_before = paths_so_far(), tokens_so_far()
    trainer = build(scenario, folder)
    # After a whole nudge some token's ratio is 50, and its rounding is all the error.
    has_ratios = scenario.precision is not None and scenario.trainer == "GRPO"
    recorder = Recorder(trainer, exact_in_bfloat16=scenario.precision is not None, drift=0.125 if has_ratios else 1.0)
    weights = luck.watch_weights(trainer) if has_ratios and not PATCHED else {}
    routing = luck.watch_routers(trainer.model) if scenario.model.endswith("-decisive") and not PATCHED else []
    trainer.add_callback(recorder)
    samples = record_samples(trainer)
    collectives_before = collectives_so_far()
    intruder = Intruder(trainer, scenario.intrusions)
    with contextlib.closing(intruder), warnings.catch_warnings(record=True) as caught, counting() as recorder.calls:
        if scenario.intrusions:
            trainer.add_callback(intruder)
            if PATCHED:
                patchkit.patcher.report.JOURNAL._warned.clear()
        trainer.train()
        if trainer.eval_dataset is not None:
            trainer.evaluate()
    saved = {p.name: p.read_bytes() for p in (folder / "out" / "checkpoint-3").glob("*") if p.is_file()}
    samples += [each.table for each in trainer.callback_handler.callbacks if hasattr(each, "table")]
    return {
        "gradients": recorder.gradients,
        "logs": trainer.state.log_history,
        "table": [list(getattr(trainer, "_logs", {}).get(column, ())) for column in ("prompt", "completion")],
        "samples": samples,
        "weights": weights,
        "routing": routing,
        "random_state": torch.cuda.get_rng_state() if ON_GPU else torch.get_rng_state(),
        "checkpoint": {name: content if name.endswith(".safetensors") else None for name, content in saved.items()},
        "checkpoint_names_patchkit": any(b"patchkit." in content for content in saved.values()),
        "paths": [key[1:] for key in paths_so_far() - before],
        "calls": paths_so_far() - before,
        "tokens": tokens_so_far() - tokens_before,
        "collectives": collectives_so_far() - collectives_before,
        "traffic": recorder.traffic,
        "seen": intruder.seen,
        "warnings": [str(each.message) for each in caught if each.category.__name__ == "PatchkitWarning"],
        "wrapper": type(trainer.model_wrapped).__name__,
        "trl": trl.__version__,
    }


def main(scratch):
    allow_fsdp_on_cpus()
    allow_ddp_on_one_gpu()
    allow_gloo()
    zero.allow_deepspeed()
    if os.environ.get("TRITON_INTERPRET") == "1":
        importlib.import_module("tests.interpreter").tune()
    output, names = Path(sys.argv[2]), sys.argv[3:]
    for name in names:  # first, because only rank 0 saves once a process group exists
        save_model(SCENARIOS[name], scratch / name)
    for name in names:
        gc.collect()
        gc.freeze()  # Trainer collects at each start, and going through all that is imported would take a third longer
        AcceleratorState._reset_state()  # it would hold every scenario to the first one's precision
        for variable in "ACCELERATE_MIXED_PRECISION", "ACCELERATE_USE_FSDP":  # as would these
            os.environ.pop(variable, None)
        zero.forget_deepspeed()
        try:
            result = train(SCENARIOS[name], scratch / name)
        except Exception:
            if int(os.environ.get("WORLD_SIZE", "1")) > 1:
                raise  # the other rank would wait for ever
            result = {"error": traceback.format_exc()}
        torch.save(result, output / f"{name}.{os.environ.get('RANK', 0)}.pt")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
