"""Time one decode step of routed experts in a CUDA graph, for several tiles, in TB/s of the chosen experts' weights.

    python tools/bench_decode_experts.py --shapes qwen3-30b-a3b --ranks 0 --tiles 64,64,128,4,3,5 16,64,256,4,2,5

A tile is ROWS,COLUMNS,DEPTH_BYTES,WARPS,RESIDENT,MOST_STAGES of patchkit.kernels.decode.experts; the first row has its
own. Of 64 rows, some are live and choose at random; under `alike`, all choose the same experts. `error` is the largest
against torch in float32. Without a GPU, use --shapes tiny with TRITON_INTERPRET=1.
"""

import argparse
import contextlib
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from compile_decode_experts import live_rows
from tabulate import tabulate
from torch import Tensor

from patchkit.kernels.decode import experts
from patchkit.kernels.experts import formulas
from patchkit.kernels.experts.stacks import Activation, Stack, address_of
from patchkit.kernels.precompile import precompiling

CUDA = torch.cuda.is_available()
DEVICE, DTYPE = (torch.device("cuda", 0), torch.bfloat16) if CUDA else (torch.device("cpu"), torch.float32)
ROWS, CALLS = 64, 8 if CUDA else 1  # the calls choose differently, so that L2 holds nothing of use
CONSTANTS = "ROWS", "COLUMNS", "DEPTH_BYTES", "WARPS", "RESIDENT", "MOST_STAGES"
TILES = (
    "64,64,128,4,3,5",
    "64,64,256,4,2,5",
    "64,128,128,4,2,5",
    "32,64,256,4,2,5",
    "16,64,256,4,2,5",
    "16,128,128,4,2,6",
)
LOADS = {"64 live": (64, False), "16 live": (16, False), "2 live": (2, False), "64 alike": (64, True)}


class Shape(NamedTuple):
    experts: int
    slots: int
    width: int
    inner: int
    activation: Activation = Activation("silu")


SHAPES = {
    "qwen3-30b-a3b": Shape(128, 8, 2048, 768),
    "gpt-oss-20b": Shape(32, 4, 2880, 2880, Activation("clamped", True, 1.702, 7.0)),  # transposed, with biases
    "tiny": Shape(4, 2, 32, 16),
}


def new(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def stack_of(shape: Shape, outputs: int, inputs: int, rank: int) -> Stack:
    count, is_gpt_oss = shape.experts, shape.activation.kind == "clamped"
    weight = (new(count, inputs, outputs).mT if is_gpt_oss else new(count, outputs, inputs)).div_(inputs**0.5)
    adapter = (new(count, rank, inputs) / inputs**0.5, new(count, outputs, rank) / rank**0.5) if rank else ()
    return Stack(weight, address_of(weight), new(count, outputs) if is_gpt_oss else None, *adapter)


def seconds(work: Callable[[], object]) -> float:
    if CUDA:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            work()
        work = graph.replay
    repeats, taken = 5 if CUDA else 1, []
    for _ in range(repeats):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.get_device_module(DEVICE).synchronize()
        taken.append((time.perf_counter() - start) / repeats)
    return min(taken)


class Layer:
    def __init__(self, shape: Shape, rank: int) -> None:
        up, down = stack_of(shape, 2 * shape.inner, shape.width, rank), stack_of(shape, shape.width, shape.inner, rank)
        self._stacks, self._bytes = (up, down, shape.activation), up.weight[0].nbytes + down.weight[0].nbytes
        self._step, self._x = experts.ExpertStep(*self._stacks, DTYPE), new(ROWS, shape.width)
        self._gains, self._chosen = new(CALLS, ROWS, shape.experts).softmax(2).topk(shape.slots)
        self._exact = formulas.routed(self._x.float(), self._chosen[0], self._gains[0], *self._stacks)

    def error(self) -> float:
        out = self._step(self._x, self._chosen[0], self._gains[0], live_rows(ROWS, ROWS, DEVICE)).sum(0)
        return float(((out - self._exact).norm(dim=1) / self._exact.norm(dim=1)).max())

    def speed(self, live: int, are_alike: bool) -> str:
        rows = live_rows(ROWS, live, DEVICE)
        chosen = self._chosen[:, :1].repeat(1, ROWS, 1) if are_alike else self._chosen
        taken = seconds(lambda: [self._step(self._x, each, self._gains[0], rows) for each in chosen])
        read = sum(len(each[:live].unique()) for each in chosen) * self._bytes
        return f"{read / taken / 1e12:.2f} ({taken / CALLS * 1e6:.0f} us)"


def tiled(tile: str) -> Any:
    if tile == "own":
        return contextlib.nullcontext()
    values: dict[str, Any] = dict(zip(CONSTANTS, map(int, tile.split(",")), strict=True))
    return mock.patch.multiple(experts, **values, DEEP=(values["DEPTH_BYTES"], values["RESIDENT"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:2])
    parser.add_argument("--ranks", nargs="+", type=int, default=[0], help="of LoRA on both stacks; 0 is none")
    parser.add_argument("--tiles", nargs="*", default=TILES)
    options = parser.parse_args()
    tiles = ["own", *options.tiles]
    pairs = itertools.product(options.shapes, options.ranks)
    layers = {f"{name}, rank {rank}": Layer(SHAPES[name], rank) for name, rank in pairs}
    with precompiling() if CUDA else contextlib.nullcontext():
        for layer, tile in itertools.product(layers.values(), tiles):
            with tiled(tile):
                layer.error()
    for label, layer in layers.items():
        table = []
        for tile in tiles:
            with tiled(tile):
                table.append([tile, f"{layer.error():.0e}", *itertools.starmap(layer.speed, LOADS.values())])
        print(tabulate(table, [label, "error", *LOADS], disable_numparse=True), flush=True)


if __name__ == "__main__":
    main()
