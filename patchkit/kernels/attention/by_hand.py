"""Packed attention without dropout, for a caller that writes its own backward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from patchkit.kernels import card
from patchkit.kernels.attention import flash, packed_attention, tiled
from patchkit.kernels.attention.configurations import prefers_flash
from patchkit.kernels.attention.layout import Layout
from patchkit.kernels.attention.sums import sum_repeats
from patchkit.kernels.tape import Tape, pop


class AttentionKernels:
    """Tensors are [tokens, heads, size]. Make it while no CUDA graph is captured.

    `heads` are those of queries, keys and values. The rest is as for `packed_attention`.
    """

    def __init__(
        self,
        layout: Layout,
        heads: Sequence[int],
        size: int,
        dtype: torch.dtype,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> None:
        self.layout, self.scale, self.window, self.softcap = layout, scale, window, softcap
        self.backend, self._tiling, self._copies = "dense", None, layout
        if softcap is not None:
            return
        can_tile = tiled.supports(layout, heads, size, dtype, scale, window)
        if not can_tile or prefers_flash(card.describe(layout.device), size):
            # Some GPUs have no backward kernel for some head sizes, which torch checks only if a gradient is required.
            q, k, v = (torch.empty(1, n, size, dtype=dtype, device=layout.device).requires_grad_() for n in heads)
            if flash.supports(q, k, v, layout, window, 0.0):
                self.backend, _ = "flash", layout.varlen
                return
        if can_tile:
            self._tiling = tiled.Tiling(layout, heads[0], heads[1], size, scale, window)
            self.backend, self._copies = "Triton", self._tiling.copies

    @property
    def key_copies(self) -> int:
        """How many gradients of keys `backward` makes before it adds up each token's, and as many of values."""
        return sum(map(len, self._copies.keys))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, tape: Tape) -> Tensor:
        if self.backend == "dense":
            tape += query, key, value
            return self._dense(query, key, value)
        if self._tiling:
            out, log_total = self._tiling.forward(query, key, value)
            tape += log_total, out, value, key, query
            return out
        *sizes, keys = self.layout.varlen
        if keys is not None:
            key, value = key.index_select(0, keys), value.index_select(0, keys)
        out, lse, random_state, unused, _ = torch.ops.aten._flash_attention_forward.default(
            query, key, value, *sizes, 0.0, True, False, scale=self.scale, **flash.reach(self.window)
        )
        tape += unused, random_state, lse, out, value, key, query
        return out

    def _dense(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return packed_attention(
            query, key, value, self.layout, scale=self.scale, window=self.window, softcap=self.softcap
        )[0]

    def ready_backward(self) -> None:
        """Send the device what `backward` needs, which cannot be done while a CUDA graph is captured."""
        if self._copies.gathers:
            _ = self._copies.repeats

    def backward(self, grad: Tensor, tape: Tape, value_out: Tensor) -> tuple[Tensor, Tensor]:
        """The queries' and the keys' gradients, contiguous. The values' goes to `value_out`."""
        query, key, value = self._gradients(grad, tape)
        if self.backend == "dense" or not self._copies.gathers:
            value_out.copy_(value)
        else:
            order, bounds = self._copies.repeats
            sum_repeats(value.contiguous(), order, bounds, value_out)
            key = sum_repeats(key.contiguous(), order, bounds, value_out.new_empty(value_out.shape))
        return query.contiguous(), key.contiguous()

    def _gradients(self, grad: Tensor, tape: Tape) -> Sequence[Tensor]:
        """Unless attention is dense, a shared key has one for each sequence that sees it."""
        if self.backend == "dense":
            value, key, query = (pop(tape).detach().requires_grad_() for _ in range(3))
            with torch.enable_grad():
                return torch.autograd.grad(self._dense(query, key, value), (query, key, value), grad)
        if self._tiling:
            return self._tiling.backward(grad, *(pop(tape) for _ in range(5)))
        *sizes, _ = self.layout.varlen
        *saved, random_state, unused = (tape.pop() for _ in range(7))
        return torch.ops.aten._flash_attention_backward.default(
            grad, *saved, *sizes, 0.0, True, random_state, unused, scale=self.scale, **flash.reach(self.window)
        )
