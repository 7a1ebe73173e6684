"""Count how often a tiny half-precision scenario misses the contract's bound, over many seeds of its weights.

    python tools/bench_seeds.py --scenario rloo-lora-bf16 --seeds 80

A ratio is one run's gradient error against float32 over another's, at one step. Stock with eager attention, over stock
with SDPA, shows what chance alone gives. Seed 0 has the weights of tests/trainers/test_parity.py.
"""

import argparse
import atexit
import contextlib
import dataclasses
import gc
import importlib
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.trainers import contract
from tests.trainers.scenarios import PRECISIONS, SCENARIOS, float32_twin

ALLOWED = 1.5
COMPARISONS = ("patchkit", "SDPA"), ("eager", "SDPA"), ("SDPA", "eager"), ("patchkit", "eager")

Steps = NDArray[np.float64]


def train(mode: str, name: str, seed: int) -> dict[str, Steps]:
    """Each run's gradients, as [steps, parameters]. A process keeps to one `mode`."""
    scenario = SCENARIOS[name]
    runs = {"patchkit": scenario}
    if mode == "stock":
        runs = {label: dataclasses.replace(scenario, attention=label.lower()) for label in ("SDPA", "eager")}
        runs["float32"] = SCENARIOS[float32_twin(name)]
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as quiet, contextlib.redirect_stdout(quiet):
        sys.argv = ["worker", mode, folder, *runs]
        run_worker(runs, seed, Path(folder))
        results = {label: torch.load(Path(folder, f"{label}.0.pt"), weights_only=False) for label in runs}
    for result in results.values():
        assert "error" not in result, result["error"]
    if mode == "patched":
        contract.assert_head_ran(results["patchkit"], scenario, contract.BACKEND)
        contract.assert_savings(results["patchkit"], scenario)
        if contract.BACKEND == "triton":
            contract.assert_fused(results["patchkit"], scenario)
    return {label: np.stack([contract.whole(step).cpu() for step in r["gradients"]]) for label, r in results.items()}


def run_worker(scenarios: dict[str, Any], seed: int, folder: Path) -> None:
    """The tests' own worker, with `seed` added to those of the first weights and of the noise that moves them."""
    worker = importlib.import_module("tests.trainers.worker")  # which patches, or not, by `sys.argv`
    save_model, recorder, manual_seed = worker.save_model, worker.Recorder, torch.manual_seed

    def save_reseeded(*arguments: Any) -> None:
        with mock.patch.object(torch, "manual_seed", lambda usual: manual_seed(usual + seed)):
            save_model(*arguments)

    def reseeded_recorder(**options: Any) -> Any:
        made = recorder(**options)
        made.generator.manual_seed(made.generator.initial_seed() + seed)
        return made

    with mock.patch.multiple(worker, SCENARIOS=scenarios, save_model=save_reseeded, Recorder=reseeded_recorder):
        worker.main(folder)


def errors(runs: dict[str, Steps]) -> dict[str, Steps]:
    """At each step, as a share of the float32 gradient's norm."""
    truth = runs.pop("float32")
    found = {label: np.linalg.norm(run - truth, axis=1) / np.linalg.norm(truth, axis=1) for label, run in runs.items()}
    assert 0 < found["SDPA"].min() < 0.5, "the runs are not comparable"
    return found


def summary(ratios: Steps) -> str:
    mean, over = np.exp(np.log(ratios).mean()), (ratios > ALLOWED).sum()
    return f"geometric mean {mean:.3f}, {over} of {ratios.size} over {ALLOWED}, largest {ratios.max():.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    halves = [name for name, scenario in SCENARIOS.items() if scenario.precision in PRECISIONS]
    parser.add_argument("--scenario", default="rloo-lora-bf16", choices=halves, metavar="NAME")
    parser.add_argument("--seeds", type=int, default=80)
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 2, 16), help="processes; at least 2")
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1", TQDM_DISABLE="1")

    # Stock has three runs for each seed, but the patched processes also compile.
    patched = max(1, options.workers // 3)
    counts = {"patched": patched, "stock": max(1, options.workers - patched)}
    spawn = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        jobs = []
        for mode, count in counts.items():
            # The worker freezes the collector, and Triton would list all that it then leaks at exit.
            pool = ProcessPoolExecutor(count, spawn, atexit.register, (gc.unfreeze,))
            stack.callback(pool.shutdown, cancel_futures=True)
            jobs.append([pool.submit(train, mode, options.scenario, seed) for seed in range(options.seeds)])
        found = [errors(ours.result() | theirs.result()) for ours, theirs in zip(*jobs, strict=True)]

    print(f"{options.scenario}, {options.seeds} seeds, on the {contract.BACKEND} path")
    for above, below in COMPARISONS:
        ratios = np.stack([each[above] / each[below] for each in found])
        print(f"{above} over {below}: {summary(ratios)}")
        for number, step in enumerate(ratios.T, 1):
            print(f"  step {number}: {summary(step)}; seed 0 has {step[0]:.2f}")


if __name__ == "__main__":
    main()
