"""One decode step of a recurrent mixer, in one launch from its projections' splits to the next projection's input.

Each element of a state belongs to one program, which changes it in place. No other kernel of a step touches a state, so
it is fetched while the products before still run. A row that has ended gets zeros, and its state is left alone.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels import card
from patchkit.kernels.decode.cache import Rows
from patchkit.kernels.decode.overlap import admit_next, overlapping, prefetch, wait
from patchkit.kernels.decode.products import add_up
from patchkit.kernels.launcher import ceil_div
from patchkit.kernels.layers.glu import activate
from patchkit.kernels.recurrent.convolution import Filter
from patchkit.kernels.triton_math import log1p

CHANNELS = 256  # of a program of the gated convolution, one for each thread
WIDEST_HEAD = 128  # whose state fits in a program's registers
STATE_PER_THREAD = 64
REGISTERS = 128  # of a thread, so that one program on a multiprocessor computes while another waits for memory
UNIT_EPS = 1e-6  # under the root, where queries and keys are made unit vectors

_UNIT_EPS = tl.constexpr(UNIT_EPS)


class Rule(NamedTuple):
    """The parameters of a gated delta rule, and of the gated norm after it."""

    log_rate: Tensor
    bias: Tensor
    norm_weight: Tensor
    eps: float


@triton.jit
def _recalled(
    history: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    channel: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The convolution without the new input, that input's weight (1 outside), and the earlier inputs."""
    total = tl.zeros(channel.shape, tl.float32)
    earlier: tl.tuple = ()
    if bias_ptr is not None:
        total += tl.load(bias_ptr + channel, inside, 0.0).to(tl.float32)
    for tap in tl.static_range(TAPS - 1):
        earlier += (tl.load(history + tap * WIDTH, inside, 0.0),)
        total += earlier[tap].to(tl.float32) * tl.load(weight_ptr + channel * TAPS + tap, inside, 0.0).to(tl.float32)
    return total, tl.load(weight_ptr + channel * TAPS + TAPS - 1, inside, 1.0).to(tl.float32), earlier


@triton.jit
def _remember(
    history: tl.tensor, earlier: tl.tuple, new: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, TAPS: tl.constexpr
) -> None:
    """After a barrier, since several threads may have read an element."""
    for tap in tl.static_range(1, TAPS - 1):
        tl.store(history + (tap - 1) * WIDTH, earlier[tap], inside)
    tl.store(history + (TAPS - 2) * WIDTH, new.to(history.dtype.element_ty), inside)


@triton.jit
def convolution_step_kernel(
    joined_ptr: tl.tensor,
    history_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    homes_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    place, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows_ptr + place)
    inside = channel < tl.where(tl.load(ends_ptr + row) == 0, WIDTH, 0)
    history = history_ptr + tl.load(homes_ptr + row) * ((TAPS - 1) * WIDTH) + channel
    total, weight, earlier = _recalled(history, weight_ptr, bias_ptr, channel, inside, WIDTH, TAPS)
    wait(OVERLAPS)
    admit_next(OVERLAPS)
    source, stride = joined_ptr + place * (3 * WIDTH) + channel, tl.num_programs(0).to(tl.int64) * (3 * WIDTH)
    new = add_up(source, stride, inside, SPLITS) * add_up(source + 2 * WIDTH, stride, inside, SPLITS)
    out = add_up(source + WIDTH, stride, inside, SPLITS) * (total + weight * new)
    tl.store(out_ptr + place * WIDTH + channel, out.to(out_ptr.dtype.element_ty), channel < WIDTH)
    tl.debug_barrier()
    _remember(history, earlier, new, inside, WIDTH, TAPS)


@triton.jit
def delta_step_kernel(
    joined_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    history_ptr: tl.tensor,
    state_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    log_rate_ptr: tl.tensor,
    rate_bias_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    homes_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    eps: tl.float32,
    SPLITS: tl.constexpr,
    GATE_SPLITS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A program takes one row's key head, and its GROUP of value heads in turn.

    It first fills its scratch with lines of BLOCK numbers: the query, the key, each value, and each output gate. After
    those come the decays and the strengths. It reads them back from there, each as the state's layout needs it.
    """
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    JOINED: tl.constexpr = WIDTH + HEADS * VALUE_SIZE
    place, key_head, count = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(0).to(tl.int64)
    flat, element, member = tl.arange(0, LINES * BLOCK), tl.arange(0, BLOCK), tl.arange(0, LINES // 2)
    first, row = key_head * GROUP, tl.load(rows_ptr + place)
    home, out = tl.load(homes_ptr + row), out_ptr + (place * HEADS + first) * VALUE_SIZE
    if tl.load(ends_ptr + row) != 0:
        wait(OVERLAPS)
        tl.store(out + flat, 0.0, flat < GROUP * VALUE_SIZE)
    else:
        own = state_ptr + (home * HEADS + first) * (KEY_SIZE * VALUE_SIZE)
        square = element[:, None] * VALUE_SIZE + element[None, :]
        is_value, is_member = element < VALUE_SIZE, member < GROUP
        in_state = (element < KEY_SIZE)[:, None] & is_value[None, :]
        state = tl.load(own + square, in_state, 0.0, eviction_policy="evict_first")
        line, column = flat // BLOCK, flat % BLOCK
        of_values = (first + line - 2 + tl.where(line < 2 + GROUP, 0, HEADS - GROUP)) * VALUE_SIZE
        start = tl.where(line < 2, (line * KEY_HEADS + key_head) * KEY_SIZE, 2 * KEY_HEADS * KEY_SIZE + of_values)
        channel = start + column
        inside = (line < 2 + 2 * GROUP) & (column < tl.where(line < 2, KEY_SIZE, VALUE_SIZE))
        history, is_convolved = history_ptr + home * ((TAPS - 1) * WIDTH) + channel, inside & (line < 2 + GROUP)
        total, weight, earlier = _recalled(history, weight_ptr, bias_ptr, channel, is_convolved, WIDTH, TAPS)
        gain = tl.load(norm_ptr + element, is_value, 0.0).to(tl.float32)
        rate = tl.exp(tl.load(log_rate_ptr + first + member, is_member, 0.0).to(tl.float32))
        a = tl.load(rate_bias_ptr + first + member, is_member, 0.0).to(tl.float32)
        wait(OVERLAPS)
        admit_next(OVERLAPS)

        new = add_up(joined_ptr + place * JOINED + channel, count * JOINED, inside, SPLITS)
        gates = gates_ptr + place * (2 * HEADS) + first + member
        b = add_up(gates, count * (2 * HEADS), is_member, GATE_SPLITS)
        a += add_up(gates + HEADS, count * (2 * HEADS), is_member, GATE_SPLITS)
        lines = scratch_ptr + (place * KEY_HEADS + key_head) * (LINES * (BLOCK + 4))
        numbers, softplus = lines + LINES * BLOCK, tl.where(a < 0.0, 0.0, a) + log1p(tl.exp(-tl.abs(a)))
        mixed = activate(total + weight * new, 0)[0]
        tl.store(lines + flat, mixed)
        tl.store(numbers + member, tl.exp(-rate * softplus))
        tl.store(numbers + LINES + member, tl.sigmoid(b))
        query_scale = tl.rsqrt((tl.sum(tl.where(line == 0, mixed * mixed, 0.0)) + _UNIT_EPS) * KEY_SIZE)
        key_scale = tl.rsqrt(tl.sum(tl.where(line == 1, mixed * mixed, 0.0)) + _UNIT_EPS)
        tl.debug_barrier()
        _remember(history, earlier, new, is_convolved, WIDTH, TAPS)

        query, key = tl.load(lines + element)[:, None], tl.load(lines + BLOCK + element)[:, None]
        for head in tl.static_range(GROUP):
            # Read anew, so that no registers hold the addresses of the load until the store.
            own = state_ptr + (tl.load(homes_ptr + row) * HEADS + first + head) * (KEY_SIZE * VALUE_SIZE)
            if head + 1 < GROUP:
                prefetch(own + (KEY_SIZE + element) * VALUE_SIZE, VALUE_SIZE, OVERLAPS)
            value = tl.load(lines + (2 + head) * BLOCK + element)
            opening = tl.load(lines + (2 + GROUP + head) * BLOCK + element)
            decay, strength = tl.load(numbers + head), tl.load(numbers + LINES + head)
            change = (value - decay * key_scale * tl.sum(state * key, 0)) * strength
            state = decay * state + key * (key_scale * change)[None, :]
            tl.debug_barrier()  # several threads may have read an element
            tl.store(own + square, state, in_state, eviction_policy="evict_first")
            read = tl.sum(state * query, 0) * query_scale
            if head + 1 < GROUP:
                state = tl.load(own + KEY_SIZE * VALUE_SIZE + square, in_state, 0.0, eviction_policy="evict_first")
            read *= tl.rsqrt(tl.sum(read * read) / VALUE_SIZE + eps) * gain * opening
            tl.store(out + head * VALUE_SIZE + element, read.to(out_ptr.dtype.element_ty), is_value)


def convolution_step(joined: Tensor, conv: Filter, history: Tensor, rows: Rows, dtype: torch.dtype) -> Tensor:
    """c * conv(b * x), from those three side by side. `history` is [homes, taps - 1, channels]."""
    width, _, taps = conv.weight.shape
    out, block = joined.new_empty(len(rows), width, dtype=dtype), min(triton.next_power_of_2(width), CHANNELS)
    overlapping(convolution_step_kernel, len(rows), ceil_div(width, block))(
        *(joined, history, conv.weight, conv.bias, out, rows.rows, rows.cache.homes, rows.cache.ends),
        *(len(joined), width, taps, block),
        num_warps=max(block // 32, 1),
    )
    return out


def delta_step(
    joined: Tensor,
    gates: Tensor,
    conv: Filter,
    rule: Rule,
    history: Tensor,
    state: Tensor,
    rows: Rows,
    dtype: torch.dtype,
) -> Tensor:
    """`joined` has queries, keys, values and output gates, and `gates` has b and a.

    `state` is [homes, value heads, key size, value size], in float32.
    """
    (width, _, taps), (_, heads, key_size, value_size) = conv.weight.shape, state.shape
    key_heads = (width - heads * value_size) // (2 * key_size)
    group, block = heads // key_heads, triton.next_power_of_2(max(key_size, value_size))
    lines = triton.next_power_of_2(2 + 2 * group)
    scratch = joined.new_empty(len(rows), key_heads, lines * (block + 4), dtype=torch.float32)
    out = joined.new_empty(len(rows), heads * value_size, dtype=dtype)
    overlapping(delta_step_kernel, len(rows), key_heads)(
        *(joined, gates, history, state, conv.weight, conv.bias, rule.log_rate, rule.bias, rule.norm_weight),
        *(scratch, out, rows.rows, rows.cache.homes, rows.cache.ends, rule.eps, len(joined), len(gates)),
        *(key_heads, group, key_size, value_size, taps, lines, block),
        num_warps=max(block * block // (32 * STATE_PER_THREAD), 1),
        **{"maxnreg": REGISTERS} if card.describe(state.device).platform == "cuda" else {},
    )
    return out
