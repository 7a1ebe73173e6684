"""Time whole optimizer steps of TRL's trainers, stock and patched, each in a process of its own.

    python tools/bench_steps.py --jobs grpo-context sft --tunes lora

A step is everything but sampling. `no-cudnn` is stock with attention kept off cuDNN, which plans anew for each length.
A stack such as `head+packing` is patchkit with only those features.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import time
import warnings
from collections import defaultdict
from multiprocessing.connection import Connection
from typing import Any

from tabulate import tabulate

import patchkit

WARM_UP = 2


def resident_bytes(trainer: Any) -> int:
    """Of the weights, the gradients and the optimizer's state."""
    models = filter(None, (getattr(trainer, name, None) for name in ("model", "ref_model", "teacher_model")))
    weights = [parameter for model in models for parameter in model.parameters()]
    gradients = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    state = [value for entry in trainer.optimizer.state.values() for value in entry.values()]
    return sum(tensor.nbytes for tensor in (*weights, *gradients, *state))


def measure(job: str, tune: str, stack: str, options: argparse.Namespace, parent: Connection) -> None:
    os.environ.update(TRL_EXPERIMENTAL_SILENCE="1", HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    warnings.simplefilter("ignore", FutureWarning)
    patched = stack not in ("stock", "no-cudnn")
    if patched:
        patchkit.patch_all(only=None if stack == "patchkit" else stack.split("+"), strict=True)
    import torch
    import transformers
    import workloads

    cuda, ticks, timed = torch.cuda.is_available(), [], WARM_UP + options.steps
    dtype = torch.bfloat16 if cuda else torch.float32
    workloads.build(job, "tiny", tune, 1, dtype)  # for the imports and the CUDA context
    torch.backends.cuda.enable_cudnn_sdp(stack != "no-cudnn")
    parent.send("imported")
    parent.recv()  # the GPU and the host are ours

    kind = torch.profiler.ProfilerActivity.CUDA if cuda else torch.profiler.ProfilerActivity.CPU
    profiler, profiled = torch.profiler.profile(activities=[kind]), options.profile and patched

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if cuda:
                torch.cuda.synchronize()
            ticks.append(time.perf_counter())
            if cuda and state.global_step == WARM_UP:
                torch.cuda.reset_peak_memory_stats()

    def train(*callbacks: Any) -> Any:
        trainer = workloads.build(job, options.model, tune, timed, dtype)
        for callback in callbacks:
            trainer.add_callback(callback)
        ticks.append(time.perf_counter())
        trainer.train()
        return trainer

    class Profile(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step in (WARM_UP, timed):
                profiler.start() if state.global_step == WARM_UP else profiler.stop()

    trainer = train(Clock())
    logs, resident = trainer.state.log_history, resident_bytes(trainer)
    del trainer
    seconds = [round(b - a, 3) for a, b in itertools.pairwise(ticks)]
    result = {"job": job, "tune": tune, "stack": stack, "step_s": round(statistics.mean(seconds[WARM_UP:]), 3)}
    result |= {"peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2) if cuda else None, "each_s": seconds}
    result["reserved_gib"] = round(torch.cuda.max_memory_reserved() / 2**30, 2) if cuda else None
    result["resident_gib"] = round(resident / 2**30, 2)
    result |= {"grad_norm": [round(log["grad_norm"], 5) for log in logs if "grad_norm" in log]}
    result["tokens"] = patchkit.report().tokens
    if profiled:  # the same steps again, because the profiler slows the host
        train(Profile())
        kernels = defaultdict(list)
        for event in profiler.profiler.kineto_results.events():  # type: ignore[union-attr]  # key_averages is slow
            if event.device_type().name == "CUDA":
                kernels[event.name()[:90]].append(event.duration_ns() / 1e6 / options.steps)
        rows = sorted(((sum(ms), len(ms) // options.steps, name) for name, ms in kernels.items()), reverse=True)
        result["gpu_s"] = round(sum(row[0] for row in rows) / 1e3, 3)
        print(tabulate(rows[: options.profile], ("ms a step", "calls", "kernel"), floatfmt=".1f"))
    parent.send(result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", nargs="+", default=["grpo-math", "grpo-context", "dpo", "sft"])
    parser.add_argument("--tunes", nargs="+", default=["full", "lora"], choices=["full", "lora"])
    parser.add_argument("--stacks", nargs="+", default=["stock", "no-cudnn", "patchkit"])
    parser.add_argument("--model", default="qwen3-1.7b", choices=["qwen3-1.7b", "tiny"])
    parser.add_argument("--steps", type=int, default=4, help=f"timed, after {WARM_UP} that are not")
    parser.add_argument("--profile", type=int, default=0, metavar="N", help="add GPU time, and the N longest kernels")
    options = parser.parse_args()

    # They all import at once, and then take turns.
    context, runs = multiprocessing.get_context("spawn"), []
    for case in itertools.product(options.jobs, options.tunes, options.stacks):
        ours, theirs = context.Pipe()
        runs.append((context.Process(target=measure, args=(*case, options, theirs), daemon=True), ours))
        runs[-1][0].start()
        theirs.close()
    for _, pipe in runs:
        pipe.recv()
    for process, pipe in runs:
        pipe.send("go")
        print(json.dumps(pipe.recv()), flush=True)
        process.kill()  # its exit handlers take seconds
        process.join()


if __name__ == "__main__":
    main()
