"""A step's attention in Triton, in three launches: store, attend, merge.

A group's queries read their prompt together, and each row reads its own tokens alone. Both are cut into runs of keys so
that a few rows still fill the GPU. Each run gives a mean of values and the log of its total weight.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.backend import FLOAT_DTYPES
from patchkit.kernels.decode.cache import PAGE, LayerCache, Rows
from patchkit.kernels.decode.products import add_up, stages
from patchkit.kernels.decode.stream import norm_arguments
from patchkit.kernels.launcher import ceil_div, launcher
from patchkit.kernels.layers.norm import Norm
from patchkit.kernels.layers.tiles import multiprocessors
from patchkit.kernels.triton_math import LOG2_E, dot, tanh

MOST_RUNS = 16  # of a prompt, and of a row's own tokens
WAVES = 4  # programs for each multiprocessor
MOST_STAGES = 5  # which leaves two for the keys, after the loads that find them
PROMPT_RUN = 256  # keys, at least
MOST_BYTES = 2048  # of a key and its value, so that sixteen fit in any GPU's shared memory

_PAGE = tl.constexpr(PAGE)


class Heads(NamedTuple):
    """What is done to queries and keys first. A norm spans one head or all, and the angles are [1, rows, rotated]."""

    counts: Sequence[int]  # of queries and of keys
    norms: Sequence[Norm | None] = (None, None)
    angles: Sequence[Tensor] = ()


@triton.jit
def _page(addresses_ptr: tl.tensor, number: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(addresses_ptr + number).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit
def _prepared(
    source: tl.tensor,
    stride: tl.tensor,
    weight_ptr: tl.tensor,
    eps: tl.float32,
    offset: tl.float32,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    NORMED: tl.constexpr,
    HALF: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """One row's heads, normalised and rotated. Element i is paired with i + HALF."""
    inside, turned = (head < HEADS) & (column < SIZE), column < 2 * HALF
    partner = tl.where(column < HALF, column + HALF, column - HALF)
    x = add_up(source + head * SIZE + column, stride, inside, SPLITS)
    if HALF:
        other = add_up(source + head * SIZE + partner, stride, inside & turned, SPLITS)
    if NORMED:
        squares = tl.sum(x * x, 1, keep_dims=True)
        if NORMED > SIZE:
            squares = tl.sum(squares, 0, keep_dims=True)
        scale, weights = tl.rsqrt(squares / NORMED + eps), weight_ptr + head * SIZE % NORMED
        x *= scale * (tl.load(weights + column, inside, 0.0).to(tl.float32) + offset)
        if HALF:
            other *= scale * (tl.load(weights + partner, inside & turned, 0.0).to(tl.float32) + offset)
    if HALF:
        angle = tl.program_id(0) * 2 * HALF + column
        cos, sin = tl.load(cos_ptr + angle, turned, 1.0), tl.load(sin_ptr + angle, turned, 0.0)
        x = x * cos.to(tl.float32) + tl.where(column < HALF, -other, other) * sin.to(tl.float32)
    return x


@triton.jit(do_not_specialize=["all_rows", "capacity"], do_not_specialize_on_alignment=["addresses_ptr"])
def store_kernel(
    joined_ptr: tl.tensor,
    q_ptr: tl.tensor,
    q_weight_ptr: tl.tensor,
    q_eps: tl.float32,
    q_offset: tl.float32,
    k_weight_ptr: tl.tensor,
    k_eps: tl.float32,
    k_offset: tl.float32,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    addresses_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    step_ptr: tl.tensor,
    all_rows: tl.tensor,
    capacity: tl.tensor,
    Q_NORMED: tl.constexpr,
    K_NORMED: tl.constexpr,
    HALF: tl.constexpr,
    SPLITS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    KEY_HEADS_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    """One program takes a row's queries, and another its keys and values."""
    WIDTH: tl.constexpr = (HEADS + KEY_HEADS) * SIZE + KEY_HEADS * VALUE_SIZE
    place, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    dtype = q_ptr.dtype.element_ty
    source, stride = joined_ptr + place * WIDTH, tl.num_programs(0).to(tl.int64) * WIDTH
    row, step = tl.load(rows_ptr + place), tl.load(step_ptr)
    # fmt: off
    if tl.program_id(1) == 0:
        own = tl.arange(0, HEADS_BLOCK)[:, None]
        q = _prepared(
            source, stride, q_weight_ptr, q_eps, q_offset, cos_ptr, sin_ptr, own, column,
            HEADS, SIZE, Q_NORMED, HALF, SPLITS,
        )
        tl.store(q_ptr + (place * HEADS + own) * SIZE + column, q.to(dtype), (own < HEADS) & (column < SIZE))
    elif tl.load(ends_ptr + row) == 0:
        head, wide = tl.arange(0, KEY_HEADS_BLOCK)[:, None], tl.arange(0, VALUE_BLOCK)[None, :]
        slot = tl.load(slots_ptr + step // _PAGE * all_rows + row).to(tl.int64)
        k = _prepared(
            source + HEADS * SIZE, stride, k_weight_ptr, k_eps, k_offset, cos_ptr, sin_ptr, head, column,
            KEY_HEADS, SIZE, K_NORMED, HALF, SPLITS,
        )
        has_value = (head < KEY_HEADS) & (wide < VALUE_SIZE)
        v = add_up(source + (HEADS + KEY_HEADS) * SIZE + head * VALUE_SIZE + wide, stride, has_value, SPLITS)
        target = _page(addresses_ptr, step // _PAGE, q_ptr)
        target += ((slot * KEY_HEADS + head) * capacity + step % _PAGE) * (SIZE + VALUE_SIZE)
        tl.store(target + column, k.to(dtype), (head < KEY_HEADS) & (column < SIZE))
        tl.store(target + SIZE + wide, v.to(dtype), has_value)
    # fmt: on


@triton.jit
def _run(
    q_ptr: tl.tensor,
    means_ptr: tl.tensor,
    logs_ptr: tl.tensor,
    query: tl.tensor,
    is_query: tl.tensor,
    place: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    run: tl.tensor,
    runs: tl.tensor,
    source: tl.tensor,
    scale: tl.float32,
    softcap: tl.tensor,
    PAGED: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One of that many `runs` of the keys from `low` to `high`. `source` finds them, in pages or among the prompts."""
    head, column, wide = tl.program_id(1), tl.arange(0, BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    q = tl.load(q_ptr + query[:, None] * SIZE + column, is_query[:, None] & (column < SIZE), 0.0)
    peak, total = tl.full(query.shape, -1e30, tl.float32), tl.zeros(query.shape, tl.float32)
    out = tl.zeros((query.shape[0], VALUE_BLOCK), tl.float32)
    first = low // KEYS
    blocks = tl.where(low < high, tl.cdiv(high, KEYS) - first, 0)
    for block in range(first + run * blocks // runs, first + (run + 1) * blocks // runs):
        key = block * KEYS + tl.arange(0, KEYS)
        seen = (key >= low) & (key < high)
        if PAGED:
            addresses_ptr, slots_ptr, all_rows, capacity = source
            slot = tl.load(slots_ptr + block * KEYS // _PAGE * all_rows).to(tl.int64)
            within = ((slot * KEY_HEADS + head) * capacity + key % _PAGE) * (SIZE + VALUE_SIZE)
            keys = _page(addresses_ptr, block * KEYS // _PAGE, q_ptr) + within[:, None]
            values = keys + SIZE
        else:
            tokens_ptr, keys_ptr, values_ptr = source
            token = (tl.load(tokens_ptr + key, seen, 0).to(tl.int64) * KEY_HEADS + head)[:, None]
            keys, values = keys_ptr + token * SIZE, values_ptr + token * VALUE_SIZE
        k = tl.load(keys + column, seen[:, None] & (column < SIZE), 0.0)
        v = tl.load(values + wide, seen[:, None] & (wide < VALUE_SIZE), 0.0)
        scores = dot(q, k.T, tl.zeros((query.shape[0], KEYS), tl.float32)) * scale
        if softcap is not None:
            scores = tanh(scores / softcap) * softcap
        scores = tl.where(seen[None, :], scores * LOG2_E, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        p, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * decay + tl.sum(p, 1)
        out = dot(p.to(v.dtype), v, out * decay[:, None])
    total = tl.where(total == 0, 1.0, total)  # an empty run, whose peak leaves it no weight
    tl.store(
        means_ptr + place[:, None] * VALUE_SIZE + wide, out / total[:, None], is_query[:, None] & (wide < VALUE_SIZE)
    )
    tl.store(logs_ptr + place, peak + tl.log2(total), is_query)


@triton.jit(
    do_not_specialize=["all_rows", "capacity", "own_programs", "own_runs", "prompt_runs", "tiles"],
    do_not_specialize_on_alignment=["addresses_ptr"],
)
def decode_attend_kernel(
    q_ptr: tl.tensor,
    means_ptr: tl.tensor,
    logs_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    addresses_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    step_ptr: tl.tensor,
    all_rows: tl.tensor,
    capacity: tl.tensor,
    own_programs: tl.tensor,
    own_runs: tl.tensor,
    prompt_runs: tl.tensor,
    tiles: tl.tensor,
    scale: tl.float32,
    softcap: tl.tensor,
    WINDOW: tl.constexpr,
    SHARED: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """SHARED query heads have one key head. The first programs take a row each, and the rest a tile of a group."""
    OWN_TILES: tl.constexpr = (SHARED + 15) // 16
    program, head, runs = tl.program_id(0), tl.program_id(1), own_runs + prompt_runs
    steps = tl.load(step_ptr).to(tl.int32) + 1
    # fmt: off
    if program < own_programs:
        place, run = (program // own_runs // OWN_TILES).to(tl.int64), program % own_runs
        row = tl.load(rows_ptr + place)
        if tl.load(ends_ptr + row) == 0:
            own = program // own_runs % OWN_TILES * 16 + tl.arange(0, 16)
            query = (place * KEY_HEADS + head) * SHARED + own
            low = steps * 0 if WINDOW is None else tl.maximum(steps - WINDOW, 0)
            _run(
                q_ptr, means_ptr, logs_ptr, query, own < SHARED, query * runs + run, low, steps, run, own_runs,
                (addresses_ptr, slots_ptr + row, all_rows, capacity), scale, softcap,
                True, KEY_HEADS, SIZE, VALUE_SIZE, BLOCK, VALUE_BLOCK, KEYS,
            )
    else:
        tile, part = (program - own_programs) // prompt_runs, (program - own_programs) % prompt_runs
        group, member = groups_ptr + tile // tiles * 4, tile % tiles * QUERIES + tl.arange(0, QUERIES)
        places, is_live = tl.load(group) + member // SHARED, member // SHARED < tl.load(group + 1)
        is_live &= tl.load(ends_ptr + tl.load(rows_ptr + places, is_live, 0)) == 0
        if tl.max(is_live.to(tl.int32)) > 0:
            queries, length = (places * KEY_HEADS + head) * SHARED + member % SHARED, tl.load(group + 3).to(tl.int32)
            start = length * 0 if WINDOW is None else tl.maximum(length + steps - WINDOW, 0)
            _run(
                q_ptr, means_ptr, logs_ptr, queries, is_live, queries * runs + own_runs + part, start, length, part,
                prompt_runs, (tokens_ptr + tl.load(group + 2), keys_ptr, values_ptr), scale, softcap,
                False, KEY_HEADS, SIZE, VALUE_SIZE, BLOCK, VALUE_BLOCK, KEYS,
            )
    # fmt: on


@triton.jit(do_not_specialize=["runs"])
def merge_kernel(
    means_ptr: tl.tensor,
    logs_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    runs: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """A row that has ended gets zeros."""
    query = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    run, wide = tl.arange(0, RUNS)[:, None], tl.arange(0, VALUE_BLOCK)[None, :]
    logs = tl.load(logs_ptr + query * runs + run, run < runs, -1e30)
    means = tl.load(means_ptr + (query * runs + run) * VALUE_SIZE + wide, (run < runs) & (wide < VALUE_SIZE), 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    out = tl.sum(means * weights, 0, keep_dims=True) / tl.sum(weights)
    out = tl.where(tl.load(ends_ptr + tl.load(rows_ptr + tl.program_id(0))) == 0, out, 0.0)
    tl.store(out_ptr + query * VALUE_SIZE + wide, out.to(out_ptr.dtype.element_ty), wide < VALUE_SIZE)


def _block(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)


def supports(layer: LayerCache) -> bool:
    key_bytes = (layer.keys.shape[2] + layer.values.shape[2]) * layer.keys.itemsize
    return layer.keys.dtype in FLOAT_DTYPES and key_bytes <= MOST_BYTES


def _store(joined: Tensor, heads: Heads, layer: LayerCache, rows: Rows) -> Tensor:
    cache, size, value_size = rows.cache, layer.keys.shape[2], layer.values.shape[2]
    q = layer.keys.new_empty(len(rows), heads.counts[0], size)
    norms = [each for norm in heads.norms for each in norm_arguments(norm)]
    blocks = [triton.next_power_of_2(count) for count in heads.counts]
    launcher(store_kernel, len(rows), 2)(
        *(joined, q, *norms, *(heads.angles or (None, None))),
        *(layer.addresses, cache.slots, rows.rows, cache.ends, rows.step, len(cache.ends), cache.capacity),
        *(len(norm.weight) if norm else 0 for norm in heads.norms),
        *(heads.angles[0].shape[-1] // 2 if heads.angles else 0, len(joined)),
        *(*heads.counts, size, value_size, *blocks, _block(size), _block(value_size)),
        num_warps=min(max(blocks[0] * _block(size) // 256, 4), 16),
    )
    return q


def attend(joined: Tensor, heads: Heads, layer: LayerCache, rows: Rows, scale: float, softcap: float | None) -> Tensor:
    """[rows, heads, size], from queries, keys and values side by side: [splits, rows, width], to be added up."""
    q, cache = _store(joined, heads, layer, rows), rows.cache
    (_, key_heads, size), value_size, shared = layer.keys.shape, layer.values.shape[2], q.shape[1] // heads.counts[1]
    wanted, queries = WAVES * multiprocessors(q.device), min(_block(8 * shared), 32)
    own_tiles, tiles = len(rows) * ceil_div(shared, 16), ceil_div(rows.largest_group * shared, queries)
    own_runs = min(ceil_div(wanted, own_tiles * key_heads), MOST_RUNS)
    prompt_runs = min(ceil_div(wanted, len(rows.groups) * tiles * key_heads), MOST_RUNS)
    prompt_runs = min(prompt_runs, ceil_div(rows.longest_prompt, PROMPT_RUN))
    runs, blocks = own_runs + prompt_runs, (_block(size), _block(value_size))
    logs = q.new_empty(*q.shape[:2], runs, dtype=torch.float32)
    means, out = logs.new_empty(*logs.shape, value_size), q.new_empty(*q.shape[:2], value_size)
    key_bytes = sum(blocks) * q.itemsize
    keys = max(PAGE // ceil_div(key_bytes, 512), 16)
    launcher(decode_attend_kernel, own_tiles * own_runs + len(rows.groups) * tiles * prompt_runs, key_heads)(
        *(q, means, logs, layer.keys, layer.values, cache.tokens, rows.groups),
        *(layer.addresses, cache.slots, rows.rows, cache.ends, rows.step, len(cache.ends), cache.capacity),
        *(own_tiles * own_runs, own_runs, prompt_runs, tiles, float(scale), softcap and float(softcap)),
        *(layer.window, shared, key_heads, size, value_size, *blocks, 1 << keys.bit_length() - 1, queries),
        num_warps=4,
        num_stages=stages(q.device, keys * key_bytes, MOST_STAGES),
    )
    merge = launcher(merge_kernel, *q.shape[:2])
    merge(means, logs, out, rows.rows, cache.ends, runs, value_size, blocks[1], 2 * MOST_RUNS, num_warps=2)
    return out
