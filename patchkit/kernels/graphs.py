"""Capture a function of tensors as a CUDA graph, and call it on other tensors of the same shapes.

Arguments are copied in and results out, so a graph keeps nothing between calls. That lets every graph on a device
work in one pool, which is reserved once and is then of no use to anything else.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from patchkit.kernels.copies import copy_all

Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_BUFFERS: weakref.WeakValueDictionary[object, Tensor] = weakref.WeakValueDictionary()


_WORKSPACE = 32 * 2**20  # cuBLAS's, which comes out of the pool
_CROWDED: set[torch.device] = set()  # those on which a capture has run out of memory


@functools.cache
def _pool_bytes(device: torch.device) -> int:
    return min(768 * 2**20, torch.cuda.get_device_properties(device).total_memory // 100)


def room(device: torch.device) -> int:
    """The bytes that a graph may work in. 0 where graphs are not to be used."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_allocator_backend() != "native":
        return 0
    return 0 if device in _CROWDED else _pool_bytes(device) - _WORKSPACE


class _Pool(NamedTuple):
    stream: torch.cuda.Stream
    anchor: torch.cuda.CUDAGraph  # a pool lasts only as long as one of its graphs


@functools.cache
def _pool(device: torch.device) -> _Pool:
    """One segment, which graphs of any size then divide. Left to itself, the pool would grow with each new size."""

    def reserve() -> Sequence[Tensor]:
        torch.zeros(1, device=device)  # a graph should not be empty
        return [torch.empty(_pool_bytes(device), dtype=torch.uint8, device=device)]

    if torch.cuda.mem_get_info(device)[0] < 2 * _pool_bytes(device):
        torch.cuda.empty_cache()  # as the allocator would, but not during a capture
    pool = _Pool(torch.cuda.Stream(device), torch.cuda.CUDAGraph())
    _record(pool.anchor, reserve, pool.stream, None, torch.Generator(device))
    return pool


def _record(
    graph: torch.cuda.CUDAGraph,
    work: Callable[[], Sequence[Tensor]],
    stream: torch.cuda.Stream,
    pool: "torch.cuda._POOL_HANDLE | None",
    generator: torch.Generator,
    draws: bool = False,
) -> Sequence[Tensor]:
    """As `torch.cuda.graph`, but it neither waits for the whole device nor empties the allocator's cache.

    Torch itself waits for the default stream when it gives a capture its random state: 2.13 in every capture, and
    2.14 in those that draw.
    """
    # Graphs that are captured under one generator share its tensors, and vLLM's cannot be written outside inference.
    default, current = torch.cuda.default_generators[stream.device.index], torch.cuda.current_stream(stream.device)
    shared = default.graphsafe_get_state()
    default.graphsafe_set_state(generator)
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            graph.capture_begin(pool=pool, capture_error_mode="relaxed")  # other threads may pin memory meanwhile
            if not draws:  # or sample
                default.graphsafe_set_state(shared)
            try:
                return work()
            finally:
                graph.capture_end()
    finally:
        default.graphsafe_set_state(shared)
        current.wait_stream(stream)


def capture(work: Callable[[], Sequence[Tensor]], device: torch.device, draws: bool) -> Callable[[], Sequence[Tensor]]:
    """A function that does the `work` again, into the same tensors. If it `draws`, it gets the usual random numbers."""
    graph, pool, generator = torch.cuda.CUDAGraph(), _pool(device), torch.Generator(device)
    torch.cuda.current_blas_handle()  # a thread's first call allocates
    results = _record(graph, work, pool.stream, pool.anchor.pool(), generator, draws)
    default = torch.cuda.default_generators[device.index]

    def replay() -> Sequence[Tensor]:
        if draws:
            generator.set_state(default.get_state())
        graph.replay()
        if draws:
            default.set_state(generator.get_state())
        return results

    return replay


def _buffers_like(examples: Sequence[Tensor]) -> list[Tensor]:
    """Graphs that are alive together share them."""
    found, counts = [], Counter[object]()
    for example in examples:
        kind = example.shape, example.dtype, example.device, torch.is_inference_mode_enabled()
        counts[kind] += 1
        if (tensor := _BUFFERS.get((kind, counts[kind]))) is None:
            tensor = _BUFFERS[kind, counts[kind]] = example.new_empty(example.shape)
        found.append(tensor)
    return found


class Graph:
    def __init__(self, function: Function, examples: Sequence[Tensor], draws: bool) -> None:
        """`function` must not wait for the device, nor copy from the host. Its results are contiguous."""
        self._function = function  # and so every other tensor that it reads
        self._arguments = _buffers_like(examples)
        self._replay = capture(functools.partial(function, self._arguments), examples[0].device, draws)

    def __call__(self, arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        """The results lie in the pool, so use or `keep` them before any graph runs again."""
        copy_all([argument.contiguous() for argument in arguments], self._arguments)
        return self._replay()


def keep(results: Sequence[Tensor]) -> list[Tensor]:
    """Copies, made in one launch."""
    if len(results) == 1:  # for which torch's launch is quicker
        return [results[0].clone()]
    copies = list(map(torch.empty_like, results))
    copy_all(results, copies)
    return copies


def try_graph(function: Function, examples: Sequence[Tensor], draws: bool) -> Graph | None:
    """None if memory is short, and then there is no more `room` on that device. A capture has run nothing."""
    try:
        return Graph(function, examples, draws)
    except torch.OutOfMemoryError:
        _CROWDED.add(examples[0].device)
        _pool.cache_clear()
        return None
