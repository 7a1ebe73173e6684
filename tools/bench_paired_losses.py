"""Time the preference and distillation losses beside Liger's fused-linear ones, on a GPU, in bfloat16.

    python tools/bench_paired_losses.py --json docs/data/paired-losses.json

A step is forward and backward on 16 sequences. `full` scores all of 1,024 tokens, `long` all of 4,096, and `masked`
only the completions in 1,024. The reference and the teacher come as hidden states. Liger runs with its default chunks.

Each loss and head has a process of its own. They all compile at once, and are then timed one at a time.
"""

import argparse
import importlib.util
import itertools
import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from bench_head import Head, Problem, median_milliseconds, peak_gib, step
from machine import announce
from tabulate import tabulate
from torch import Tensor

from patchkit.kernels.losses import preference
from patchkit.kernels.losses.distillation import linear_distillation_loss

LOSSES = ("dpo", "kto", "cpo", "simpo", "orpo", "distillation")
LENGTHS = {"full": 1024, "masked": 1024, "long": 4096}
SEQUENCES = 16
TEACHER_SIZE = 4096


def labels(ids: Tensor, masked: bool) -> tuple[Tensor, Tensor]:
    """The completions' targets, and those with the prompts too. A pair shares its prompt's length."""
    if not masked:
        return ids, ids
    generator, length = torch.Generator().manual_seed(0), ids.shape[1]
    prompts = torch.randint(length // 8, length // 2, (len(ids) // 2, 1), generator=generator).repeat(2, 1)
    ends = prompts + torch.randint(length // 8, length // 2, (len(ids), 1), generator=generator)
    in_prompt, in_padding = torch.arange(length) < prompts, torch.arange(length) >= ends
    with_prompts = ids.masked_fill(in_padding.to(ids.device), -100)
    return with_prompts.masked_fill(in_prompt.to(ids.device), -100), with_prompts


def contenders(loss: str, p: Problem, masked: bool) -> dict[str, Head]:
    from liger_kernel import chunked_loss as liger
    from liger_kernel.transformers import LigerFusedLinearJSD

    hidden, weight = p.hidden, p.weight
    targets, with_prompts = labels(p.targets.view(SEQUENCES, -1), masked)
    states = hidden.view(*targets.shape, -1)
    calls: dict[str, Callable[[], Any]]
    if loss == "distillation":
        other = hidden.new_empty(len(hidden), TEACHER_SIZE).normal_()
        head, ids = weight.new_empty(len(weight), TEACHER_SIZE).normal_(std=2 / TEACHER_SIZE**0.5), targets.flatten()
        chunked, fused = liger.LigerFusedLinearJSDLoss(0.0, 1.0), LigerFusedLinearJSD()
        calls = {
            "patchkit": lambda: linear_distillation_loss(
                hidden, weight, ids, teacher_hidden=other, teacher_weight=head
            ),
            "Liger": lambda: [chunked(hidden, weight, other, head, ids)],
            "Liger, Triton": lambda: [fused(hidden, weight, other, head, ids)],
        }
    else:
        other, head = states.detach() + 0.1 * torch.randn_like(states), weight.detach().clone()
        desirable, kl = torch.arange(SEQUENCES, device=hidden.device) % 2 == 0, hidden.new_ones(1, dtype=torch.float32)
        reference = {"ref_hidden": other, "ref_weight": head}
        extras: dict[str, dict[str, Any]] = {
            "dpo": reference,
            "kto": reference | {"desirable": desirable, "kl": kl},
            "orpo": {"nll_targets": with_prompts},
        }
        modules: dict[str, tuple[Any, ...]] = {
            "dpo": (liger.LigerFusedLinearDPOLoss(), weight, states, targets, None, other, head),
            "kto": (
                liger.LigerFusedLinearKTOLoss(use_ref_model=True),
                *(states, weight, targets, None, desirable, other, head, None, kl),
            ),
            "cpo": (liger.LigerFusedLinearCPOLoss(), weight, states, targets),
            "simpo": (liger.LigerFusedLinearSimPOLoss(compute_nll_loss=False), weight, states, targets),
            "orpo": (liger.LigerFusedLinearORPOLoss(), weight, states, targets, None, with_prompts.clone()),
        }
        ours, (theirs, *arguments) = getattr(preference, f"linear_{loss}_loss"), modules[loss]
        calls = {
            "patchkit": lambda: ours(states, weight, targets, **extras.get(loss, {})),
            "Liger": lambda: theirs(*arguments),
        }
    return {name: first_of(call) for name, call in calls.items()}


def first_of(call: Callable[[], Any]) -> Head:
    return lambda _: call()[0]


def measure(loss: str, mode: str, batch: str, args: argparse.Namespace, *, timed: bool) -> dict[str, Any]:
    p = Problem.random(mode, SEQUENCES * LENGTHS[batch], args.hidden, args.vocabulary)
    heads = contenders(loss, p, batch == "masked")
    if not timed:
        for head in heads.values():
            step(head, p)
        return {}
    peaks = {name: round(peak_gib(head, p), 2) for name, head in heads.items()}
    ms = median_milliseconds(heads, p, args.rounds)
    return {
        "loss": loss,
        "head": mode,
        "batch": batch,
        "scored_tokens": int((labels(p.targets.view(SEQUENCES, -1), batch == "masked")[0] != -100).sum()),
        "value": {name: round(float(torch.as_tensor(head(p)).detach()), 4) for name, head in heads.items()},
        "ms": ms,
        "peak_gib": peaks,
    }


def take_turn(loss: str, mode: str, args: argparse.Namespace, compiled: Any, turn: Any) -> list[dict[str, Any]]:
    try:
        measure(loss, mode, args.batches[0], args, timed=False)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    finally:  # or a failure here would leave the others waiting
        compiled.wait()
    # Distillation treats every token alike, and a frozen head every pair, so their length changes nothing.
    batches = [x for x in args.batches if x != "long" or (mode == "trained" and loss != "distillation")]
    with turn:
        results = [measure(loss, mode, batch, args, timed=True) for batch in batches]
        torch.cuda.empty_cache()
    print(*map(json.dumps, results), sep="\n", flush=True)
    return results


def table_row(result: dict[str, Any]) -> dict[str, str]:
    ms = result["ms"]
    row = {"Loss": result["loss"], "Head": result["head"], "Batch": result["batch"]}
    row["Speed-up"] = f"{min(ms[name] for name in ms if name != 'patchkit') / ms['patchkit']:.2f}"
    return row | {name: f"{ms[name]:.1f} ({result['peak_gib'][name]:.2f})" for name in ms}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--losses", nargs="+", choices=LOSSES, default=LOSSES)
    parser.add_argument("--heads", nargs="+", choices=["trained", "frozen"], default=["trained", "frozen"])
    parser.add_argument("--batches", nargs="+", choices=LENGTHS, default=list(LENGTHS))
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--vocabulary", type=int, default=151936)
    parser.add_argument("--rounds", type=int, default=3, help="the median round is reported")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()
    if not torch.cuda.is_available() or not importlib.util.find_spec("liger_kernel"):
        parser.error("this benchmark needs a CUDA device and liger-kernel")

    jobs, context = list(itertools.product(args.losses, args.heads)), multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        compiled, turn = manager.Barrier(len(jobs)), manager.Lock()
        futures = [pool.submit(take_turn, *job, args, compiled, turn) for job in jobs]
        results = [result for future in futures for result in future.result()]
    setting = announce(hidden=args.hidden, vocabulary=args.vocabulary)
    print("Milliseconds, and peak GiB above the inputs. The speed-up is over Liger's faster loss.\n")
    print(tabulate(map(table_row, results), "keys", "github", disable_numparse=True, missingval="-"))
    if args.json:
        args.json.write_text(json.dumps(setting | {"results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
