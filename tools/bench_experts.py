"""Time the routed experts' kernels in bfloat16 on a GPU, and compare their results with torch's in float32.

    python tools/bench_experts.py --sweep

Times are the device's own, in microseconds: the launches are queued behind a wait. "Checkpointed" is a forward pass,
its repetition for the tape, and a backward pass. The status is 1 if the card's own configuration is off by more than
2%, or gives two different results.
"""

import argparse
import contextlib
import functools
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from compile_experts import SHAPES, Shape
from machine import announce
from tabulate import tabulate
from torch import Tensor

from patchkit.kernels.experts import adapters, by_hand, formulas, products
from patchkit.kernels.experts.configurations import MOST_SHALLOW, Configuration, Tile, configuration
from patchkit.kernels.experts.stacks import Gradients, Stack, Trained, address_of
from patchkit.kernels.precompile import precompiling
from patchkit.kernels.tape import Tape

DEVICE, DTYPE = torch.device("cuda"), torch.bfloat16
REPEATS = 5
_WAIT_CYCLES = 20_000_000  # longer than the host takes to queue a pass
MODES = {"frozen": Trained(), "LoRA": Trained(adapter=True), "trained": Trained(weight=True, bias=True)}
EVERYTHING = Trained(True, True, True)

_WIDE, _SQUARE, _TWO = Tile(128, 256, 64, 8, 4), Tile(128, 128, 64, 4, 3, 2), Tile(128, 128, 64, 8, 3, 1, 128)
_WIDE_HALVED, _LOW = _WIDE._replace(heights=2), Tile(64, 256, 32, 4, 5)
SWEEP = {  # for an H100, beside its own
    "first": [_WIDE, _SQUARE, _TWO],
    "shallow": [_WIDE_HALVED, _TWO._replace(heights=2), _LOW],
    "deep": [_WIDE, _SQUARE, _WIDE_HALVED._replace(stages=3)],
    "first_gradient": [_WIDE, _SQUARE._replace(heights=1), _TWO._replace(heights=2)],
    "weight_gradient": [Tile(128, 256, 64, 8, 5), Tile(128, 128, 64, 4, 5), Tile(128, 256, 32, 8, 7)],
    "low_rank": [Tile(64, 64, 64, 4, 4), Tile(128, 64, 64, 4, 4)],
    "adapter_gradient": [Tile(64, 64, 64, 4, 5), Tile(128, 64, 32, 4, 5)],
}


def measured(work: Callable[[Callable[..., Any]], object]) -> dict[str, int]:
    """The time under each name. `work` gets a function of a name, and of something to call with its arguments."""
    spans: dict[str, list[list[Any]]] = defaultdict(list)

    def timed(name: str, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        result = function(*args, **options)
        end.record()
        spans[name].append([start, end])
        return result

    samples = defaultdict(list)
    for _ in range(REPEATS):
        torch.cuda._sleep(_WAIT_CYCLES)
        work(timed)
        torch.cuda.synchronize()
        for name in list(spans):
            samples[name].append(1000 * sum(start.elapsed_time(end) for start, end in spans.pop(name)))
    return {name: round(statistics.median(values)) for name, values in samples.items()}


@contextlib.contextmanager
def tiled_by(tiles: Configuration) -> Iterator[None]:
    with (
        mock.patch.object(products, "configuration", lambda *_: tiles),
        mock.patch.object(by_hand, "configuration", lambda *_: tiles),
    ):
        yield


class Case:
    def __init__(self, shape: Shape, tokens: int, rank: int) -> None:
        experts, slots, width, inner, self.activation, transposed = shape

        def new(*size: int) -> Tensor:
            return torch.randn(size, device=DEVICE)

        def stack(outputs: int, inputs: int) -> Stack:
            weight = new(experts, inputs, outputs).mT if transposed else new(experts, outputs, inputs)
            weight, bias = (weight * inputs**-0.5).to(DTYPE), new(experts, outputs).to(DTYPE) if transposed else None
            a, b = new(experts, rank, inputs) * inputs**-0.5, (new(outputs, rank, experts) / rank).permute(2, 0, 1)
            return Stack(weight, address_of(weight), bias, a, b, 2.0)

        scores, self.chosen = (new(tokens, experts) + 0.2 * new(experts)).topk(slots)
        self.x, self.grad, self.gains = new(tokens, width).to(DTYPE), new(tokens, width).to(DTYPE), scores.softmax(1)
        self._stacks = stack(2 * inner, width), stack(width, inner)

    def stacks(self, adapted: bool) -> tuple[Stack, Stack]:
        up, down = (stack if adapted else stack._replace(a=None, b=None) for stack in self._stacks)
        return up, down

    def train(self, trained: Trained, checkpointed: bool = False) -> list[Tensor | None]:
        described = *self.stacks(trained.adapter), self.activation
        trained = trained._replace(bias=trained.bias and described[0].bias is not None)
        tape: Tape = []
        out = by_hand.forward(self.x, self.chosen, self.gains, *described, deque(maxlen=0) if checkpointed else tape)
        if checkpointed:
            by_hand.record(self.x, self.chosen, self.gains, *described, tape)
        x, gains, up, down = by_hand.backward(self.grad, *described, tape, (trained, trained), overwrites=True)
        return [out, x, gains, *up, *down]

    def expected(self, adapted: bool) -> list[Tensor | None]:
        def leaf(x: Any) -> Any:
            return None if x is None else x.float().detach().requires_grad_()

        x, gains = leaf(self.x), leaf(self.gains)
        up, down = (s._replace(**{n: leaf(getattr(s, n)) for n in Gradients._fields}) for s in self.stacks(adapted))
        out = formulas.routed(x, self.chosen, gains, up, down, self.activation)
        out.backward(self.grad.float())
        leaves = x, gains, *(getattr(stack, name) for stack in (up, down) for name in Gradients._fields)
        return [out.detach(), *(getattr(each, "grad", None) for each in leaves)]

    def check(self, trained: Trained, expected: list[Tensor | None]) -> tuple[float, bool]:
        """The largest error, and whether the results repeat."""
        results = zip(self.train(trained), self.train(trained), expected, strict=True)
        found = [(x, again, y) for x, again, y in results if x is not None and again is not None and y is not None]
        errors = torch.stack([(x - y).norm() / y.norm() for x, _, y in found])
        return errors.max().item(), all(torch.equal(x, again) for x, again, _ in found)

    def times(self, trained: Trained, tiles: Configuration) -> dict[str, int]:
        """Of one forward and backward pass, by the tile that a launch uses. "Copies" are those of the adapters."""
        tiles = Configuration(*(Tile(*tile) for tile in tiles))
        names = {id(tile): name for name, tile in tiles._asdict().items()}

        def work(timed: Callable[..., Any]) -> None:
            def timing(module: Any, attribute: str, name: str = "") -> Any:
                function = getattr(module, attribute)

                def run(*args: Any, **options: Any) -> Any:
                    return timed(name or next(names[id(x)] for x in args if id(x) in names), function, *args, **options)

                return mock.patch.object(module, attribute, run)

            with (
                tiled_by(tiles),
                timing(products, "_launch"),
                timing(by_hand, "outer"),
                timing(by_hand, "sort", "sort"),
                timing(by_hand, "combine", "combine"),
                timing(adapters, "for_products", "copies"),
                timing(adapters, "as_peft_has_it", "copies"),
            ):
                self.train(trained)

        return measured(work)

    def whole(self, trained: Trained) -> dict[str, int]:
        times = measured(lambda timed: timed("checkpointed", self.train, trained, checkpointed=True))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.train(trained, checkpointed=True)
        return times | {"peak MiB": (torch.cuda.max_memory_allocated() - before) // 2**20}

    def torch_times(self) -> dict[str, int]:
        """Of the products alone: the rows are sorted already, and nothing is activated or combined."""
        up, down = (stack.weight for stack in self._stacks)
        ends = torch.bincount(self.chosen.flatten(), minlength=len(up)).cumsum(0).int()
        sizes = up.shape[2], up.shape[1], down.shape[2]
        x, first, hidden = (torch.randn(self.chosen.numel(), size, dtype=DTYPE, device=DEVICE) for size in sizes)
        second, back = ("shallow" if size <= MOST_SHALLOW else "deep" for size in (sizes[2], sizes[1]))
        operands = [("first", x, up.mT), (second, hidden, down.mT), ("first_gradient", x, down), (back, first, up)]
        operands += [("weight_gradient", first.T, x), ("weight_gradient", x.T, hidden)]
        multiply = functools.partial(torch._grouped_mm, offs=ends)
        return measured(lambda timed: [timed(name, multiply, left, right) for name, left, right in operands])


def sweep(cases: dict[str, Case], own: Configuration, candidates: list[Configuration]) -> None:
    """A line for each kind of tile and each candidate. An error is that of all the tiles that ran together."""
    rows: dict[tuple[str, Tile], dict[str, Any]] = defaultdict(dict)
    for name, case in cases.items():
        expected = case.expected(adapted=True)
        for tiles in own, *candidates:
            with tiled_by(tiles):
                error, repeats = case.check(EVERYTHING, expected)
            times = case.times(EVERYTHING, tiles)
            for kind, tile in tiles._asdict().items():
                rows[kind, tile].setdefault(name, times.get(kind))
                rows[kind, tile].setdefault(f"% off {name[:3]}", f"{100 * error:.2f}{'' if repeats else ' varies'}")
    ordered = sorted(rows, key=lambda key: Configuration._fields.index(key[0]))
    lines = [{"": kind, " ".join(Tile._fields): " ".join(map(str, tile)), **rows[kind, tile]} for kind, tile in ordered]
    print(tabulate(lines, headers="keys"), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4500)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--sweep", action="store_true", help="try other tiles too, with LoRA and everything trained")
    given = parser.parse_args()
    announce()
    torch.manual_seed(0)
    cases = {name: Case(shape, given.tokens, given.rank) for name, shape in SHAPES.items()}
    own, count = configuration(DEVICE, DTYPE, DTYPE), max(map(len, SWEEP.values())) if given.sweep else 0
    candidates = [
        own._replace(**{kind: tiles[i] for kind, tiles in SWEEP.items() if i < len(tiles)}) for i in range(count)
    ]
    with precompiling():
        for case in cases.values():
            for trained in *MODES.values(), EVERYTHING:
                case.train(trained), case.train(trained, checkpointed=True)
            for tiles in candidates:
                with tiled_by(tiles):
                    case.train(EVERYTHING)
    rows, wrong = list[dict[str, Any]](), False
    for name, case in cases.items():
        for mode, trained in MODES.items():
            error, repeats = case.check(trained, case.expected(trained.adapter))
            wrong |= not (repeats and error < 0.02)
            checks = {"% off": f"{100 * error:.2f}", "repeats": repeats}
            rows.append({"": f"{name} {mode}", **checks, **case.whole(trained), **case.times(trained, own)})
        rows.append({"": f"{name} grouped_mm", **case.torch_times()})
    print(tabulate(rows, headers="keys"), end="\n\n", flush=True)
    if candidates:
        sweep(cases, own, candidates)
    if wrong:
        raise SystemExit("The results are wrong.")


if __name__ == "__main__":
    main()
