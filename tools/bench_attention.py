"""Check and time packed attention with wide heads in bfloat16: the tiles in use, other tiles, and flash attention.

    python tools/bench_attention.py
    python tools/bench_attention.py --shapes gemma4-global --layouts shared

Times are microseconds in a CUDA graph. Those of dk and dv include adding up their copies. An error is the norm of the
difference from float32 over float32's norm, for the worst result. The status is 1 if the tiles in use are wrong.
"""

import argparse
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import machine
import numpy as np
import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from patchkit.kernels import card
from patchkit.kernels.attention import Layout, packed_attention, tiled
from patchkit.kernels.attention.by_hand import AttentionKernels
from patchkit.kernels.attention.configurations import Configuration, configuration
from patchkit.kernels.attention.sums import sum_repeats
from patchkit.kernels.precompile import precompiling

DEVICE, DTYPE, MOST_ERROR, REPEATS = torch.device("cuda", 0), torch.bfloat16, 1e-2, 10
Work = Callable[[], Sequence[Tensor]]


class Shape(NamedTuple):
    heads: tuple[int, int, int]
    size: int
    scale: float
    window: int | None


def tile(rows: int, keys: int, warps: int, stages: int, **others: int) -> dict[str, int]:
    return {"ROWS": rows, "KEYS": keys, "num_warps": warps, "num_stages": stages, **others}


SHAPES = {
    "qwen3.5": Shape((8, 2, 2), 256, 256**-0.5, None),
    "gemma4-local": Shape((8, 1, 1), 256, 1.0, 512),
    "gemma4-global": Shape((8, 1, 1), 512, 1.0, None),
}
LAYOUTS = {  # each row's own tokens, and how many it shares with the first
    "separate": [(length, 0) for length in (1010, 350, 720, 905, 480, 615, 830, 590)],
    "shared": [(610, 0), *((length, 190) for length in (340, 505, 180, 415, 260, 470, 300))],
}
_masked = functools.partial(tile, ALWAYS_MASKS=True)
# Changes to a `Configuration`. Each shape compiles its own, so those for heads of 256 are tried on one.
CANDIDATES: dict[str, list[dict[str, Any]]] = {
    "gemma4-local": [
        {"forward": _masked(64, 32, 4, 3)},
        {"forward": _masked(128, 32, 8, 5)},
        {"query_gradient": _masked(64, 16, 4, 3)},
        {"query_gradient": _masked(64, 64, 4, 3)},
        {"key_gradient": tile(64, 64, 8, 2), "value_gradient": None},
        {"key_gradient": tile(64, 64, 4, 2), "value_gradient": tile(32, 64, 4, 2)},
    ],
    "gemma4-global": [
        {"forward": _masked(64, 32, 8, 3)},
        {"forward": _masked(128, 64, 8, 4, PARTS=2, CHUNKS=8)},
        {"query_gradient": _masked(64, 16, 4, 3, PARTS=2)},
        {"query_gradient": _masked(64, 64, 8, 4, CHUNKS=4)},
        {"query_gradient": _masked(128, 64, 8, 6, PARTS=2, CHUNKS=16)},
        {"key_gradient": tile(16, 64, 4, 2, PARTS=2)},
        {"key_gradient": tile(64, 128, 8, 6, PARTS=2, CHUNKS=16)},
        {"value_gradient": tile(32, 64, 8, 2)},
    ],
}
WAVES = [{"waves": waves} for waves in (0, 0.5, 2)]


def layout_of(rows: Sequence[tuple[int, int]]) -> Layout:
    starts = np.cumsum([0, *(own for own, _ in rows)])
    keys = [np.r_[:shared, start : start + own] for (own, shared), start in zip(rows, starts, strict=False)]
    columns = np.concatenate([np.arange(shared, shared + own) for own, shared in rows])
    return Layout([own for own, _ in rows], keys, columns, DEVICE)


class Case:
    def __init__(self, name: str, layout: Layout) -> None:
        self.name, self.layout, self.shape = name, layout, (shape := SHAPES[name])
        joined = torch.randn(len(layout.columns), sum(shape.heads), shape.size, device=DEVICE)
        joined *= (2 / shape.scale) ** 0.5 * shape.size**-0.25  # so that the scores' deviation is 2
        self.inputs = q, _, _ = joined.to(DTYPE).split(shape.heads, 1)
        self.grad = torch.randn(q.shape, device=DEVICE).to(DTYPE)
        exact = [x.float().requires_grad_() for x in self.inputs]
        out, _ = packed_attention(exact[0], exact[1], exact[2], layout, scale=shape.scale, window=shape.window)
        truths = out.detach(), *torch.autograd.grad(out, exact, self.grad.float())
        self.truths = {"forward": truths[:1], "dq": truths[1:2], "dk dv": truths[2:], "all": truths}

    def tiling(self, options: Configuration) -> tiled.Tiling:
        (heads, key_heads, _), size, scale, window = self.shape
        with mock.patch.object(tiled, "configuration", return_value=options):
            return tiled.Tiling(self.layout, heads, key_heads, size, scale, window)

    def whole(self, flash: bool) -> tuple[str, Work]:
        """Forward and backward, as the fused layer runs them."""
        with mock.patch("patchkit.kernels.attention.by_hand.prefers_flash", return_value=flash):
            kernels = AttentionKernels(self.layout, *self.shape[:2], DTYPE, *self.shape[2:], None)
        kernels.ready_backward()

        def work() -> Sequence[Tensor]:
            tape: list[Any] = []
            q, k, v = self.inputs
            value_grad, out = torch.empty_like(v), kernels.forward(q, k, v, tape)
            return out, *kernels.backward(self.grad, tape, value_grad), value_grad

        return kernels.backend, work

    def jobs(self) -> Iterator[tuple[str, str, bool, Work]]:
        """What each computes, its title, and whether it is in use. Each kernel's inputs are from the tiles in use."""
        chosen, (q, k, v) = configuration(card.describe(DEVICE), self.shape.size), self.inputs
        for backend, work in dict(map(self.whole, (False, True))).items():
            yield "all", backend, backend == "Triton", work
        out, log_total = self.tiling(chosen).forward(q, k, v)
        _, mean = self.tiling(chosen).query_gradient(self.grad, q, k, v, out, log_total)

        def key_gradients(tiling: tiled.Tiling) -> Sequence[Tensor]:
            found = tiling.key_gradients(self.grad, q, k, v, log_total, mean)
            if not tiling.copies.gathers:
                return found
            order, bounds = tiling.copies.repeats
            return [sum_repeats(x, order, bounds, k.new_empty(k.shape)) for x in found]

        works: dict[str, Callable[[tiled.Tiling], Sequence[Tensor]]] = {
            "forward": lambda tiling: tiling.forward(q, k, v)[:1],
            "dq": lambda tiling: tiling.query_gradient(self.grad, q, k, v, out, log_total)[:1],
            "dk dv": key_gradients,
        }
        for kind, run in works.items():
            yield kind, "in use", True, functools.partial(run, self.tiling(chosen))
            for change in [*CANDIDATES.get(self.name, []), *WAVES]:
                if kind == {"forward": "forward", "query_gradient": "dq"}.get(next(iter(change)), "dk dv"):
                    yield kind, str(change), False, functools.partial(run, self.tiling(chosen._replace(**change)))

    def error(self, kind: str, results: Sequence[Tensor]) -> float:
        pairs = zip(results, self.truths[kind], strict=True)
        return float(torch.stack([(ours - truth).norm() / truth.norm() for ours, truth in pairs]).max())


def microseconds(work: Work) -> float:
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.stream(torch.cuda.Stream()):  # `torch.cuda.graph` would also empty the cache, each time
        graph.capture_begin()
        for _ in range(REPEATS):
            work()
        graph.capture_end()
    for _ in range(4):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return min(times) * 1000 / REPEATS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    given, is_wrong = parser.parse_args(), False
    machine.announce()
    torch.manual_seed(0)
    names = itertools.product(given.shapes, given.layouts)
    cases = {f"{shape}, {rows}": Case(shape, layout_of(LAYOUTS[rows])) for shape, rows in names}
    with precompiling():
        for case in cases.values():
            for *_, work in case.jobs():
                work()
    for name, case in cases.items():
        print(f"\n{name}: {len(case.layout.columns)} tokens")
        for kind, title, is_in_use, work in case.jobs():
            try:
                error = case.error(kind, work())
            except OutOfResources:
                print(f"{kind:8} does not fit: {title}", flush=True)
                is_wrong |= is_in_use
                continue
            is_wrong |= is_in_use and not error <= MOST_ERROR
            verdict = "" if error <= MOST_ERROR else "WRONG "
            print(f"{kind:8}{microseconds(work):7.0f} us  error {error:.4f}  {verdict}{title}", flush=True)
    sys.exit(is_wrong)


if __name__ == "__main__":
    main()
