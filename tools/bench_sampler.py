"""Time the sampler alone on a GRPO job's first batches, against the time to read what it must.

    python tools/bench_sampler.py --jobs grpo-math grpo-context --tunes full lora --profile 15
    python tools/bench_sampler.py --variants products.MOST_STAGES=4 attention.RESIDENT=4,attention.PROMPT_RUN=128

The floor is, at each step until the longest row ends, one read of the weights, of each live group's prompt and of each
live row's own keys and values, and one read and write of its recurrent states, at the rate at which the device copies;
plus the prompts' products at 650 TFLOP/s. Keys and values that several layers use count once. Of a layer's experts, a
step reads those that its live rows chose, which scoring the samples finds, and a prompt's token multiplies by its own.
A variant sets constants in the modules of patchkit.kernels.decode. Without a GPU, use --model tiny or tiny-moe.
"""

import argparse
import ast
import contextlib
import functools
import gc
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
SCORED_TOKENS = 8192  # at once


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


@torch.no_grad()
def experts_read(model: Any, mask: Tensor, sequences: Tensor, lengths: Tensor) -> Tensor:
    """How many experts the live rows chose, [layers, steps]. `lengths` are the completions'."""
    decoder, steps, prompts = model.get_decoder(), int(lengths.max()), mask.sum(1)
    is_read = mask.new_zeros(len(decoder.layers), steps + 1, expert_count(model), dtype=torch.bool)  # and one for none
    rows = [row[mask.shape[1] - p :][: p + n - 1] for row, p, n in zip(sequences, prompts, lengths, strict=True)]
    waiting = sorted(range(len(rows)), key=lambda row: -len(rows[row]))

    def note(own: Tensor, step: Tensor, _module: Any, given: tuple[Tensor, ...]) -> None:
        own.view(-1).index_fill_(0, (step.view(-1, 1) * own.shape[1] + given[1]).flatten(), True)

    while waiting:
        count = max(SCORED_TOKENS // len(rows[waiting[0]]), 1)
        batch, waiting = waiting[:count], waiting[count:]
        ids = torch.nn.utils.rnn.pad_sequence([rows[row] for row in batch], True, workloads.PAD)
        step = torch.arange(ids.shape[1], device=DEVICE) + 1 - prompts[batch, None]
        step = step.where((step >= 0) & (step < lengths[batch, None]), steps)
        with contextlib.ExitStack() as stack:
            for layer, own in zip(decoder.layers, is_read, strict=True):
                stack.enter_context(layer.mlp.experts.register_forward_pre_hook(functools.partial(note, own, step)))
            decoder(ids, use_cache=False)
    return is_read[:, :steps].sum(2)


def expert_count(model: Any) -> int:
    return getattr(model.config, "num_local_experts", None) or getattr(model.config, "num_experts", None) or 0


def floor(model: Any, mask: Tensor, sequences: Tensor) -> dict[str, float]:
    ends = torch.tensor(model.generation_config.eos_token_id, device=DEVICE)
    is_end = torch.isin(sequences[:, mask.shape[1] :], ends).long()
    is_live = (is_end.cumsum(1) == is_end).view(-1, workloads.GROUP, is_end.shape[1])
    prompts, layers = mask.sum(1)[:: workloads.GROUP], model.get_decoder().layers
    read = active = float(sum(parameter.numel() for parameter in layers.parameters()))  # by a step, and by a token
    figures = {}
    if experts := expert_count(model):
        each = sum(parameter.numel() for layer in layers for parameter in layer.mlp.experts.parameters()) / experts
        figures["experts_a_step"] = float(
            experts_read(model, mask, sequences, is_live.sum(2).flatten()).double().mean()
        )
        read -= each * (experts - figures["experts_a_step"])
        active -= each * (experts - model.config.num_experts_per_tok)
    reads = is_end.shape[1] * (read + model.get_output_embeddings().weight.numel()) * DTYPE.itemsize
    reads += sum(history_bytes(layer, prompts, is_live) for layer in layers)
    return {"floor_s": reads / copy_rate() + 2 * active * int(prompts.sum()) / 650e12} | figures


def measure(model: Any, job: str, options: argparse.Namespace) -> dict[str, Any]:
    """The first batch warms up."""
    groups = (options.rows or workloads.JOBS[job].rows * workloads.JOBS[job].micro_batches) // workloads.GROUP
    longest = workloads.shortened(workloads.JOBS[job].longest_completion, options.model)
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
        if batch:
            floors.append(floor(model, mask, sequences))
    if options.profile:
        with torch.profiler.profile() as profile:
            work(max_new_tokens=min(longest, 256))
        order = "self_device_time_total" if CUDA else "self_cpu_time_total"
        print(profile.key_averages().table(sort_by=order, row_limit=options.profile, max_name_column_width=50))
    figures = {"first_s": seconds[0], "s": statistics.mean(seconds[1:])}
    figures |= {name: statistics.mean(each[name] for each in floors) for name in floors[0]}
    figures["of_floor"] = figures["s"] / figures["floor_s"]
    return {name: round(value, 3) for name, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", choices=workloads.MODELS, default="qwen3-1.7b")
    parser.add_argument("--jobs", nargs="+", choices=[x for x in workloads.JOBS if "grpo" in x], default=["grpo-math"])
    parser.add_argument("--tunes", nargs="+", choices=["full", "lora", "expert-lora"], default=["full", "lora"])
    parser.add_argument("--rows", type=int, help="by default, those of the job's step")
    parser.add_argument("--batches", type=int, default=2, help="timed, after the first")
    parser.add_argument("--set", default="{}", help="JSON of further arguments for generate")
    parser.add_argument("--variants", nargs="+", default=[], help="each is MODULE.NAME=VALUE, or several with commas")
    parser.add_argument("--profile", type=int, default=0, metavar="N", help="show the N longest kernels of 256 steps")
    options = parser.parse_args()
    patchkit.patch_all(strict=True)
    for tune in options.tunes:
        model = workloads.random_model(options.model, DTYPE)
        model = model if tune == "full" else peft.get_peft_model(model, workloads.lora_config(options.model, tune))
        for job, variant in itertools.product(options.jobs, ["", *options.variants]):
            workloads.sampled(job, options.model, {"model": model})
            with contextlib.ExitStack() as stack:
                for name, _, value in (each.partition("=") for each in filter(None, variant.split(","))):
                    stack.enter_context(mock.patch(f"patchkit.kernels.decode.{name}", ast.literal_eval(value)))
                print(
                    json.dumps({"job": job, "tune": tune, "variant": variant} | measure(model, job, options)),
                    flush=True,
                )
        del model  # two may not fit
        gc.collect()
    print(sorted({path.backend or path.code for path in patchkit.report().paths if path.stage == "sampling"}))


if __name__ == "__main__":
    main()
