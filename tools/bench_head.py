"""Time the head beside TRL's, Liger's, eager torch and the bare matrix products, on a GPU, in bfloat16.

    python tools/bench_head.py --hidden 896 2048 4096 --json head.json

Modes: `score` has no backward pass. `frozen` and `trained` send back a random gradient for each token, to the hidden
states alone or to the weight too. `known` is `trained` with the gradient known beforehand up to a scalar.

Every head but Liger's also returns the entropy. Liger's computes a mean loss in every mode, with float32 accumulation,
and so has no `trained` figure. Each round runs every contender, in a shuffled order, until its speed is steady.
"""

import argparse
import importlib.util
import json
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from machine import announce
from tabulate import tabulate
from torch import Tensor

from patchkit.kernels import linear_logprobs

MODES = ("score", "frozen", "trained", "known")
GIB = 2**30
SETTLE_SECONDS = 0.25


@dataclass
class Problem:
    mode: str
    hidden: Tensor
    weight: Tensor
    targets: Tensor
    upstream: Tensor

    @classmethod
    def random(cls, mode: str, tokens: int, size: int, vocabulary: int) -> "Problem":
        torch.manual_seed(0)
        with torch.device("cuda"):
            hidden = torch.randn(tokens, size, dtype=torch.bfloat16)
            weight = torch.randn(vocabulary, size, dtype=torch.bfloat16) * (2 / size**0.5)
            targets, upstream = torch.randint(vocabulary, (tokens,)), torch.randn(tokens)
        hidden.requires_grad_(mode != "score")
        weight.requires_grad_(mode in ("trained", "known"))
        return cls(mode, hidden, weight, targets, upstream)

    @property
    def leaves(self) -> list[Tensor]:
        return [x for x in (self.hidden, self.weight) if x.requires_grad]

    def loss(self, logprobs: Tensor) -> Tensor:
        return (logprobs * self.upstream).mean()


def patchkit_head(p: Problem) -> Tensor:
    expected_grad = p.upstream if p.mode == "known" else None
    return p.loss(linear_logprobs(p.hidden, p.weight, p.targets, entropy=True, expected_grad=expected_grad).logprobs)


def trl_head(p: Problem) -> Tensor:
    from trl.kernels import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE as chunk

    return p.loss(
        ChunkedLogProbFunction.apply(p.hidden, p.weight, None, p.targets, 1.0, chunk, None, 1.0, ("entropy",))[0]
    )


def liger_head(p: Problem) -> Tensor:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss(accum_dtype=torch.float32)(p.weight, p.hidden, p.targets)


def eager_head(p: Problem) -> Tensor:
    log_p = (p.hidden @ p.weight.T).log_softmax(-1, dtype=torch.float32)
    with torch.no_grad():
        log_p.exp().mul_(log_p).sum(-1)
    return p.loss(log_p.gather(1, p.targets[:, None]).squeeze(1))


@torch.no_grad()
def bare_products(p: Problem) -> None:
    logits = p.hidden @ p.weight.T
    if p.hidden.requires_grad:
        torch.mm(logits, p.weight)
    if p.weight.requires_grad:
        torch.mm(logits.T, p.hidden)


Head = Callable[[Problem], Tensor | None]


def step(head: Head, p: Problem) -> None:
    if (loss := head(p)) is not None and p.leaves:
        torch.autograd.grad(loss, p.leaves)


def milliseconds(head: Head, p: Problem) -> float:
    """The steady time of a step. These products run at the GPU's power limit, and its clock takes a while to follow."""
    repeats, settled = 0, time.perf_counter() + SETTLE_SECONDS
    while time.perf_counter() < settled:
        step(head, p)
        torch.cuda.synchronize()
        repeats += 1
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        step(head, p)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def median_milliseconds(heads: dict[str, Head], p: Problem, rounds: int) -> dict[str, float]:
    """Each round times every head, in a shuffled order."""
    orders = [random.Random(seed).sample(list(heads), len(heads)) for seed in range(rounds)]
    samples = [{name: milliseconds(heads[name], p) for name in order} for order in orders]
    return {name: round(statistics.median(sample[name] for sample in samples), 2) for name in heads}


def peak_gib(head: Head, p: Problem) -> float:
    """The peak above the inputs, gradients included."""
    step(head, p)  # compiles
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(head, p)
    return (torch.cuda.max_memory_allocated() - before) / GIB


def working_gib(p: Problem) -> float:
    """patchkit's peak in the worse of its two passes, less the gradients and float32 accumulators alive then."""
    accumulators = 4 * sum(x.numel() for x in ([p.hidden] if p.mode == "trained" else p.leaves))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loss = patchkit_head(p)
    working = torch.cuda.max_memory_allocated() - before - (0 if p.mode == "trained" else accumulators)
    if p.leaves:
        torch.cuda.reset_peak_memory_stats()
        gradients = sum(x.nbytes for x in torch.autograd.grad(loss, p.leaves))
        working = max(working, torch.cuda.max_memory_allocated() - before - accumulators - gradients)
    return working / GIB


def measure(mode: str, tokens: int, size: int, vocabulary: int, rounds: int) -> dict[str, Any]:
    heads: dict[str, Head] = {"bare": bare_products, "patchkit": patchkit_head, "TRL": trl_head, "eager": eager_head}
    if mode != "trained" and importlib.util.find_spec("liger_kernel"):
        heads["Liger"] = liger_head
    p = Problem.random(mode, tokens, size, vocabulary)
    peaks = {name: round(peak_gib(head, p), 2) for name, head in heads.items()}
    return {
        "hidden": size,
        "mode": mode,
        "ms": median_milliseconds(heads, p, rounds),
        "peak_gib": peaks,
        "working_gib": round(working_gib(p), 3),
        "working_gib_at_10x_tokens": round(working_gib(Problem.random(mode, 10 * tokens, size, vocabulary)), 3),
    }


def table_row(result: dict[str, Any]) -> dict[str, str]:
    ms = result["ms"]
    row = {"Hidden": str(result["hidden"]), "Mode": result["mode"], "Bare, ms": f"{ms['bare']:.1f}"}
    row |= {name: f"{ms[name] / ms['bare']:.2f} ({result['peak_gib'][name]:.2f})" for name in ms if name != "bare"}
    return row | {"Working GiB, 1x / 10x": f"{result['working_gib']:.2f} / {result['working_gib_at_10x_tokens']:.2f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--hidden", type=int, nargs="+", default=[896, 2048, 4096])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--vocabulary", type=int, default=151936)
    parser.add_argument("--rounds", type=int, default=3, help="the median round is reported")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")

    setting = announce("trl", tokens=args.tokens, vocabulary=args.vocabulary)
    results = [
        measure(mode, args.tokens, size, args.vocabulary, args.rounds) for size in args.hidden for mode in args.modes
    ]
    print("Time as a multiple of the bare products, and peak GiB above the inputs.\n")
    print(tabulate(map(table_row, results), "keys", "github", disable_numparse=True, missingval="-"))
    if args.json:
        args.json.write_text(json.dumps(setting | {"results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
