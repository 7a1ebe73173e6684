"""Causal attention over packed sequences in Triton, which reads shared keys where they lie.

    p = softmax(scale * q @ k.T)    out = p @ v
    ds = scale * p * (dout @ v.T - sum(dout * out))    dq = ds @ k    dk = ds.T @ q    dv = p.T @ dout

A row is one query head of one token, and a tile takes all the heads that share a key head. So a tile spans few tokens,
little of it lies beyond the diagonal, and the keys' gradient is summed over those heads as it is made. There are no
atomics: one kernel makes dq, and another makes dk and dv, for each sequence that sees the key.

Tensors are [tokens, heads, size], and only their first stride is free.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels import card
from patchkit.kernels.attention.configurations import HEAD_SIZES, configuration, serves
from patchkit.kernels.attention.layout import Indices, Layout, to_device
from patchkit.kernels.launcher import launcher
from patchkit.kernels.triton_math import LOG2_E

_VARYING = {"do_not_specialize": ["all_rows"], "do_not_specialize_on_alignment": ["tiles_ptr", "keys_ptr"]}


@triton.jit
def _tile(tiles_ptr: tl.tensor, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The key head, and then an entry of `_tiles`, with its queries counted in rows."""
    entry = tiles_ptr + tl.program_id(0) // KEY_HEADS * 5
    first_row, rows = tl.load(entry) * GROUP, tl.load(entry + 1) * GROUP
    return tl.program_id(0) % KEY_HEADS, first_row, rows, tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 4)


@triton.jit
def _at(pointer: tl.tensor, token: tl.tensor, stride: tl.tensor, head: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return pointer + (token.to(tl.int64) * stride + head * SIZE)[:, None] + tl.arange(0, SIZE)


@triton.jit
def _sees(place: tl.tensor, key: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    seen = key <= place
    if WINDOW is not None:
        seen &= key > place - WINDOW
    return seen


@triton.jit
def _reach(first: tl.tensor, KEYS: tl.constexpr, WINDOW: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For queries from place `first` on: the first key to read, and the first whose block needs a mask."""
    low, partial = 0, (first + 1) // KEYS * KEYS
    if WINDOW is not None:
        low, partial = tl.maximum(first + 1 - WINDOW, 0), 0
    return low, partial


@triton.jit(**_VARYING)
def attend_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    log_total_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    all_rows: tl.tensor,
    scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    ALWAYS_MASKS: tl.constexpr,
) -> None:
    head, first_row, rows, first_key, keys, start = _tile(tiles_ptr, KEY_HEADS, GROUP)
    own, shared = start + tl.arange(0, ROWS), keys - rows // GROUP
    row = tl.minimum(own, rows - 1)
    token, query_head, place = (first_row + row) // GROUP, head * GROUP + row % GROUP, shared + row // GROUP
    q = tl.load(_at(q_ptr, token, q_stride, query_head, SIZE))
    peak, total = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    out = tl.zeros((ROWS, SIZE), tl.float32)
    low, partial = _reach(shared + start // GROUP, KEYS, WINDOW)
    high = tl.minimum(shared + (start + ROWS - 1) // GROUP + 1, keys)
    for block in range(low, high, KEYS):
        key = block + tl.arange(0, KEYS)
        source = tl.load(keys_ptr + first_key + tl.minimum(key, keys - 1))
        scores = tl.dot(q, tl.load(_at(k_ptr, source, k_stride, head, SIZE)).T)
        if ALWAYS_MASKS or block >= partial:
            scores = tl.where(_sees(place[:, None], key, WINDOW), scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * (scale * LOG2_E))
        p, decay = tl.exp2(scores * (scale * LOG2_E) - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * decay + tl.sum(p, 1)
        v = tl.load(_at(v_ptr, source, v_stride, head, SIZE))
        out = tl.dot(p.to(v.dtype), v, out * decay[:, None])
    out_ptrs = _at(out_ptr, token, KEY_HEADS * GROUP * SIZE, query_head, SIZE)
    tl.store(out_ptrs, (out * (1 / total)[:, None]).to(q.dtype), (own < rows)[:, None])
    tl.store(log_total_ptr + head * all_rows + first_row + own, peak + tl.log2(total), own < rows)


@triton.jit(**_VARYING)
def query_gradient_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    q_grad_ptr: tl.tensor,
    log_total_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    all_rows: tl.tensor,
    scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    ALWAYS_MASKS: tl.constexpr,
) -> None:
    """Also leaves each row's `mean`, sum(dout * out), for the keys' kernel."""
    head, first_row, rows, first_key, keys, start = _tile(tiles_ptr, KEY_HEADS, GROUP)
    own, shared = start + tl.arange(0, ROWS), keys - rows // GROUP
    row = tl.minimum(own, rows - 1)
    token, query_head, place = (first_row + row) // GROUP, head * GROUP + row % GROUP, shared + row // GROUP
    width: tl.constexpr = KEY_HEADS * GROUP * SIZE
    q = tl.load(_at(q_ptr, token, q_stride, query_head, SIZE))
    grad = tl.load(_at(grad_ptr, token, width, query_head, SIZE))
    mean = tl.sum(grad.to(tl.float32) * tl.load(_at(out_ptr, token, width, query_head, SIZE)).to(tl.float32), 1)
    tl.store(mean_ptr + head * all_rows + first_row + own, mean, own < rows)
    log_total = tl.load(log_total_ptr + head * all_rows + first_row + row)
    q_grad = tl.zeros((ROWS, SIZE), tl.float32)
    low, partial = _reach(shared + start // GROUP, KEYS, WINDOW)
    high = tl.minimum(shared + (start + ROWS - 1) // GROUP + 1, keys)
    for block in range(low, high, KEYS):
        key = block + tl.arange(0, KEYS)
        source = tl.load(keys_ptr + first_key + tl.minimum(key, keys - 1))
        k, v = tl.load(_at(k_ptr, source, k_stride, head, SIZE)), tl.load(_at(v_ptr, source, v_stride, head, SIZE))
        p = tl.exp2(tl.dot(q, k.T) * (scale * LOG2_E) - log_total[:, None])
        if ALWAYS_MASKS or block >= partial:
            p = tl.where(_sees(place[:, None], key, WINDOW), p, 0.0)
        q_grad = tl.dot((p * (tl.dot(grad, v.T) - mean[:, None])).to(k.dtype), k, q_grad)
    tl.store(_at(q_grad_ptr, token, width, query_head, SIZE), (q_grad * scale).to(q.dtype), (own < rows)[:, None])


@triton.jit(**_VARYING)
def key_gradient_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    k_grad_ptr: tl.tensor,
    v_grad_ptr: tl.tensor,
    log_total_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    all_rows: tl.tensor,
    scale: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """The scores are transposed here, [keys, rows]."""
    head, first_row, rows, first_key, keys, start = _tile(tiles_ptr, KEY_HEADS, GROUP)
    key, shared = start + tl.arange(0, KEYS), keys - rows // GROUP
    source = tl.load(keys_ptr + first_key + tl.minimum(key, keys - 1))
    k, v = tl.load(_at(k_ptr, source, k_stride, head, SIZE)), tl.load(_at(v_ptr, source, v_stride, head, SIZE))
    k_grad, v_grad = tl.zeros((KEYS, SIZE), tl.float32), tl.zeros((KEYS, SIZE), tl.float32)
    high = rows
    if WINDOW is not None:
        high = tl.minimum((start + KEYS - 1 + WINDOW - shared) * GROUP, rows)
    for block in range(tl.maximum(start - shared, 0) * GROUP, high, ROWS):
        own = block + tl.arange(0, ROWS)
        row = tl.minimum(own, rows - 1)
        token, query_head = (first_row + row) // GROUP, head * GROUP + row % GROUP
        q = tl.load(_at(q_ptr, token, q_stride, query_head, SIZE))
        grad = tl.load(_at(grad_ptr, token, KEY_HEADS * GROUP * SIZE, query_head, SIZE))
        log_total = tl.load(log_total_ptr + head * all_rows + first_row + own, own < rows, float("inf"))
        mean = tl.load(mean_ptr + head * all_rows + first_row + own, own < rows, 0.0)
        p = tl.exp2(tl.dot(k, q.T) * (scale * LOG2_E) - log_total)
        p = tl.where(_sees(shared + own // GROUP, key[:, None], WINDOW), p, 0.0)
        v_grad = tl.dot(p.to(grad.dtype), grad, v_grad)
        k_grad = tl.dot((p * (tl.dot(v, grad.T) - mean)).to(q.dtype), q, k_grad)
    inside = (key < keys)[:, None]
    tl.store(_at(k_grad_ptr, first_key + key, KEY_HEADS * SIZE, head, SIZE), (k_grad * scale).to(k.dtype), inside)
    tl.store(_at(v_grad_ptr, first_key + key, KEY_HEADS * SIZE, head, SIZE), v_grad.to(v.dtype), inside)


def _is_tuned_for(device: torch.device) -> bool:
    return serves(card.describe(device))


def supports(
    layout: Layout, heads: Sequence[int], size: int, dtype: torch.dtype, scale: float, window: int | None
) -> bool:
    queries, keys, values = heads
    if not _is_tuned_for(layout.device) or dtype.itemsize != 2 or size not in HEAD_SIZES or scale <= 0:
        return False
    return keys == values and queries % keys == 0 and layout.goes_by_index(window)


class Tiling:
    """The launches for one layout and one shape of heads. Make it before any CUDA graph is captured."""

    def __init__(self, layout: Layout, heads: int, key_heads: int, size: int, scale: float, window: int | None) -> None:
        self._options = configuration(card.describe(layout.device), size)
        self._scale, self._group, self._window = scale, heads // key_heads, window
        counts = np.array([layout.query_counts, list(map(len, layout.keys))])
        by_rows = _tiles(counts, counts[0] * self._group, self._options.forward["ROWS"])
        by_keys = _tiles(counts, counts[1], self._options.key_gradient["KEYS"])
        # Those with most work come first, so that a launch does not end on a long one.
        by_rows = by_rows[np.argsort(by_rows[:, 1] - by_rows[:, 3] - by_rows[:, 4] // self._group)]
        by_keys = by_keys[np.argsort(-np.minimum(by_keys[:, 1], by_keys[:, 3] - by_keys[:, 4]))]
        tables = [np.concatenate(layout.keys), by_rows, by_keys]
        self._keys, self._by_rows, self._by_keys = to_device(tables, layout.device, torch.int32)

    def _launch(self, kernel: triton.JITFunction, tiles: Tensor, options: dict[str, int], *tensors: Tensor) -> None:
        q, k, v, *_ = tensors
        scalars = q.stride(0), k.stride(0), v.stride(0), len(q) * self._group, self._scale
        shape = k.shape[1], self._group, q.shape[2], self._window
        launcher(kernel, len(tiles) * k.shape[1])(*tensors, tiles, self._keys, *scalars, *shape, **options)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and each row's log-sum-exp in bits."""
        out, log_total = q.new_empty(q.shape), q.new_empty(q.shape[:2].numel(), dtype=torch.float32)
        self._launch(attend_kernel, self._by_rows, self._options.forward, q, k, v, out, log_total)
        return out, log_total

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_total: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`grad` is contiguous. The keys' and the values' gradients are for each sequence's keys, end to end."""
        q_grad, mean = torch.empty_like(out), torch.empty_like(log_total)
        k_grad, v_grad = (k.new_empty(len(self._keys), *k.shape[1:]) for _ in range(2))
        _, for_queries, for_keys = self._options
        self._launch(query_gradient_kernel, self._by_rows, for_queries, q, k, v, out, grad, q_grad, log_total, mean)
        self._launch(key_gradient_kernel, self._by_keys, for_keys, q, k, v, grad, k_grad, v_grad, log_total, mean)
        return q_grad, k_grad, v_grad


def _tiles(counts: Indices, lengths: Indices, size: int) -> Indices:
    """Cut up sequences, whose `counts` are [queries and keys, sequences].

    Each entry has its sequence's first query, queries, first key and keys, and then where in it the tile starts.
    """
    firsts, pieces = counts.cumsum(1) - counts, -(-lengths // size)
    entries = np.array([firsts[0], counts[0], firsts[1], counts[1], pieces.cumsum() - pieces]).T.repeat(pieces, axis=0)
    entries[:, 4] = (np.arange(len(entries)) - entries[:, 4]) * size
    return entries
