"""Time each layer kernel beside eager torch, torch.compile and Liger, on a GPU.

    python tools/bench_layers.py --kernels rms_norm rope --json layers.json

Times are the device's own: the launches are queued behind a wait, and the cache is emptied before each pass. Bandwidth
counts each input and output once, and is given as a share of a plain copy's. torch.compile specialises on the first
number of tokens, and compiles once more for all the others, as it would in training.
"""

import argparse
import functools
import importlib
import importlib.util
import json
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from machine import announce
from tabulate import tabulate
from torch import Tensor
from torch.nn import functional

from patchkit import kernels

PASSES = ("forward", "backward", "both")
EPS, HEAD, REPEATS = 1e-6, 128, 15
_WAIT_CYCLES = 3_000_000  # longer than the host takes to queue any one pass
Operation = Callable[..., Any]


@dataclass(frozen=True)
class Case:
    # Sizes are t for tokens, h for hidden, q and k for their heads, s for a head's size, or 1. A `!` takes no gradient.
    inputs: str
    traffic: tuple[float, float]  # elements moved forward and backward, in units of tokens x hidden
    patchkit: Operation
    eager: Operation
    liger: Operation
    dtype: torch.dtype = torch.bfloat16


def _liger(name: str, *options: Any) -> Operation:
    return lambda *tensors: getattr(importlib.import_module("liger_kernel.ops"), name).apply(*tensors, *options)


def _unit(x: Tensor) -> Tensor:
    wide = x.float()
    return wide * (wide.square().mean(-1, keepdim=True) + EPS).rsqrt()


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return _unit(x).to(x.dtype) * weight


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _rms_norm(total, weight), total


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    return [x * cos[:, None] + torch.cat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], 3) * sin[:, None] for x in (q, k)]


def _dynamic_tanh(x: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return (x * alpha).tanh() * weight + bias


CASES = {
    "rms_norm": Case("th h", (2, 3), kernels.rms_norm, _rms_norm, _liger("LigerRMSNormFunction", EPS)),
    "rms_norm_gemma": Case(
        "th h",
        (2, 3),
        functools.partial(kernels.rms_norm, offset=1.0),
        lambda x, weight: (_unit(x) * (weight.float() + 1)).to(x.dtype),
        _liger("LigerRMSNormFunction", EPS, 1.0, "gemma"),
    ),
    "rms_norm_heads": Case("tqs s", (2, 3), kernels.rms_norm, _rms_norm, _liger("LigerRMSNormFunction", EPS)),
    "add_rms_norm": Case(
        "th th h", (4, 4), kernels.add_rms_norm, _add_rms_norm, _liger("LigerFusedAddRMSNormFunction", EPS)
    ),
    "layer_norm": Case(
        "th h h",
        (2, 3),
        kernels.layer_norm,
        lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
        _liger("LigerLayerNormFunction", 1e-5),
    ),
    "rope": Case("1tqs 1tks 1ts! 1ts!", (2.5, 2.5), kernels.rope, _rope, _liger("LigerRopeFunction")),
    "swiglu": Case(
        "th th", (3, 5), kernels.glu, lambda gate, up: functional.silu(gate) * up, _liger("LigerSiLUMulFunction")
    ),
    "geglu": Case(
        "th th",
        (3, 5),
        functools.partial(kernels.glu, activation="gelu_tanh"),
        lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
        _liger("LigerGELUMulFunction"),
    ),
} | {
    name: Case("th 1 h h", (2, 3), kernels.dynamic_tanh, _dynamic_tanh, _liger("LigerDyTFunction"), dtype)
    for name, dtype in (("dynamic_tanh", torch.bfloat16), ("dynamic_tanh_float32", torch.float32))
}


class Problem:
    def __init__(self, case: Case, tokens: int, hidden: int) -> None:
        sizes = {"t": tokens, "h": hidden, "q": hidden // HEAD, "k": hidden // HEAD // 4, "s": HEAD, "1": 1}
        self.inputs = []
        for shape in case.inputs.split():
            tensor = torch.randn([sizes[letter] for letter in shape.rstrip("!")], dtype=case.dtype, device="cuda")
            tensor = tensor.transpose(1, 2) if tensor.ndim == 4 else tensor  # as attention has its heads
            self.inputs.append(tensor.requires_grad_("!" not in shape))
        self.upstream = [torch.randn_like(output) for output in self.forward(case.patchkit)]

    def forward(self, operation: Operation) -> list[Tensor]:
        outputs = operation(*self.inputs)
        return [outputs] if isinstance(outputs, Tensor) else list(outputs)

    def backward(self, outputs: list[Tensor]) -> None:
        torch.autograd.grad(outputs, [x for x in self.inputs if x.requires_grad], self.upstream)


@functools.cache
def _larger_than_the_cache() -> Tensor:
    return torch.ones(2**26, device="cuda")


def timed(work: Callable[[], Any]) -> tuple[Any, Callable[[], float]]:
    """The result, and a function that gives the microseconds once the device has finished."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_WAIT_CYCLES)
    _larger_than_the_cache().sum()
    start.record()
    result = work()
    end.record()
    return result, lambda: 1e3 * start.elapsed_time(end)


def copy_bytes_per_microsecond(tokens: int, hidden: int) -> float:
    source = torch.randn(tokens, hidden, device="cuda")
    target = torch.empty_like(source)
    clocks = [timed(lambda: target.copy_(source))[1] for _ in range(REPEATS)]
    torch.cuda.synchronize()
    return 2 * source.nbytes / statistics.median(clock() for clock in clocks)


def microseconds(problem: Problem, operation: Operation) -> list[float]:
    """For each of PASSES."""
    clocks = []
    for _ in range(2 + REPEATS):
        outputs, forward = timed(functools.partial(problem.forward, operation))
        clocks.append((forward, timed(functools.partial(problem.backward, outputs))[1]))
    torch.cuda.synchronize()
    samples = [(forward(), backward(), forward() + backward()) for forward, backward in clocks[2:]]
    return [round(statistics.median(column), 1) for column in zip(*samples, strict=True)]


def peak_mib(problem: Problem, operation: Operation) -> list[int]:
    """For each of PASSES, above what was allocated when it began."""
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    outputs = problem.forward(operation)
    forward, between = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    problem.backward(outputs)
    backward = torch.cuda.max_memory_allocated()
    return [round(size / 2**20) for size in (forward - start, backward - between, max(forward, backward) - start)]


def measure(name: str, token_counts: list[int], hidden: int, copy_rate: float) -> Iterator[dict[str, Any]]:
    torch.compiler.reset()
    case = CASES[name]
    contenders = {"patchkit": case.patchkit, "eager": case.eager, "compiled": torch.compile(case.eager)}
    contenders |= {"Liger": case.liger} if importlib.util.find_spec("liger_kernel") else {}
    for tokens in token_counts:
        times, peaks = {}, {}
        for contender, operation in contenders.items():
            problem = Problem(case, tokens, hidden)  # anew, because Liger overwrites its inputs
            times[contender], peaks[contender] = microseconds(problem, operation), peak_mib(problem, operation)
        for index, traffic in enumerate([*case.traffic, sum(case.traffic)]):
            rate = traffic * tokens * hidden * case.dtype.itemsize / times["patchkit"][index]
            yield {"kernel": name, "tokens": tokens, "pass": PASSES[index], "of_copy": round(rate / copy_rate, 3)} | {
                contender: [times[contender][index], peaks[contender][index]] for contender in contenders
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kernels", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--tokens", type=int, nargs="+", default=[16384, 8192, 4096, 2048, 1024])
    parser.add_argument("--hidden", type=int, default=4096, help=f"a multiple of {4 * HEAD}")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()
    if not torch.cuda.is_available() or args.hidden % (4 * HEAD):
        parser.error(f"this benchmark needs a CUDA device, and a hidden size that is a multiple of {4 * HEAD}")

    rate = copy_bytes_per_microsecond(max(args.tokens), args.hidden)
    setting = announce(hidden=args.hidden, copy_gb_s=round(rate / 1e3))
    rows = [row for name in args.kernels for row in measure(name, args.tokens, args.hidden, rate)]
    print("Microseconds (peak MiB).\n")
    cells = [{key: "{} ({})".format(*v) if isinstance(v, list) else v for key, v in row.items()} for row in rows]
    print(tabulate(cells, "keys", "github"))
    if args.json:
        args.json.write_text(json.dumps(setting | {"results": rows}) + "\n")


if __name__ == "__main__":
    main()
