"""The chunk loop for a loss that compares a student's whole distribution with a teacher's.

The loss is one number, so its gradients are summed while the forward pass holds each pair of tiles, and backward only
rescales them. That is four products with a trained head, three with a frozen one, and two with no gradient.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from patchkit.kernels.backend import autocast_dtype
from patchkit.kernels.head.products import LARGEST_UPSTREAM, Sums, Workspace, blocks
from patchkit.kernels.losses.projection import Projection
from patchkit.kernels.second_order import first_order_only, own_graph

# The float32 logits that a divergence written in torch gets at once. With its backward TRL's makes 18 copies.
SLICE_BYTES = 80 * 2**20


# Takes the student's and the teacher's tiles of hidden @ weight.T, their rows, and whether to differentiate. Returns
# the loss of those rows, and overwrites the student's tile with its gradient if asked. Float16 would underflow, so
# there each row is divided by its `row_units`, which are returned too.
Comparison = Callable[[Tensor, Tensor, slice, bool], tuple[Tensor, Tensor | None]]
Divergence = Callable[[Tensor, Tensor, slice], Tensor]


def row_units(largest: Tensor) -> Tensor:
    """Powers of two, so that they round nothing, which bring each of `largest` to just under `LARGEST_UPSTREAM`."""
    return (largest / LARGEST_UPSTREAM).log2().ceil().clamp(min=-100).exp2()


def summed_divergence(function: Divergence, student: Projection, teacher: Projection) -> Tensor:
    """The float32 sum of `function(student_logits, teacher_logits, rows)` over chunks of rows.

    `function` gets float32 [n, V] logits, outside autocast, and is called once a chunk. It returns a scalar, whose
    gradient reaches the student's hidden states, weight and bias, and nothing else that it may use.
    """

    def compare(tile: Tensor, teacher_tile: Tensor, rows: slice, training: bool) -> tuple[Tensor, Tensor | None]:
        values, units = [], []
        for part in blocks(len(tile), max(1, SLICE_BYTES // (4 * max(tile.shape[1], teacher_tile.shape[1])))):
            products = tile[part].to(torch.float32, copy=True).requires_grad_(training)
            with own_graph() if training else contextlib.nullcontext():
                within = slice(rows.start + part.start, rows.start + part.stop)
                value = function(student.logits(products), teacher.logits(teacher_tile[part]), within)
            values.append(value.detach())
            if training:
                (grad,) = torch.autograd.grad(value, products)
                if tile.dtype == torch.float16:
                    units.append(row_units(torch.linalg.vector_norm(grad, torch.inf, dim=1)))
                    grad = grad / units[-1][:, None]
                tile[part] = grad
                del grad
        return torch.stack(values).sum(dtype=torch.float32), torch.cat(units) if units else None

    return summed_comparison(compare, student, teacher)


@torch.compiler.disable
def summed_comparison(compare: Comparison, student: Projection, teacher: Projection) -> Tensor:
    """The float32 sum of `compare` over pairs of tiles. Biases, scales and caps are for `compare` to apply."""
    if len(student.hidden) != len(teacher.hidden):
        raise ValueError(f"the student has {len(student.hidden)} tokens, but the teacher has {len(teacher.hidden)}")
    return _PairedHeads.apply(*student[:3], teacher, compare, torch.is_grad_enabled())


class _Head:
    """One model's tiles, in its own dtype or in autocast's."""

    def __init__(self, hidden: Tensor, weight: Tensor) -> None:
        self.dtype = autocast_dtype(hidden.device.type) or hidden.dtype
        self.hidden, self.weight = hidden, weight.to(self.dtype).contiguous()
        self.workspace = Workspace(hidden, len(weight), self.dtype)

    def project(self, rows: slice) -> tuple[Tensor, Tensor]:
        states = self.hidden[rows].to(self.dtype).contiguous()
        return states, self.workspace.project(states, self.weight)


class _PairedHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        teacher: Projection,
        compare: Comparison,
        grad_enabled: bool,
    ) -> Tensor:
        needs = [grad_enabled and needed for needed in ctx.needs_input_grad[:3]]
        sums = Sums.like(hidden, weight, bias, needs)
        heads = _Head(hidden, weight), _Head(teacher.hidden, teacher.weight)
        values = [hidden.new_zeros((), dtype=torch.float32)]
        unit = hidden.new_ones((), dtype=torch.float32)  # of the sums
        with torch.autocast(hidden.device.type, enabled=False):
            for rows in blocks(len(hidden), min(head.workspace.rows for head in heads)):
                (states, tile), (_, teacher_tile) = (head.project(rows) for head in heads)
                value, units = compare(tile, teacher_tile, rows, any(needs))
                values.append(value)
                if units is not None:
                    unit = sums.in_units_of(units.amax(), unit, rows)
                    tile.mul_((units / unit)[:, None])
                sums.add(tile, states, heads[0].weight, rows)
        ctx.save_for_backward(hidden, weight, bias, unit, *sums)
        return torch.stack(values).sum()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, unit, *sums = ctx.saved_tensors
        return *Sums(*sums).times(grad * unit, hidden, weight, bias), None, None, None
