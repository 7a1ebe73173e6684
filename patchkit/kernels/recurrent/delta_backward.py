"""The delta rule's backward pass, in the terms of `delta`. With S' a chunk's last state, and * as there:

    dE = P.T @ dout + write * (k @ dS')    dv = T.T @ dE    dS = decay * dS' + q.T @ (read * dout) - k.T @ (recall * dv)
    dP = dout @ E.T    dL = -dv @ E.T    db = (1 - beta) * sum(dv * E)

A token's g scales just what passes it, from an earlier token or S to itself, a later one or S'. Its gradient is summed
over those paths alone. As a difference of running sums it would be all rounding error where the decay is strong.
"""

import triton
import triton.language as tl

from patchkit.kernels.recurrent.delta_tiles import (
    COARSE,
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
from patchkit.kernels.triton_math import dot


@triton.jit(do_not_specialize_on_alignment=["walks_ptr", "segments_ptr"])
def delta_scan_gradient_kernel(
    qkv_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    qkv_grad_ptr: tl.tensor,
    state_grads_ptr: tl.tensor,
    handed_ptr: tl.tensor,
    walks_ptr: tl.tensor,
    segments_ptr: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    CHUNK: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A walk in reverse, transposed as in forward. Leaves dv and each chunk's dS', and hands dS to the parents."""
    blocks: tl.constexpr = (SIZE + VALUES - 1) // VALUES
    width: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * SIZE
    first, head = tl.program_id(0) % blocks * VALUES, tl.program_id(0) // blocks % HEADS
    walk = walks_ptr + tl.program_id(0) // (blocks * HEADS) * 2
    q_ptr = qkv_ptr + head // (HEADS // KEY_HEADS) * KEY_SIZE
    v_grad_ptr = qkv_grad_ptr + 2 * KEY_HEADS * KEY_SIZE + head * SIZE
    handed_ptr += (head * SIZE + first) * KEY_SIZE
    last = tl.load(walk + 1) - 1
    for segment in range(last + 1 - tl.load(walk)):
        entry = segments_ptr + (last - segment) * 8
        first_token, tokens, first_chunk = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        target, first_child = tl.load(entry + 5).to(tl.int64), tl.load(entry + 6).to(tl.int64)
        state_grad = tl.zeros((VALUES, KEYS), tl.float32)
        for child in range(tl.load(entry + 7)):
            child_ptr = handed_ptr + (first_child + child) * (HEADS * SIZE * KEY_SIZE)
            state_grad += load(child_ptr, SIZE - first, 0, KEY_SIZE, KEY_SIZE, VALUES, KEYS)
        chunks = tl.cdiv(tokens, CHUNK)
        for step in tl.range(chunks, num_stages=STAGES):
            chunk = chunks - 1 - step
            start, count = (first_token + chunk * CHUNK).to(tl.int64), tokens - chunk * CHUNK
            place, row = (first_chunk + chunk).to(tl.int64) * HEADS + head, start * HEADS + head
            q = load(q_ptr + start * width, count, 0, width, KEY_SIZE, CHUNK, KEYS)
            k = load(q_ptr + start * width + KEY_HEADS * KEY_SIZE, count, 0, width, KEY_SIZE, CHUNK, KEYS)
            grad = load(grad_ptr + row * SIZE, count, first, HEADS * SIZE, SIZE, CHUNK, VALUES).T
            scores = load(pairs_ptr + row * 2 * CHUNK, count, 0, HEADS * 2 * CHUNK, CHUNK, CHUNK, CHUNK)
            inverse = load(pairs_ptr + row * 2 * CHUNK + CHUNK, count, 0, HEADS * 2 * CHUNK, CHUNK, CHUNK, CHUNK)
            decay, rounded = whole_decay(gates_ptr, place, CHUNK), state_grad.to(k.dtype)
            store(state_grads_ptr + (place * SIZE + first) * KEY_SIZE, SIZE - first, 0, KEY_SIZE, KEY_SIZE, rounded)
            errors_grad = product(rounded, k.T) * tl.load(gate(gates_ptr, place, WRITE, CHUNK))[None, :]
            v_grad = product(dot(grad, scores, errors_grad).to(k.dtype), inverse)
            read = grad.to(tl.float32) * tl.load(gate(gates_ptr, place, READ, CHUNK))[None, :]
            recalled = v_grad * -tl.load(gate(gates_ptr, place, RECALL, CHUNK))[None, :]
            state_grad = dot(recalled.to(k.dtype), k, dot(read.to(k.dtype), q, state_grad * decay))
            store(v_grad_ptr + start * width, count, first, width, SIZE, v_grad.to(k.dtype).T)
        if target >= 0:
            store(handed_ptr + target * (HEADS * SIZE * KEY_SIZE), SIZE - first, 0, KEY_SIZE, KEY_SIZE, state_grad)
        tl.debug_barrier()  # the parent may come later in this walk


@triton.jit
def _through_norm(grad: tl.tensor, x: tl.tensor, inverse_square: tl.tensor) -> tl.tensor:
    """`grad` is x's gradient with its norm held fixed."""
    x = x.to(tl.float32)
    return grad - x * (tl.sum(grad * x, 1) * inverse_square)[:, None]


@triton.jit(do_not_specialize=["b_stride"], do_not_specialize_on_alignment=["b_grad_ptr", "chunks_ptr"])
def delta_query_gradient_kernel(
    qkv_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    errors_ptr: tl.tensor,
    states_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    qkv_grad_ptr: tl.tensor,
    qk_grad_ptr: tl.tensor,
    pair_grads_ptr: tl.tensor,
    log_grad_ptr: tl.tensor,
    b_grad_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    b_stride: tl.tensor,
    QK_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    CHUNK: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Makes dq and db. For the keys' kernel it leaves the gradients of q @ k.T and k @ k.T, and a part of dg."""
    place, head, start, count = own_chunk(chunks_ptr, HEADS)
    width: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * SIZE
    row, v_grad_ptr = start * HEADS + head, qkv_grad_ptr + start * width + 2 * KEY_HEADS * KEY_SIZE + head * SIZE
    scores_grad, lower_grad = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    q_grad = tl.zeros((CHUNK, KEYS), tl.float32)
    for first in range(0, SIZE, VALUES):
        grad = load(grad_ptr + row * SIZE, count, first, HEADS * SIZE, SIZE, CHUNK, VALUES)
        errors = load(errors_ptr + row * SIZE, count, first, HEADS * SIZE, SIZE, CHUNK, VALUES)
        state = load(states_ptr + (place * SIZE + first) * KEY_SIZE, SIZE - first, 0, KEY_SIZE, KEY_SIZE, VALUES, KEYS)
        scores_grad = dot(grad, errors.T, scores_grad)
        lower_grad = dot(load(v_grad_ptr, count, first, width, SIZE, CHUNK, VALUES), errors.T, lower_grad)
        q_grad = dot(grad, state, q_grad)

    q_ptr = qkv_ptr + start * width + head // (HEADS // KEY_HEADS) * KEY_SIZE
    q = load(q_ptr, count, 0, width, KEY_SIZE, CHUNK, KEYS)
    k = load(q_ptr + KEY_HEADS * KEY_SIZE, count, 0, width, KEY_SIZE, CHUNK, KEYS)
    token = tl.arange(0, CHUNK)
    later = token[:, None] > token[None, :]
    b_grad = tl.sum(tl.where(token[:, None] == token[None, :], lower_grad, 0.0), 1)
    b_grad *= tl.load(gate(gates_ptr, place, REST, CHUNK))
    tl.store(b_grad_ptr + (start + token) * b_stride + head, b_grad.to(b_grad_ptr.dtype.element_ty), token < count)

    query, key = tl.load(gate(gates_ptr, place, QUERY, CHUNK)), tl.load(gate(gates_ptr, place, KEY, CHUNK))
    written = decays(
        tl.load(gate(gates_ptr, place, COARSE, CHUNK)), tl.load(gate(gates_ptr, place, FINE, CHUNK)), CHUNK
    )
    written *= tl.load(gate(gates_ptr, place, WEIGHT, CHUNK))[None, :]
    scores_grad = (scores_grad * written * query[:, None]).to(k.dtype)
    lower_grad = tl.where(later, lower_grad * written * -key[:, None], 0.0).to(k.dtype)
    store(pair_grads_ptr + row * 2 * CHUNK, count, 0, HEADS * 2 * CHUNK, CHUNK, scores_grad)
    store(pair_grads_ptr + row * 2 * CHUNK + CHUNK, count, 0, HEADS * 2 * CHUNK, CHUNK, lower_grad)

    q_grad *= tl.load(gate(gates_ptr, place, READ, CHUNK))[:, None]
    from_state = tl.sum(q_grad * q.to(tl.float32), 1)
    q_grad = _through_norm(dot(scores_grad, k, q_grad), q, query * query * KEY_SIZE)
    store(qk_grad_ptr + start * QK_STRIDE + head * KEY_SIZE, count, 0, QK_STRIDE, KEY_SIZE, q_grad)

    paths = scores_grad.to(tl.float32) * product(q, k.T) + lower_grad.to(tl.float32) * product(k, k.T)
    from_before = product(paths.to(k.dtype), tl.where(token[:, None] < token[None, :], 1.0, 0.0).to(k.dtype))
    log_grad = tl.sum(tl.where(token[:, None] >= token[None, :], from_before + from_state[:, None], 0.0), 0)
    tl.store(log_grad_ptr + place * CHUNK + token, log_grad)


@triton.jit(do_not_specialize=["a_stride"], do_not_specialize_on_alignment=["a_grad_ptr", "chunks_ptr"])
def delta_key_gradient_kernel(
    qkv_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    errors_ptr: tl.tensor,
    states_ptr: tl.tensor,
    state_grads_ptr: tl.tensor,
    qkv_grad_ptr: tl.tensor,
    qk_grad_ptr: tl.tensor,
    pair_grads_ptr: tl.tensor,
    log_grad_ptr: tl.tensor,
    a_grad_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    a_stride: tl.tensor,
    QK_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    CHUNK: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """Makes dk and da, and in `sums` each chunk's part of the gradients of the log rate and of the bias."""
    place, head, start, count = own_chunk(chunks_ptr, HEADS)
    width: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * SIZE
    row, v_grad_ptr = start * HEADS + head, qkv_grad_ptr + start * width + 2 * KEY_HEADS * KEY_SIZE + head * SIZE
    recalling, writing = tl.zeros((CHUNK, KEYS), tl.float32), tl.zeros((CHUNK, KEYS), tl.float32)
    states = tl.zeros((VALUES, VALUES), tl.float32)
    for first in range(0, SIZE, VALUES):
        offset = (place * SIZE + first) * KEY_SIZE
        state = load(states_ptr + offset, SIZE - first, 0, KEY_SIZE, KEY_SIZE, VALUES, KEYS)
        state_grad = load(state_grads_ptr + offset, SIZE - first, 0, KEY_SIZE, KEY_SIZE, VALUES, KEYS)
        errors = load(errors_ptr + row * SIZE, count, first, HEADS * SIZE, SIZE, CHUNK, VALUES)
        # Only its trace counts. But if anything except a product read these tiles, Triton 3.6 would give them one
        # buffer each, and load the next ones into that while Hopper's products still run.
        states = dot(state, state_grad.T, states)
        recalling = dot(load(v_grad_ptr, count, first, width, SIZE, CHUNK, VALUES), state, recalling)
        writing = dot(errors, state_grad, writing)
    across = tl.sum(tl.where(tl.arange(0, VALUES)[:, None] == tl.arange(0, VALUES)[None, :], states, 0.0), 1)

    q_ptr = qkv_ptr + start * width + head // (HEADS // KEY_HEADS) * KEY_SIZE
    k = load(q_ptr + KEY_HEADS * KEY_SIZE, count, 0, width, KEY_SIZE, CHUNK, KEYS)
    recalling *= -tl.load(gate(gates_ptr, place, RECALL, CHUNK))[:, None]
    writing *= tl.load(gate(gates_ptr, place, WRITE, CHUNK))[:, None]
    from_state, to_state = tl.sum(recalling * k.to(tl.float32), 1), tl.sum(writing * k.to(tl.float32), 1)
    k_grad = recalling + writing

    q = load(q_ptr, count, 0, width, KEY_SIZE, CHUNK, KEYS)
    scores_grad = load(pair_grads_ptr + row * 2 * CHUNK, count, 0, HEADS * 2 * CHUNK, CHUNK, CHUNK, CHUNK)
    lower_grad = load(pair_grads_ptr + row * 2 * CHUNK + CHUNK, count, 0, HEADS * 2 * CHUNK, CHUNK, CHUNK, CHUNK)
    k_grad = dot(scores_grad.T, q, dot(lower_grad.T, k, dot(lower_grad, k, k_grad)))
    key = tl.load(gate(gates_ptr, place, KEY, CHUNK))
    k_grad = _through_norm(k_grad, k, key * key)
    store(qk_grad_ptr + start * QK_STRIDE + (HEADS + head) * KEY_SIZE, count, 0, QK_STRIDE, KEY_SIZE, k_grad)

    token = tl.arange(0, CHUNK)
    log_grad = tl.sum(tl.where(token[:, None] >= token[None, :], from_state[:, None], to_state[:, None]), 0)
    log_grad += tl.load(log_grad_ptr + place * CHUNK + token) + tl.sum(across, 0) * whole_decay(gates_ptr, place, CHUNK)
    a_grad = log_grad * tl.load(gate(gates_ptr, place, SLOPE, CHUNK))
    tl.store(a_grad_ptr + (start + token) * a_stride + head, a_grad.to(a_grad_ptr.dtype.element_ty), token < count)
    sums_ptr += 2 * place - head
    tl.store(sums_ptr, tl.sum(log_grad * tl.load(gate(gates_ptr, place, LOG, CHUNK)), 0))
    tl.store(sums_ptr + HEADS, tl.sum(a_grad, 0))
