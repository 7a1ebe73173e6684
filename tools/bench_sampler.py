"""Time the sampler alone on a GRPO job's first batches, against the time to read what it must.

    python tools/bench_sampler.py --jobs grpo-math grpo-context --tunes full lora --profile 15
    python tools/bench_sampler.py --variants products.MOST_STAGES=4 attention.RESIDENT=4,attention.PROMPT_RUN=128

The floor is, at each step until the longest row ends, one read of the weights, of each live group's prompt and of each
live row's own keys and values, and one read and write of its recurrent states, at the rate at which the device copies;
plus the prompts' products at 650 TFLOP/s. Keys and values that several layers use count once.
A variant sets constants in the modules of patchkit.kernels.decode. Without a GPU, use --model tiny.
"""

import argparse
import ast
import contextlib
import functools
import itertools
import json
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import peft
import torch
import workloads
from torch import Tensor

import patchkit

CUDA = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if CUDA else ("cpu", torch.float32)


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    torch.get_device_module(DEVICE).synchronize()
    start, result = time.perf_counter(), work()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - start, result


@functools.cache
def copy_rate() -> float:
    """Bytes read and written in a second."""
    source, target = torch.zeros(2, 2**30 if CUDA else 2**24, dtype=torch.uint8, device=DEVICE)
    return 20 * source.nbytes / min(timed(lambda: [target.copy_(source) for _ in range(10)])[0] for _ in range(3))


def history_bytes(layer: Any, prompts: Tensor, is_live: Tensor) -> int:
    """What one layer must move of the rows' pasts. `is_live` is (groups, rows, steps)."""
    if delta := getattr(layer, "linear_attn", None):
        state = 4 * delta.num_v_heads * delta.head_k_dim * delta.head_v_dim
        return 2 * state * int(is_live.sum())
    attention, steps = layer.self_attn, torch.arange(is_live.shape[2], device=DEVICE)
    if getattr(attention, "is_kv_shared_layer", False):
        return 0
    window = getattr(attention, "sliding_window", None) or 2**31
    own = steps.clamp(max=window)
    tokens = (is_live.any(1) * prompts[:, None].minimum(window - own)).sum() + (is_live * own).sum()
    return int(tokens) * 2 * attention.k_proj.out_features * DTYPE.itemsize


def floor(model: Any, mask: Tensor, sequences: Tensor) -> float:
    ends = torch.tensor(model.generation_config.eos_token_id, device=DEVICE)
    is_end = torch.isin(sequences[:, mask.shape[1] :], ends).long()
    is_live = (is_end.cumsum(1) == is_end).view(-1, workloads.GROUP, is_end.shape[1])
    prompts, layers = mask.sum(1)[:: workloads.GROUP], model.get_decoder().layers
    weights = sum(parameter.numel() for parameter in layers.parameters())
    reads = is_end.shape[1] * (weights + model.get_output_embeddings().weight.numel()) * DTYPE.itemsize
    reads += sum(history_bytes(layer, prompts, is_live) for layer in layers)
    return reads / copy_rate() + 2 * weights * int(prompts.sum()) / 650e12


def measure(model: Any, job: str, options: argparse.Namespace) -> dict[str, Any]:
    """The first batch warms up."""
    groups = (options.rows or workloads.JOBS[job].rows * workloads.JOBS[job].micro_batches) // workloads.GROUP
    longest = workloads.JOBS[job].longest_completion // (16 if options.model == "tiny" else 1)
    asked = {"do_sample": True, "top_k": 0, "max_new_tokens": longest} | json.loads(options.set)
    seconds, floors = [], []
    for batch in range(1 + options.batches):
        examples = (workloads.Example(batch * groups + n, workloads.JOBS[job], options.model) for n in range(groups))
        rows = [torch.tensor(each.prompt) for each in examples for _ in range(workloads.GROUP)]
        ids = torch.nn.utils.rnn.pad_sequence(rows, True, workloads.PAD, "left").to(DEVICE)
        torch.manual_seed(batch)
        work = functools.partial(patchkit.generate, model, ids, mask := (ids != workloads.PAD).long(), **asked)
        elapsed, sequences = timed(work)
        seconds.append(elapsed)
        floors.append(floor(model, mask, sequences))
    if options.profile:
        with torch.profiler.profile() as profile:
            work(max_new_tokens=min(longest, 256))
        order = "self_device_time_total" if CUDA else "self_cpu_time_total"
        print(profile.key_averages().table(sort_by=order, row_limit=options.profile, max_name_column_width=50))
    mean, least = statistics.mean(seconds[1:]), statistics.mean(floors[1:])
    figures = {"first_s": seconds[0], "s": mean, "floor_s": least, "of_floor": mean / least}
    return {name: round(value, 3) for name, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=workloads.MODELS, default="qwen3-1.7b")
    parser.add_argument("--jobs", nargs="+", choices=[x for x in workloads.JOBS if "grpo" in x], default=["grpo-math"])
    parser.add_argument("--tunes", nargs="+", choices=["full", "lora"], default=["full", "lora"])
    parser.add_argument("--rows", type=int, help="by default, those of the job's step")
    parser.add_argument("--batches", type=int, default=2, help="timed, after the first")
    parser.add_argument("--set", default="{}", help="JSON of further arguments for generate")
    parser.add_argument("--variants", nargs="+", default=[], help="each is MODULE.NAME=VALUE, or several with commas")
    parser.add_argument("--profile", type=int, default=0, metavar="N", help="show the N longest kernels of 256 steps")
    options = parser.parse_args()
    patchkit.patch_all(strict=True)
    for tune in options.tunes:
        model = workloads.random_model(options.model, DTYPE)
        model = model if tune == "full" else peft.get_peft_model(model, workloads.lora_config())
        for job, variant in itertools.product(options.jobs, ["", *options.variants]):
            workloads.sampled(job, options.model, {"model": model})
            with contextlib.ExitStack() as stack:
                for name, _, value in (each.partition("=") for each in filter(None, variant.split(","))):
                    stack.enter_context(mock.patch(f"patchkit.kernels.decode.{name}", ast.literal_eval(value)))
                print(json.dumps({"job": job, "tune": tune, "variant": variant} | measure(model, job, options)))
    print(sorted({path.backend or path.code for path in patchkit.report().paths if path.stage == "sampling"}))


if __name__ == "__main__":
    main()
