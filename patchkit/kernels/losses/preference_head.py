"""A loss of whole sequences, through the head, in three matrix products.

A trained head's gradient can be summed in the forward pass only if each token's upstream number is known by then. In a
preference loss that number depends on the log-probs of the token's own group (a pair, or a sequence), and of no other.
So the tokens go in order of group, and a tile waits while the rest of its last group is scored in others:

    tile i      project, summarise, . . . . . . . . . . differentiate, sum
    tile i + 1                      project, summarise, . . . . . . . . . . (and waits for i + 2)

Tiles that become ready together are summed as one, which rewrites the weight's float32 gradient less often.
Where a group spans more tiles than may be held, the surplus is projected twice.
"""

import bisect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from patchkit.kernels.backend import autocast_dtype
from patchkit.kernels.checks import check_ids
from patchkit.kernels.head import layout
from patchkit.kernels.head.api import TokenScores, linear_logprobs
from patchkit.kernels.head.layout import Wanted
from patchkit.kernels.head.products import Sums, Workspace, blocks, tile_operations, tile_rows, unit_of
from patchkit.kernels.losses.projection import Projection
from patchkit.kernels.second_order import first_order_only, own_graph

# How many tiles may be held at once, if a group needs them. Together they are still few enough elements for cuBLAS.
MOST_TILES = 4

Formula = Callable[[TokenScores], Tensor]


class SequenceHead:
    """For [B, T] targets, where sequence i is in group i % `groups`. Making one may wait for the device."""

    def __init__(self, model: Projection, targets: Tensor, ignore_index: int, groups: int, wanted: Wanted) -> None:
        self.model, self.targets, self.ignore_index, self.wanted = model, targets, ignore_index, wanted
        self.scored = targets != ignore_index
        self.ends = [0]  # of each group, among the scored tokens
        trained = model.weight.requires_grad or (model.bias is not None and model.bias.requires_grad)
        if trained and torch.is_grad_enabled() and targets.numel():
            check_ids("targets", targets, self.scored, len(model.weight), f"equal ignore_index={ignore_index}")
            by_group = torch.arange(targets.numel(), device=targets.device).view(-1, groups, targets.shape[1])
            by_group = by_group.transpose(0, 1).flatten(1)
            scored_by_group = self.scored.take(by_group)
            self.ends = scored_by_group.sum(dim=1).cumsum(dim=0).tolist()
            self.positions = by_group[scored_by_group]  # in B * T

    def loss(self, formula: Formula) -> tuple[Tensor, TokenScores]:
        """`formula` of the [B, T] scores, or 0 if every target is ignored, and those scores, detached.

        The formula must be a sum of terms that each use one group's scores. Only the log-probs get a gradient.
        """
        if self.ends[-1]:
            loss, summaries = _GroupedHead.apply(*self.model[:3], self, formula)
            return loss, self.fields_of(summaries)
        scores = self.score(self.model, self.wanted)
        return formula(scores).where(self.scored.any(), 0.0), scores._replace(logprobs=scores.logprobs.detach())

    def score(self, model: Projection, wanted: Wanted) -> TokenScores:
        """The targets' scores under any model, by the plain head."""
        options = model._asdict() | wanted._asdict()
        return linear_logprobs(targets=self.targets, ignore_index=self.ignore_index, **options)

    def fields_of(self, summaries: Tensor) -> TokenScores:
        columns = zip(summaries.view(*self.targets.shape, -1).unbind(-1), (True, *self.wanted), strict=True)
        return TokenScores._make(column if on else None for column, on in columns)


def _ready_tiles(
    states: Tensor, weight: Tensor, ends: list[int], score: Callable[[Tensor, slice], None]
) -> Iterator[tuple[Tensor, slice]]:
    """The products in order, with their rows, once `score` has seen every token of the groups in them."""
    height = tile_rows(states.device, len(weight), states.dtype)
    tiles = list(blocks(len(states), height))
    awaited = [(ends[bisect.bisect_left(ends, rows.stop)] - 1) // height for rows in tiles]
    room = min(MOST_TILES, max(last - index + 1 for index, last in enumerate(awaited)))
    workspace = Workspace(states, len(weight), states.dtype, tiles=room)
    slots: dict[int, int] = {}  # by tile

    def project(index: int) -> Tensor:
        free = set(range(room)).difference(slots.values())
        slots[index] = min(free) if free else slots.pop(max(slots))
        return workspace.project(states[tiles[index]], weight, slots[index])

    first = scored = 0
    while first < len(tiles):
        while scored <= awaited[first]:
            score(project(scored), tiles[scored])
            scored += 1
        if first not in slots:
            project(first)
        slot, stop = slots.pop(first), first + 1
        while slots.get(stop) == slot + stop - first and awaited[stop] < scored:
            del slots[stop]
            stop += 1
        rows, first = slice(tiles[first].start, tiles[stop - 1].stop), stop
        yield workspace.held(slot, rows.stop - rows.start, len(weight)), rows


class _GroupedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: SequenceHead, formula: Formula
    ) -> tuple[Tensor, Tensor]:
        dtype, operations = autocast_dtype(hidden.device.type) or hidden.dtype, tile_operations(hidden.device)
        positions, logit_scale, softcap = head.positions, head.model.logit_scale, head.model.softcap
        transform = layout.checked_transform(logit_scale, softcap, 1.0)
        states, ids = hidden.flatten(0, 1).index_select(0, positions).to(dtype), head.targets.take(positions).long()
        vectors, offsets = weight.to(dtype).contiguous(), None if bias is None else bias.contiguous()
        sums = Sums.like(states, weight, bias, ctx.needs_input_grad[:3])
        summary = hidden.new_empty(len(states), layout.COLUMNS, dtype=torch.float32)
        # In the caller's order. The zeros of tokens not scored yet spoil only other groups' terms of the formula.
        summaries = summary.new_zeros(head.targets.numel(), len(TokenScores._fields))
        scores, unit = head.fields_of(summaries), summary.new_ones(())

        def score(tile: Tensor, rows: slice) -> None:
            operations.summarise(tile, offsets, ids[rows], summary[rows], transform, head.wanted)
            summaries.index_copy_(0, positions[rows], summary[rows, : summaries.shape[1]])

        with torch.autocast(hidden.device.type, enabled=False):
            for tile, rows in _ready_tiles(states, vectors, head.ends, score):
                logprobs = scores.logprobs.detach().requires_grad_()
                with own_graph():
                    loss = formula(scores._replace(logprobs=logprobs))
                upstream = torch.autograd.grad(loss, logprobs)[0].take(positions[rows])
                if dtype == torch.float16:  # the others have float32's range
                    unit = sums.in_units_of(unit_of(upstream), unit, rows)
                    upstream = upstream / unit
                operations.differentiate(tile, offsets, 0, ids[rows], summary[rows], transform, upstream, None)
                sums.add(tile, states[rows], vectors, rows)
        ctx.save_for_backward(hidden, weight, bias, positions, unit * transform.slope, *sums)
        ctx.mark_non_differentiable(summaries)
        return loss.detach(), summaries

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, positions, unit, *sums = ctx.saved_tensors
        states_grad, *head_grads = Sums(*sums).times(grad * unit, hidden, weight, bias)
        hidden_grad = None
        if states_grad is not None:
            hidden_grad = hidden.new_zeros(hidden.shape)
            hidden_grad.flatten(0, 1).index_copy_(0, positions, states_grad)
        return hidden_grad, *head_grads, None, None
