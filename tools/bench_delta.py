"""Time the gated delta rule's kernels in bfloat16 on a GPU, and compare their results with torch's in float64.

    python tools/bench_delta.py --sweep

Times are the device's own, in microseconds: the launches are queued behind a wait. The status is 1 if the card's own
configuration is off by more than 1%, or gives two different results.
"""

import argparse
import contextlib
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
from machine import announce
from tabulate import tabulate
from torch import Tensor
from torch.nn import functional

from patchkit.kernels.launcher import launcher
from patchkit.kernels.precompile import precompiling
from patchkit.kernels.recurrent import delta
from patchkit.kernels.recurrent.delta import DeltaRule, Heads
from patchkit.kernels.recurrent.delta_configurations import HOPPER, NARROW, Configuration
from patchkit.kernels.recurrent.tree import NOTHING, Tree
from patchkit.kernels.tape import Tape

DEVICE = torch.device("cuda")
REPEATS = 7
_WAIT_CYCLES = 6_000_000  # longer than the host takes to queue all passes
_ROWS = 410, 980, 655, 530, 720, 845, 600, 760
CASES = {  # runs of tokens, each with the token that it goes on from
    "8 rows": [(tokens, NOTHING) for tokens in _ROWS],
    "1 prompt, 8 completions": [(200, NOTHING), *((tokens - 250, 199) for tokens in _ROWS)],
    "1 row": [(8192, NOTHING)],
}


def _hopper(scan: tuple[int, int, int], gradient: tuple[int, int]) -> Configuration:
    walking = dict(zip(("VALUES", "STAGES", "num_warps"), scan, strict=True))
    summing = {"VALUES": gradient[0], "num_stages": gradient[1], "num_warps": 4}
    return HOPPER._replace(scan=walking, scan_gradient=walking, query_gradient=summing, key_gradient=summing)


SWEEP = {  # for an H100
    "scans 64/2/4, others 64/2": _hopper((64, 2, 4), (64, 2)),
    "scans 64/3/4, others 64/1": _hopper((64, 3, 4), (64, 1)),
    "narrow": NARROW,
}


def reference(tree: Tree, heads: Heads, qkv: Tensor, a: Tensor, b: Tensor, log_rate: Tensor, bias: Tensor) -> Tensor:
    """The usual chunked form, with the heads first."""
    q, k, v = qkv.split([heads.keys * heads.key_size] * 2 + [heads.values * heads.value_size], 1)
    q, k = (x.unflatten(1, (heads.keys, -1)).repeat_interleave(heads.values // heads.keys, 1) for x in (q, k))
    q, k = (x * (x.square().sum(2, True) + 1e-6).rsqrt() for x in (q, k))
    logs, betas = -log_rate.exp() * functional.softplus(a + bias), b.sigmoid()
    tensors = q * heads.key_size**-0.5, k, v.unflatten(1, (heads.values, -1)), logs[..., None], betas[..., None]
    bounds, parents, _ = tree.segments
    segments = zip(*(x.transpose(0, 1).split(np.diff(bounds).tolist(), 1) for x in tensors), strict=True)
    outputs, ends = [], list[Tensor]()
    for parent, segment in zip(parents, segments, strict=True):
        state = ends[parent] if parent >= 0 else qkv.new_zeros(heads[1:])
        for q, k, v, log, beta in zip(*(x.split(128, 1) for x in segment), strict=True):
            since = log.cumsum(1)
            between = (since - since.mT).tril().exp().tril()
            lower, errors = (beta * k @ k.mT * between).tril(-1), beta * (v - since.exp() * k @ state)
            news = torch.linalg.solve_triangular(lower, errors, upper=False, unitriangular=True)
            outputs.append(since.exp() * q @ state + (q @ k.mT * between) @ news)
            state = since[:, -1:].exp() * state + k.mT @ ((since[:, -1:] - since).exp() * news)
        ends.append(state)
    return torch.cat(outputs, 1).transpose(0, 1)


class Case:
    def __init__(self, runs: Sequence[tuple[int, int]], heads: Heads) -> None:
        lengths, befores = np.array(runs).T
        previous = np.arange(tokens := lengths.sum()) - 1
        previous[lengths.cumsum() - lengths] = befores
        self.tree, self.heads = Tree(previous, np.array([], dtype=int), DEVICE), heads

        def new(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)

        qkv = functional.silu(new(tokens, 2 * heads.keys * heads.key_size + heads.values * heads.value_size))
        log_rate = torch.linspace(-6, 2, heads.values, device=DEVICE)
        a, b = new(tokens, 2 * heads.values).chunk(2, 1)
        self.inputs = qkv, a, b, log_rate, new(heads.values)
        self.grad = new(tokens, heads.values, heads.value_size)

    def rule(self, configuration: Configuration | None) -> DeltaRule:
        chosen = mock.patch.object(delta, "configuration", return_value=configuration)
        with chosen if configuration else contextlib.nullcontext():
            return DeltaRule(self.tree, self.heads, self.grad.dtype)

    def _parts(self, out: Tensor, qkv: Tensor, *others: Any) -> list[Tensor]:
        keys = self.heads.keys * self.heads.key_size
        return [out, *qkv.tensor_split([keys, 2 * keys], 1), *others]

    def expected(self) -> list[Tensor]:
        leaves = [x.double().requires_grad_() for x in self.inputs]
        out = reference(self.tree, self.heads, *leaves)
        return self._parts(out.detach(), *torch.autograd.grad(out, leaves, self.grad.double()))

    def train(self, rule: DeltaRule) -> list[Tensor]:
        tape: Tape = []
        out, _ = rule.forward(*self.inputs, None, tape)
        a_grad, b_grad = (x.new_empty(x.shape) for x in self.inputs[1:3])
        qkv_grad, *others = rule.backward(self.grad, tape, a_grad, b_grad, trains=True)
        return self._parts(out, qkv_grad, a_grad, b_grad, *others)

    def times(self, rule: DeltaRule) -> dict[str, float]:
        """Of each kernel in one forward and backward pass, and of all that a checkpointed layer runs."""
        spans: dict[str, list[list[Any]]] = defaultdict(list)

        def timed(name: str, work: Callable[..., object]) -> Callable[..., None]:
            def run(*args: Any, **options: Any) -> None:
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                start.record()
                work(*args, **options)
                end.record()
                spans[name].append([start, end])

            return run

        def timing(kernel: triton.JITFunction, *grid: int) -> Callable[..., None]:
            return timed(kernel.fn.__name__.removeprefix("delta_").removesuffix("_kernel"), launcher(kernel, *grid))

        samples = defaultdict(list)
        for _ in range(REPEATS):
            torch.cuda._sleep(_WAIT_CYCLES)
            timed("checkpointed", lambda: (rule.forward(*self.inputs, None, deque(maxlen=0)), self.train(rule)))()
            with mock.patch.object(delta, "launcher", timing):
                self.train(rule)
            torch.cuda.synchronize()
            for name in list(spans):
                samples[name].append(1000 * sum(start.elapsed_time(end) for start, end in spans.pop(name)))
        return {name: round(statistics.median(values)) for name, values in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", type=int, default=16, help="of values, for 16 of keys")
    parser.add_argument("--sweep", action="store_true", help="try other launch configurations too")
    given = parser.parse_args()
    announce()
    torch.manual_seed(0)
    cases = {name: Case(runs, Heads(16, given.heads, 128, 128)) for name, runs in CASES.items()}
    configurations = {"own": None, **(SWEEP if given.sweep else {})}
    with precompiling():
        for configuration in configurations.values():
            cases["8 rows"].train(cases["8 rows"].rule(configuration))
    expected, wrong = {name: case.expected() for name, case in cases.items()}, False
    for label, configuration in configurations.items():
        rows = []
        for name, case in cases.items():
            rule = case.rule(configuration)
            results = case.train(rule)
            errors = [((x - y).norm() / y.norm()).item() for x, y in zip(results, expected[name], strict=True)]
            repeats = all(all(map(torch.equal, results, case.train(rule))) for _ in range(REPEATS))
            wrong |= configuration is None and not (repeats and all(error < 0.01 for error in errors[:6]))
            percents = " ".join(f"{100 * error:.2f}" for error in errors)
            rows.append(
                {label: name, **case.times(rule), "% off: out q k v a b rate bias": percents, "repeats": repeats}
            )
        print(tabulate(rows, headers="keys"), end="\n\n", flush=True)
    if wrong:
        raise SystemExit("The results are wrong.")


if __name__ == "__main__":
    main()
