"""Time GRPO and cross-entropy beside Liger's and eager torch, on a GPU, in bfloat16.

    python tools/bench_losses.py --parts logits linear --json losses.json

`logits` times each pass twice. By the clock, from an idle device, launches and waits count. On the device, the launches
are queued behind a wait; the share of a copy's bandwidth comes from that time, and counts one read of the logits
forward, and a read and a write backward. patchkit and Liger both overwrite the logits. `patchkit, default` does not,
and always checks its targets, which Liger does only for cross-entropy.

`linear` times a steady stream of forward and backward passes through a head, as bench_head.py does.
"""

import argparse
import functools
import importlib.util
import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import bench_head
import torch
from bench_layers import PASSES, REPEATS, copy_bytes_per_microsecond, peak_mib, timed
from machine import announce
from tabulate import tabulate
from torch import Tensor

from patchkit.kernels import linear_logprobs
from patchkit.kernels.losses.cross_entropy import cross_entropy, linear_cross_entropy
from patchkit.kernels.losses.grpo import grpo_loss, linear_grpo_loss
from patchkit.kernels.losses.grpo_formula import grpo_compute_loss

LENGTH, BETA = 512, 0.1
LIGER = importlib.util.find_spec("liger_kernel") is not None
Loss = Callable[[Tensor], Tensor]


def _liger(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"liger_kernel.{module}"), name)


def _rollouts(logprobs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Advantages, a mask that keeps every token, and old and reference log-probs near the policy's."""
    old, ref = (logprobs + 0.2 * torch.randn_like(logprobs) for _ in range(2))
    return torch.randn_like(logprobs[:, 0]), torch.ones_like(logprobs, dtype=torch.int64), old, ref


def _check_agreement(losses: dict[str, Tensor]) -> None:
    for name, loss in losses.items():  # some come back in bfloat16
        torch.testing.assert_close(loss.float(), losses["patchkit"], rtol=1e-2, atol=1e-3, msg=f"{name}: {losses}")


class Logits:
    def __init__(self, batch: int, positions: int, vocabulary: int) -> None:
        torch.manual_seed(0)
        self.source = torch.randn(batch, positions, vocabulary, dtype=torch.bfloat16, device="cuda") * 2
        self.targets = torch.randint(vocabulary, (batch, LENGTH), device="cuda")
        self.logits = self.source.clone().requires_grad_()

    def restore(self) -> None:
        self.logits.data.copy_(self.source)

    def forward(self, loss: Loss) -> list[Tensor]:
        return [loss(self.logits)]

    def backward(self, outputs: list[Tensor]) -> None:
        torch.autograd.grad(outputs, self.logits)


def grpo_losses(p: Logits, level: str) -> dict[str, Loss]:
    def logprobs(logits: Tensor) -> Tensor:
        return logits[:, :-1].log_softmax(2, dtype=torch.float32).gather(2, p.targets[..., None]).squeeze(2)

    advantages, mask, old, ref = _rollouts(logprobs(p.source))
    shared: dict[str, Any] = {"beta": BETA, "loss_type": "dapo", "importance_sampling_level": level}
    shared["use_bias_correction_kl"] = False
    options: dict[str, Any] = shared | {"old_logprobs": old, "ref_logprobs": ref}
    ours: Any = functools.partial(grpo_loss, targets=p.targets, advantages=advantages, mask=mask, **options)
    losses: dict[str, Loss] = {
        "patchkit": lambda x: ours(x, inplace=True, check_targets=False).loss,
        "patchkit, default": lambda x: ours(x).loss,
        "eager": lambda x: grpo_compute_loss(logprobs(x), advantages, mask, **options)[0],
    }
    if LIGER:
        theirs = _liger("transformers.grpo_loss", "triton_grpo_loss")
        shared |= {"temperature": 1.0, "eps_high": 0.2, "inplace": True, "reduce": True}
        losses["Liger"] = lambda x: theirs(x, old, ref, p.targets, advantages, mask, **shared)[0]
    return losses


def cross_entropy_losses(p: Logits, smoothing: float) -> dict[str, Loss]:
    options: dict[str, Any] = {"label_smoothing": smoothing}
    losses: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "patchkit": functools.partial(cross_entropy, inplace=True, **options),
        "patchkit, default": functools.partial(cross_entropy, **options),
        "eager": lambda x, targets: torch.nn.functional.cross_entropy(x.float(), targets, **options),
    }
    if LIGER:
        losses["Liger"] = _liger("transformers", "LigerCrossEntropyLoss")(**options)
    targets = p.targets.flatten()
    return {name: functools.partial(lambda f, x: f(x.flatten(0, 1), targets), loss) for name, loss in losses.items()}


ON_LOGITS: dict[str, Callable[[Logits], dict[str, Loss]]] = {
    "grpo, token": functools.partial(grpo_losses, level="token"),
    "grpo, sequence": functools.partial(grpo_losses, level="sequence"),
    "cross-entropy": functools.partial(cross_entropy_losses, smoothing=0.0),
    "cross-entropy, smoothed": functools.partial(cross_entropy_losses, smoothing=0.1),
}


def clocked(work: Callable[[], Any]) -> tuple[Any, Callable[[], float]]:
    """As `timed`, but by the host's clock, from an idle device to an idle device."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    elapsed = 1e6 * (time.perf_counter() - start)
    return result, lambda: elapsed


def microseconds(p: Logits, losses: dict[str, Loss], timer: Any, repeats: int) -> dict[str, list[float]]:
    """For each of PASSES. The contenders take turns, so that a slow spell of the host falls on them all."""
    clocks: dict[str, list[Any]] = {name: [] for name in losses}
    for _, (name, loss) in itertools.product(range(repeats), losses.items()):
        p.restore()
        outputs, forward = timer(functools.partial(p.forward, loss))
        backward = timer(functools.partial(p.backward, outputs))[1]
        p.restore()
        clocks[name].append((forward, backward, timer(lambda loss=loss: p.backward(p.forward(loss)))[1]))
    torch.cuda.synchronize()
    return {
        name: [round(statistics.median(clock() for clock in column), 1) for column in zip(*rows, strict=True)]
        for name, rows in clocks.items()
    }


def on_logits(
    kinds: list[str], batches: list[int], vocabularies: list[int], copy_rate: float
) -> Iterator[dict[str, Any]]:
    for kind, vocabulary, batch in itertools.product(kinds, vocabularies, batches):
        p = Logits(batch, LENGTH + kind.startswith("grpo"), vocabulary)  # Liger's GRPO takes one position more
        losses = ON_LOGITS[kind](p)
        values, peaks = {}, {}
        for name, loss in losses.items():
            p.restore()
            values[name] = loss(p.logits).detach()
            peaks[name] = peak_mib(p, loss)  # type: ignore[arg-type]
        _check_agreement(values)
        clock, device = microseconds(p, losses, clocked, 3 * REPEATS), microseconds(p, losses, timed, REPEATS)
        for index, name in enumerate(PASSES):
            rate = (index + 1) * batch * LENGTH * vocabulary * p.logits.itemsize / device["patchkit"][index]
            row = {"loss": kind, "vocabulary": vocabulary, "batch": batch, "pass": name}
            figures = {key: [column[key][index] for column in (clock, device, peaks)] for key in losses}
            yield row | {"of_copy": round(rate / copy_rate, 3)} | figures


def linear_cross_entropies() -> dict[str, bench_head.Head]:
    heads: dict[str, bench_head.Head] = {"patchkit": lambda p: linear_cross_entropy(p.hidden, p.weight, p.targets)}
    if LIGER:
        default = _liger("transformers", "LigerFusedLinearCrossEntropyLoss")()
        heads |= {
            "Liger": bench_head.liger_head,
            "Liger, 16-bit sums": lambda p: default(p.weight, p.hidden, p.targets),
        }
    return heads


def linear_grpo_losses(problem: bench_head.Problem, on_policy: bool) -> dict[str, bench_head.Head]:
    targets, shape = problem.targets.view(-1, LENGTH), (-1, LENGTH, problem.hidden.shape[1])
    with torch.no_grad():
        advantages, mask, old, ref = _rollouts(linear_logprobs(problem.hidden.view(shape), problem.weight, targets)[0])
    shared: dict[str, Any] = {"beta": 0.0 if on_policy else BETA, "use_bias_correction_kl": False}
    others = {} if on_policy else {"old": old, "ref": ref}
    ours: dict[str, Any] = (
        shared | {"advantages": advantages, "mask": mask} | {f"{name}_logprobs": x for name, x in others.items()}
    )
    heads: dict[str, bench_head.Head] = {
        "patchkit": lambda p: linear_grpo_loss(p.hidden.view(shape), p.weight, targets, **ours).loss
    }
    if LIGER:  # four sequences a chunk fill its tile; its default is one
        module = _liger("chunked_loss", "LigerFusedLinearGRPOLoss")(use_ref_model=not on_policy, chunk_size=4, **shared)
        theirs = {f"{name}_per_token_logps": x for name, x in others.items()}
        heads["Liger"] = lambda p: module(p.hidden.view(shape), p.weight, targets, mask, advantages, **theirs)[0]
    return heads


def through_a_head(batches: list[int], size: int, vocabulary: int, rounds: int) -> Iterator[dict[str, Any]]:
    kinds = ["cross-entropy", "grpo", "grpo, on-policy"]
    for kind, mode, batch in itertools.product(kinds, ["frozen", "trained"], batches):
        if kind == "grpo, on-policy" and mode == "frozen":  # the same work as off-policy
            continue
        p = bench_head.Problem.random(mode, batch * LENGTH, size, vocabulary)
        heads = linear_cross_entropies() if kind == "cross-entropy" else linear_grpo_losses(p, kind != "grpo")
        _check_agreement({name: loss.detach() for name, head in heads.items() if (loss := head(p)) is not None})
        heads["bare"] = bench_head.bare_products
        peaks = {name: round(bench_head.peak_gib(head, p), 2) for name, head in heads.items()}
        ms = bench_head.median_milliseconds(heads, p, rounds)
        yield {"loss": kind, "head": mode, "tokens": batch * LENGTH} | {name: [ms[name], peaks[name]] for name in heads}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", default=["logits", "linear"], choices=["logits", "linear"])
    parser.add_argument("--losses", nargs="+", default=list(ON_LOGITS), choices=ON_LOGITS, help="those on logits")
    parser.add_argument("--batch", type=int, nargs="+", default=[2, 4, 8, 16], help=f"sequences of {LENGTH} tokens")
    parser.add_argument("--vocabulary", type=int, nargs="+", default=[32000, 151936], help="a head has the largest")
    parser.add_argument("--linear-batch", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--hidden", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3, help="for a head, the median round is reported")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")

    rate = copy_bytes_per_microsecond(max(args.batch) * LENGTH, max(args.vocabulary) // 2)
    record = announce(hidden=args.hidden, copy_gb_s=round(rate / 1e3))
    parts = {
        "logits": (["clock us", "device us", "peak MiB"], on_logits(args.losses, args.batch, args.vocabulary, rate)),
        "linear": (
            ["ms", "peak GiB"],
            through_a_head(args.linear_batch, args.hidden, max(args.vocabulary), args.rounds),
        ),
    }
    for part in args.parts:
        units, rows = parts[part]
        record[part] = {"units": units, "results": list(rows)}
        print(f"\n{part}: {', '.join(units)}\n\n{tabulate(record[part]['results'], 'keys', 'github')}")
        if args.json:
            args.json.write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
