"""The gated delta rule on a tree of packed tokens, in Triton, for a caller that writes its own backward pass.

With q and k normalised, each token does this to a head's state S [key size, value size]:

    S *= exp(g)    e = v - k @ S    S += outer(beta * k, e)    out = q @ S

The kernels take a chunk of tokens at once. They multiply q and k as they are given, so the norms and beta go into three
factors for each token: query, key and weight. With D[i, j] the decay from token j to token i, and * scaling rows:

    P = tril(query * (q @ k.T) * D * weight.T)    L = tril(key * (k @ k.T) * D * weight.T, -1)    T = inv(I + L)
    E = T @ (v - recall * (k @ S))    out = read * (q @ S) + P @ E    S' = decay * S + k.T @ (write * E)

Read and recall are query and key with the decay since the chunk's start, and write is weight with that until its end.
Only the second line goes from chunk to chunk. The state and all sums are in float32, and there are no atomics.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from patchkit.kernels import card
from patchkit.kernels.attention.layout import to_device
from patchkit.kernels.backend import FLOAT_DTYPES, backend_for
from patchkit.kernels.launcher import ceil_div, launcher
from patchkit.kernels.recurrent.delta_backward import (
    delta_key_gradient_kernel,
    delta_query_gradient_kernel,
    delta_scan_gradient_kernel,
)
from patchkit.kernels.recurrent.delta_configurations import LARGEST_KEY, configuration
from patchkit.kernels.recurrent.delta_forward import delta_pairs_kernel, delta_scan_kernel
from patchkit.kernels.recurrent.delta_tiles import GATES
from patchkit.kernels.recurrent.delta_walks import plan
from patchkit.kernels.recurrent.tree import Tree
from patchkit.kernels.tape import Tape, pop


class Heads(NamedTuple):
    keys: int
    values: int
    key_size: int
    value_size: int


def supports(heads: Heads, dtype: torch.dtype, device: torch.device) -> bool:
    fits = dtype in FLOAT_DTYPES and heads.values % heads.keys == 0 and heads.key_size <= LARGEST_KEY
    return fits and backend_for(device.type) == "triton"


class DeltaRule:
    """The launches for one tree and one shape of heads. Make it before any CUDA graph is captured.

    `kept` is what forward leaves on the tape, and `made` what backward allocates, both in elements of `dtype`.
    """

    def __init__(self, tree: Tree, heads: Heads, dtype: torch.dtype) -> None:
        self._heads, self._wanted = heads, len(tree.wanted)
        self._options = configuration(card.describe(tree.device), heads.key_size, heads.value_size, dtype)
        chunk = self._options.chunk
        walks = plan(tree.segments, chunk)
        tables = [walks.chunks, walks.segments, *walks.stages]
        self._chunks, self._segments, *self._stages = to_device(tables, tree.device, torch.int32)
        self._ends, self._handed = walks.ends, walks.handed
        self._places = len(walks.chunks) * heads.values
        self._shape = *heads, max(1 << (heads.key_size - 1).bit_length(), 16), chunk

        rows, state, floats = len(tree.previous) * heads.values, math.prod(heads[2:]), 4 // dtype.itemsize
        qkv = len(tree.previous) * 2 * heads.keys * heads.key_size + rows * heads.value_size
        both = qkv + rows * 2 * chunk + self._places * state
        self.kept = both + rows * heads.value_size + self._places * GATES.value * chunk * floats
        self.made = both + (self._places * (chunk + 2) + max(walks.handed, 1) * heads.values * state) * floats
        self.made += rows * 2 * heads.key_size * (heads.values > heads.keys)

    def _walkers(self, stage: Tensor, options: dict[str, int]) -> int:
        return len(stage) * self._heads.values * ceil_div(self._heads.value_size, options["VALUES"])

    def forward(
        self, qkv: Tensor, a: Tensor, b: Tensor, log_rate: Tensor, bias: Tensor, given: Tensor | None, tape: Tape
    ) -> tuple[Tensor, Tensor | None]:
        """The output [tokens, values, value size], and the tree's wanted states, through which no gradient comes back.

        `qkv` is contiguous, with q, k and v side by side. `a` and `b` are [tokens, values], with any first stride:
        g = -exp(log_rate) * softplus(a + bias), and beta = sigmoid(b). States, also those `given`, are float32
        [states, values, key size, value size].
        """
        (_, heads, key_size, size), options, tokens = self._heads, self._options, len(qkv)
        gates = qkv.new_empty(self._places, GATES.value, options.chunk, dtype=torch.float32)
        pairs, out = qkv.new_empty(tokens, heads, 2 * options.chunk), qkv.new_empty(tokens, heads, size)
        ends = gates.new_empty(max(self._ends, 1), heads, key_size, size)
        keeps, errors, states = getattr(tape, "maxlen", None) != 0, out, out
        if keeps:
            errors, states = torch.empty_like(out), qkv.new_empty(self._places, size, key_size)
            tape += states, errors, pairs, gates, qkv
        launcher(delta_pairs_kernel, self._places)(
            qkv,
            a,
            b,
            log_rate,
            bias,
            gates,
            pairs,
            self._chunks,
            a.stride(0),
            b.stride(0),
            *self._shape,
            **options.pairs,
        )
        tensors = qkv, gates, pairs, ends if given is None else given.contiguous(), ends, out, errors, states
        for stage in self._stages:
            launcher(delta_scan_kernel, self._walkers(stage, options.scan))(
                *tensors, stage, self._segments, int(keeps), *self._shape, **options.scan
            )
        return out, ends[: self._wanted] if self._wanted else None

    def backward(
        self, grad: Tensor, tape: Tape, a_grad: Tensor, b_grad: Tensor, trains: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The gradient of qkv and, if it `trains`, those of the log rate and the bias in float32."""
        (keys, heads, key_size, size), options = self._heads, self._options
        qkv, gates, pairs, errors, states = (pop(tape) for _ in range(5))
        grad, qkv_grad, state_grads = grad.contiguous(), torch.empty_like(qkv), torch.empty_like(states)
        handed = gates.new_empty(max(self._handed, 1), heads, size, key_size)
        for stage in reversed(self._stages):
            launcher(delta_scan_gradient_kernel, self._walkers(stage, options.scan_gradient))(
                *(qkv, gates, pairs, grad, qkv_grad, state_grads, handed, stage, self._segments),
                *self._shape,
                **options.scan_gradient,
            )

        # Value heads that share a key head each make a gradient for it.
        qk_grad = qkv_grad if heads == keys else qkv.new_empty(len(qkv), 2 * keys, heads // keys, key_size)
        saved, shape = (qkv, gates, errors, states), (qk_grad.stride(0), *self._shape)
        grads = qkv_grad, qk_grad, torch.empty_like(pairs), gates.new_empty(self._places, options.chunk)
        sums = gates.new_empty(len(self._chunks), 2, heads)
        launcher(delta_query_gradient_kernel, self._places)(
            *saved, grad, *grads, b_grad, self._chunks, b_grad.stride(0), *shape, **options.query_gradient
        )
        launcher(delta_key_gradient_kernel, self._places)(
            *saved, state_grads, *grads, a_grad, sums, self._chunks, a_grad.stride(0), *shape, **options.key_gradient
        )
        if heads != keys:
            torch.sum(qk_grad, 2, out=qkv_grad[:, : 2 * keys * key_size].unflatten(1, (2 * keys, key_size)))
        log_rate_grad, bias_grad = sums.sum(0) if trains else (None, None)
        return qkv_grad, log_rate_grad, bias_grad
