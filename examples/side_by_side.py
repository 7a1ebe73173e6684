"""Train grpo_sums.py as stock TRL and then with patchkit, each in a new process, and compare. It gets the arguments."""

import multiprocessing
import os
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from tabulate import tabulate

WARM_UP = 2  # steps that compile kernels, record graphs and allocate the optimizer's state


@dataclass
class Side:
    device: str
    seconds: list[float] = field(default_factory=list)  # of each step, sampling included
    peaks: list[int] = field(default_factory=list)  # in bytes, up to the end of each step
    rewards: list[float] = field(default_factory=list)


def measure(is_stock: bool, arguments: list[str]) -> Side:
    os.environ["PATCHKIT_DISABLE"] = str(int(is_stock))
    import grpo_sums
    import torch
    from transformers import TrainerCallback

    import patchkit

    on_gpu = torch.cuda.is_available()
    side = Side(torch.cuda.get_device_name() if on_gpu else "the CPU")

    class Meter(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            print(f"\n{'Stock TRL, for the first steps only' if is_stock else 'With patchkit'}:", flush=True)
            self.since = time.perf_counter()

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if on_gpu:
                torch.cuda.synchronize()
            before, self.since = self.since, time.perf_counter()
            side.seconds.append(self.since - before)
            resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            side.peaks.append(torch.cuda.max_memory_allocated() if on_gpu else resident)
            # Stopped, and not given fewer steps, so that the learning rate falls alike on both sides.
            if is_stock and state.global_step == WARM_UP + (7 if on_gpu else 3):
                control.should_training_stop = True

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "reward" in logs:
                side.rewards.append(logs["reward"])

    grpo_sums.train([*arguments, "--save="] if is_stock else arguments, Meter())
    if not is_stock:
        print(f"\n{patchkit.report()}", flush=True)
    return side


def in_a_new_process(is_stock: bool, arguments: list[str]) -> Side:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, is_stock, arguments).result()


def comparison(stock: Side, patched: Side) -> str:
    """Times and memory are of the steps that both ran, since replies grow shorter as the model learns."""
    both, steps = len(stock.seconds), len(patched.seconds)
    rows = [["Steps run", str(both), str(steps), ""]]
    if both > WARM_UP:
        slow, fast = (statistics.median(side.seconds[WARM_UP:both]) for side in (stock, patched))
        label = f"Seconds a step, median of steps {WARM_UP + 1}-{both}"
        rows.append([label, f"{slow:.3f}", f"{fast:.3f}", f"{slow / fast:.1f} times as fast"])
    rows.append(["Seconds of warm-up", *(f"{sum(side.seconds[:WARM_UP]):.1f}" for side in (stock, patched)), ""])
    large, small = (side.peaks[both - 1] / 2**30 for side in (stock, patched))
    label = f"Peak GiB {'resident' if stock.device == 'the CPU' else 'allocated'}, steps 1-{both}"
    rows.append([label, f"{large:.2f}", f"{small:.2f}", f"{small / large:.0%} of stock's"])
    first = (f"{statistics.mean(side.rewards[:both]):.3f}" for side in (stock, patched))
    rows.append([f"Mean reward, steps 1-{both}", *first, ""])
    if last := patched.rewards[both:][-both:]:
        rows.append([f"Mean reward, steps {steps - len(last) + 1}-{steps}", "", f"{statistics.mean(last):.3f}", ""])
    headers, sides = [f"On {patched.device}", "stock", "patchkit", ""], ["left", "right", "right", "left"]
    table = tabulate(rows, headers, disable_numparse=True, colalign=sides)
    return (
        table if both > WARM_UP else f"{table}\nThe first {WARM_UP} steps warm up. To time a step, give more --steps."
    )


if __name__ == "__main__":
    print(f"\n{comparison(*(in_a_new_process(is_stock, sys.argv[1:]) for is_stock in (True, False)))}")
