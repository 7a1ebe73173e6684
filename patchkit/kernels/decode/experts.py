"""One decode step of routed experts, in three launches: list each expert's rows, the first product, the second.

A piece of work is a tile of one expert's outputs for a group of its rows. A fixed number of programs, all on the GPU at
once, take the pieces in turn. So an expert that no live row chose costs nothing, and the host need not know which did.
An expert with several groups has them run side by side, and they share its weights in L2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels import card
from patchkit.kernels.decode.cache import Rows
from patchkit.kernels.decode.expert_lists import Lists, find_group, group_ends, list_pairs
from patchkit.kernels.decode.overlap import admit_next, overlapping, wait
from patchkit.kernels.decode.products import WIDE_BYTES, stages
from patchkit.kernels.experts.activations import KINDS, RELU2, activated
from patchkit.kernels.experts.stacks import Activation, Stack
from patchkit.kernels.launcher import ceil_div
from patchkit.kernels.layers.tiles import multiprocessors
from patchkit.kernels.triton_math import dot

ROWS, COLUMNS, DEPTH_BYTES = 64, 64, 128  # of a tile
FEW_ROWS = 16  # without tensor cores, as in float32 or before sm_80, empty rows would take longer than the weights
WARPS, MOST_STAGES = 4, 5
RESIDENT = 3  # programs that a multiprocessor holds at once, if their tiles fit
DEEP = 256, 2  # DEPTH_BYTES and RESIDENT on Hopper, for a weight in which each output's inputs lie together
MOST_RANK = 64  # up to which each tile makes x @ a.T for itself. Beyond, that is one more launch.


@triton.jit(do_not_specialize=["pairs"])
def thin_experts_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    a_ptr: tl.tensor,
    low_ptr: tl.tensor,
    b_ptr: tl.tensor,
    gains_ptr: tl.tensor,
    out_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    pairs: tl.tensor,
    alpha: tl.float32,
    limit: tl.float32,
    KIND: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    SLOTS: tl.constexpr,
    SHARING: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """SHARING pairs read one row of x. The result has a row for each pair; with gains, it has a split for each slot."""
    TILES: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    HALF: tl.constexpr = COLUMNS // 2
    GATED: tl.constexpr = KIND is not None and KIND != RELU2
    dtype = x_ptr.dtype.element_ty
    column = tl.arange(0, COLUMNS)
    wait(OVERLAPS)
    admit_next(OVERLAPS)
    ends = group_ends(counts_ptr, pairs, EXPERTS, EXPERT_BLOCK, ROWS)
    for piece in range(tl.program_id(0), tl.max(ends) * TILES, tl.num_programs(0)):
        expert, pair, is_pair = find_group(pairs_ptr, pairs, ends, piece // TILES, ROWS)
        tile, pair, is_pair = piece % TILES, pair[:, None], is_pair[:, None]
        if GATED and not INTERLEAVED:  # half a tile of the gate, and then its values
            within = tile * HALF + column % HALF
            output, is_output = within + column // HALF * (OUTPUTS // 2), within < OUTPUTS // 2
        else:
            output = tile * COLUMNS + column
            is_output = output < OUTPUTS
        is_output |= OUTPUTS % COLUMNS == 0
        xs = x_ptr + (pair // SHARING).to(tl.int64) * INPUTS
        weights = weight_ptr + expert * EXPERT_STRIDE + output[None, :] * OUTPUT_STRIDE

        out = tl.zeros((ROWS, COLUMNS), tl.float32)
        if a_ptr is not None:
            rank, low = tl.arange(0, RANK), tl.zeros((ROWS, RANK), tl.float32)
        for start in range(0, INPUTS, DEPTH):
            inner = start + tl.arange(0, DEPTH)
            inside = (inner < INPUTS) | (INPUTS % DEPTH == 0)
            x = tl.load(xs + inner[None, :], is_pair & inside[None, :], 0.0)
            is_weight = inside[:, None] & is_output[None, :]
            weight = tl.load(weights + inner[:, None] * INPUT_STRIDE, is_weight, 0.0, eviction_policy="evict_first")
            out = dot(x, weight.to(dtype), out)
            if a_ptr is not None:
                a = tl.load(a_ptr + (expert * RANK + rank)[None, :] * INPUTS + inner[:, None], inside[:, None], 0.0)
                low = dot(x, a, low)
        if b_ptr is not None:
            bs = b_ptr + (expert * OUTPUTS + output)[None, :] * RANK
        if a_ptr is not None:
            out = dot(low.to(dtype), tl.load(bs + rank[:, None], is_output[None, :], 0.0), out)
        if low_ptr is not None:
            for first in range(0, RANK, 16):
                ranks = first + tl.arange(0, 16)
                given = tl.load(low_ptr + pair.to(tl.int64) * RANK + ranks[None, :], is_pair, 0.0)
                out = dot(given, tl.load(bs + ranks[:, None], is_output[None, :], 0.0), out)
        if bias_ptr is not None:
            out += tl.load(bias_ptr + expert * OUTPUTS + output, is_output, 0.0).to(tl.float32)[None, :]

        if GATED:
            kept, hidden = tile * HALF + tl.arange(0, HALF)[None, :], activated(out, KIND, INTERLEAVED, alpha, limit)
            target = out_ptr + pair.to(tl.int64) * (OUTPUTS // 2) + kept
            tl.store(target, hidden.to(dtype), is_pair & (kept < OUTPUTS // 2))
        else:
            if KIND is not None:
                out = tl.where(out < 0.0, 0.0, out * out)
            if gains_ptr is not None:
                out *= tl.load(gains_ptr + pair, is_pair, 0.0).to(tl.float32)
                pair = pair % SLOTS * (pairs // SLOTS) + pair // SLOTS
            target = out_ptr + pair.to(tl.int64) * OUTPUTS + output[None, :]
            tl.store(target, out.to(out_ptr.dtype.element_ty), is_pair & is_output[None, :])


class _Product:
    """One stack's. It keeps a copy of the adapter in `dtype`, with its rank filled up to a tile's."""

    def __init__(self, stack: Stack, dtype: torch.dtype, activation: Activation | None = None) -> None:
        self._weight, self._activation = stack.weight, activation
        self._bias = None if stack.bias is None else stack.bias.contiguous()
        self._a = self._b = self._low = None
        if stack.a is not None and stack.b is not None:
            (experts, outputs, inputs), rank = stack.weight.shape, stack.a.shape[1]
            filled = max(triton.next_power_of_2(rank), 16) if rank <= MOST_RANK else ceil_div(rank, 16) * 16
            a = stack.a.new_zeros(experts, filled, inputs, dtype=dtype)
            self._b = a.new_zeros(experts, outputs, filled)
            a[:, :rank], self._b[..., :rank] = stack.a.detach(), stack.b.detach() * stack.scale
            if rank <= MOST_RANK:
                self._a = a
            else:
                self._low = _Product(Stack(a, stack.address), dtype)

    def __call__(self, x: Tensor, lists: Lists, gains: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """`x` has a row for each row or for each pair."""
        weight, activation, pairs = self._weight, self._activation, lists.rows * lists.slots
        experts, outputs, _ = weight.shape
        low, rank = self._low and self._low(x, lists), 0 if self._b is None else self._b.shape[2]
        if out is None:
            out = x.new_empty(pairs, outputs // 2 if activation and activation.is_gated else outputs)
        room = card.describe(x.device).shared_memory
        depth_bytes, resident = DEEP if weight.stride(2) == 1 and room >= WIDE_BYTES else (DEPTH_BYTES, RESIDENT)
        depth = depth_bytes // max(x.itemsize, weight.itemsize)
        tile_bytes = (lists.group + COLUMNS + rank * (low is None)) * depth_bytes
        in_flight = stages(x.device, tile_bytes, MOST_STAGES, resident)
        resident = min(max(room // (in_flight * tile_bytes), 1), resident)
        most_pieces = min(pairs, experts + pairs // lists.group) * ceil_div(outputs, COLUMNS)
        kind, interleaved, alpha, limit = activation or Activation("")
        overlapping(thin_experts_kernel, min(resident * multiprocessors(x.device), most_pieces))(
            *(x, weight, self._bias, self._a, low, self._b, gains, out, lists.counts, lists.pairs, pairs),
            *(float(alpha), float(limit), activation and KINDS[kind], interleaved, *weight.shape, *weight.stride()),
            *(triton.next_power_of_2(experts), lists.slots, pairs // len(x), rank, lists.group, COLUMNS, depth),
            num_warps=WARPS,
            num_stages=in_flight,
        )
        return out


class ExpertStep:
    """For one layer and one call of the sampler. It reads each stack's `weight` where it lies."""

    def __init__(self, up: Stack, down: Stack, activation: Activation, dtype: torch.dtype) -> None:
        self._up, self._down, self._dtype = _Product(up, dtype, activation), _Product(down, dtype), dtype
        self._experts, self._width, _ = down.weight.shape
        found = card.describe(down.weight.device)
        is_old = found.platform == "cuda" and not found.is_cuda_from(8)
        self._has_tensor_cores = dtype != torch.float32 and not is_old

    def __call__(self, x: Tensor, chosen: Tensor, gains: Tensor, rows: Rows, added: Tensor | None = None) -> Tensor:
        """[splits, rows, width] in float32, to be added up. So is `added`. A row that has ended uses no expert.

        There is a split for each of a row's experts, and one for all of `added`. A row that has ended gets zeros.
        """
        x, chosen, gains = x.to(self._dtype).contiguous(), chosen.contiguous(), gains.contiguous()
        added = None if added is None else added.contiguous()
        out = x.new_empty(chosen.shape[1] + (added is not None), len(x), self._width, dtype=torch.float32)
        lists = list_pairs(chosen, rows, self._experts, ROWS if self._has_tensor_cores else FEW_ROWS, out, added)
        return self._down(self._up(x, lists), lists, gains, out)
