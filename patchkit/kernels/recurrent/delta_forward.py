"""The delta rule's forward pass. `delta` has the formulas."""

import triton
import triton.language as tl

from patchkit.kernels.recurrent.delta_tiles import (
    COARSE,
    DECAY,
    FINE,
    KEY,
    LOG,
    QUERY,
    READ,
    RECALL,
    REST,
    SLOPE,
    WEIGHT,
    WRITE,
    decays,
    gate,
    load,
    own_chunk,
    product,
    store,
    whole_decay,
)
from patchkit.kernels.triton_math import LOG2_E, dot, either, log1p

_EPSILON = tl.constexpr(1e-6)
_LEAST_LOG = tl.constexpr(-128.0)  # whose exponential is already 0


@triton.jit
def _inverse_norm(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, 1) + _EPSILON)


@triton.jit
def _inverse(lower: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Of I + lower, in diagonal blocks that double: [[A, 0], [C, B]] has the corner -inv(B) @ C @ inv(A).

    So each step's result is a part of the whole one, in which no entry exceeds 1. The powers of a series reach 1e17.
    """
    token = tl.arange(0, CHUNK)
    apart = tl.where(token[:, None] >= token[None, :], token[:, None] ^ token[None, :], CHUNK)
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower.to(tl.float32), 0.0)).to(lower.dtype)
    for level in tl.static_range(1, 6):
        if 1 << level < CHUNK:
            corners = product(product(inverse, lower).to(lower.dtype), inverse)
            inverse = tl.where(apart >> level == 1, (-corners).to(lower.dtype), inverse)
    return inverse


@triton.jit(
    do_not_specialize=["a_stride", "b_stride"],
    do_not_specialize_on_alignment=["a_ptr", "b_ptr", "log_rate_ptr", "bias_ptr", "chunks_ptr"],
)
def delta_pairs_kernel(
    qkv_ptr: tl.tensor,
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    log_rate_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """All that does not depend on the state: the gates, and P and T side by side in `pairs`."""
    place, head, start, count = own_chunk(chunks_ptr, HEADS)
    width: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * SIZE
    q_ptr = qkv_ptr + start * width + head // (HEADS // KEY_HEADS) * KEY_SIZE
    q = load(q_ptr, count, 0, width, KEY_SIZE, CHUNK, KEYS)
    k = load(q_ptr + KEY_HEADS * KEY_SIZE, count, 0, width, KEY_SIZE, CHUNK, KEYS)
    token = tl.arange(0, CHUNK)
    inside = token < count
    a = tl.load(a_ptr + (start + token) * a_stride + head, inside, 0.0).to(tl.float32)
    b = tl.load(b_ptr + (start + token) * b_stride + head, inside, 0.0).to(tl.float32)
    a += tl.load(bias_ptr + head).to(tl.float32)
    rate = tl.exp(tl.load(log_rate_ptr + head).to(tl.float32))
    log = tl.where(inside, -rate * (tl.maximum(a, 0.0) + log1p(tl.exp(-tl.abs(a)))), 0.0)
    log = tl.where(log < _LEAST_LOG, _LEAST_LOG, log)

    # Multiples of 1/256 add up exactly, so a strong decay does not round away the weak ones after it.
    bits = log * LOG2_E
    steps = tl.ceil(bits * 256.0) * (1.0 / 256.0)
    coarse, fine = tl.cumsum(steps, 0), tl.cumsum(bits - steps, 0)
    decay, tail = tl.exp2(coarse + fine), tl.exp2((tl.sum(steps, 0) - coarse) + (tl.sum(bits - steps, 0) - fine))
    query = tl.where(inside, _inverse_norm(q) * KEY_SIZE**-0.5, 0.0)
    key = tl.where(inside, _inverse_norm(k), 0.0)
    weight = key * tl.sigmoid(b)
    tl.store(gate(gates_ptr, place, COARSE, CHUNK), coarse)
    tl.store(gate(gates_ptr, place, FINE, CHUNK), fine)
    tl.store(gate(gates_ptr, place, QUERY, CHUNK), query)
    tl.store(gate(gates_ptr, place, KEY, CHUNK), key)
    tl.store(gate(gates_ptr, place, WEIGHT, CHUNK), weight)
    tl.store(gate(gates_ptr, place, READ, CHUNK), decay * query)
    tl.store(gate(gates_ptr, place, RECALL, CHUNK), decay * key)
    tl.store(gate(gates_ptr, place, WRITE, CHUNK), tail * weight)
    tl.store(gate(gates_ptr, place, LOG, CHUNK), log)
    tl.store(gate(gates_ptr, place, SLOPE, CHUNK), tl.where(inside, -rate * tl.sigmoid(a), 0.0))
    tl.store(gate(gates_ptr, place, REST, CHUNK), tl.sigmoid(-b))
    tl.store(gate(gates_ptr, place, DECAY, CHUNK), decay)

    # Read back, they come in the layouts of the products, where Triton would work some of them out again for each.
    tl.debug_barrier()
    written = decays(
        tl.load(gate(gates_ptr, place, COARSE, CHUNK)), tl.load(gate(gates_ptr, place, FINE, CHUNK)), CHUNK
    )
    written *= tl.load(gate(gates_ptr, place, WEIGHT, CHUNK))[None, :]
    pairs_ptr += (start * HEADS + head) * 2 * CHUNK
    scores = product(q, k.T) * written * tl.load(gate(gates_ptr, place, QUERY, CHUNK))[:, None]
    store(pairs_ptr, count, 0, HEADS * 2 * CHUNK, CHUNK, scores)
    lower = product(k, k.T) * written * tl.load(gate(gates_ptr, place, KEY, CHUNK))[:, None]
    lower = tl.where(token[:, None] > token[None, :], lower, 0.0)
    if k.dtype != tl.float32:
        lower = lower.to(tl.float16)  # which has three more bits than bfloat16, and range enough
    store(pairs_ptr + CHUNK, count, 0, HEADS * 2 * CHUNK, CHUNK, _inverse(lower, CHUNK).to(tl.float32))


@triton.jit(do_not_specialize=["keeps"], do_not_specialize_on_alignment=["walks_ptr", "segments_ptr"])
def delta_scan_kernel(
    qkv_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    given_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    out_ptr: tl.tensor,
    errors_ptr: tl.tensor,
    states_ptr: tl.tensor,
    walks_ptr: tl.tensor,
    segments_ptr: tl.tensor,
    keeps: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    CHUNK: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Takes VALUES columns of one head's state along a walk. If it `keeps`, it leaves E and each chunk's first state.

    Everything is transposed here, so that each product's result is the next one's left side, and stays in registers.
    """
    blocks: tl.constexpr = (SIZE + VALUES - 1) // VALUES
    width: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * SIZE
    first, head = tl.program_id(0) % blocks * VALUES, tl.program_id(0) // blocks % HEADS
    walk = walks_ptr + tl.program_id(0) // (blocks * HEADS) * 2
    q_ptr = qkv_ptr + head // (HEADS // KEY_HEADS) * KEY_SIZE
    v_ptr = qkv_ptr + 2 * KEY_HEADS * KEY_SIZE + head * SIZE
    for segment in range(tl.load(walk), tl.load(walk + 1)):
        entry = segments_ptr + segment * 8
        first_token, tokens, first_chunk = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        source, target = tl.load(entry + 3).to(tl.int64), tl.load(entry + 4).to(tl.int64)
        source_ptr = either(source < -1, given_ptr, ends_ptr)
        source_ptr += (tl.where(source < -1, -2 - source, source) * HEADS + head) * (KEY_SIZE * SIZE)
        state = load(source_ptr, tl.where(source == -1, 0, KEY_SIZE), first, SIZE, SIZE, KEYS, VALUES).T
        for chunk in tl.range(tl.cdiv(tokens, CHUNK), num_stages=STAGES):
            start, count = (first_token + chunk * CHUNK).to(tl.int64), tokens - chunk * CHUNK
            place, row = (first_chunk + chunk).to(tl.int64) * HEADS + head, start * HEADS + head
            q = load(q_ptr + start * width, count, 0, width, KEY_SIZE, CHUNK, KEYS)
            k = load(q_ptr + start * width + KEY_HEADS * KEY_SIZE, count, 0, width, KEY_SIZE, CHUNK, KEYS)
            v = load(v_ptr + start * width, count, first, width, SIZE, CHUNK, VALUES)
            scores = load(pairs_ptr + row * 2 * CHUNK, count, 0, HEADS * 2 * CHUNK, CHUNK, CHUNK, CHUNK)
            inverse = load(pairs_ptr + row * 2 * CHUNK + CHUNK, count, 0, HEADS * 2 * CHUNK, CHUNK, CHUNK, CHUNK)
            decay, rounded = whole_decay(gates_ptr, place, CHUNK), state.to(k.dtype)
            store(
                states_ptr + (place * SIZE + first) * KEY_SIZE, (SIZE - first) * keeps, 0, KEY_SIZE, KEY_SIZE, rounded
            )
            recalled = product(rounded, k.T) * -tl.load(gate(gates_ptr, place, RECALL, CHUNK))[None, :]
            recalled = recalled.to(k.dtype)
            out = product(rounded, q.T) * tl.load(gate(gates_ptr, place, READ, CHUNK))[None, :]
            errors = dot(recalled, inverse.T, product(v.T, inverse.T))  # so v is fetched ahead without registers
            written = (errors * tl.load(gate(gates_ptr, place, WRITE, CHUNK))[None, :]).to(k.dtype)
            errors = errors.to(k.dtype)
            out = dot(errors, scores.T, out).to(k.dtype)
            state = dot(written, k, state * decay)
            store(out_ptr + row * SIZE, count, first, HEADS * SIZE, SIZE, out.T)
            store(errors_ptr + row * SIZE, count * keeps, first, HEADS * SIZE, SIZE, errors.T)
        if target >= 0:
            store(ends_ptr + (target * HEADS + head) * (KEY_SIZE * SIZE), KEY_SIZE, first, SIZE, SIZE, state.T)
        tl.debug_barrier()  # a later segment may start from that
