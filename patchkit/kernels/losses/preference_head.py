"""A loss of whole sequences, through the head, in three matrix products.

A trained head's gradient can be summed in the forward pass only if each token's upstream number is known by then. In a
preference loss that number depends on the log-probs of the token's own group (a pair, or a sequence), and of no other.
So the tokens go in order of group, and a tile waits while the rest of its last group is scored in a second one:

    tile i      project, summarise, . . . . . . . . . . differentiate, sum
    tile i + 1                      project, summarise, . . . . . . . . . . (and waits for i + 2)

Only a tile that lies wholly inside a longer group is projected twice.
"""

import bisect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from patchkit.kernels.backend import autocast_dtype
from patchkit.kernels.head import layout
from patchkit.kernels.head.api import TokenScores, kept_positions, linear_logprobs
from patchkit.kernels.head.layout import Transform, Wanted
from patchkit.kernels.head.products import Sums, Workspace, blocks, tile_operations, unit_of
from patchkit.kernels.losses.paired import Projection, own_graph
from patchkit.kernels.second_order import first_order_only

Formula = Callable[[TokenScores], Tensor]


def sequence_loss(
    formula: Formula, model: Projection, targets: Tensor, ignore_index: int, groups: int, wanted: Wanted
) -> tuple[Tensor, TokenScores]:
    """`formula` of the [B, T] scores, or 0 if every target is ignored, and those scores, detached.

    Sequence i is in group i % `groups`. The formula must be a sum of terms that each use one group's scores, and only
    the log-probs get a gradient.
    """
    hidden, weight, bias, logit_scale, softcap = model
    scored = targets != ignore_index
    trained = torch.is_grad_enabled() and (weight.requires_grad or (bias is not None and bias.requires_grad))
    if trained and targets.numel():
        kept_positions(targets, scored, len(weight), f"equal ignore_index={ignore_index}")
        by_group = torch.arange(targets.numel(), device=targets.device).view(-1, groups, targets.shape[1])
        by_group = by_group.transpose(0, 1).flatten(1)
        scored_by_group = scored.reshape(-1)[by_group]
        ends = scored_by_group.sum(dim=1).cumsum(dim=0).tolist()
        if ends[-1]:
            positions = by_group[scored_by_group]
            states = hidden.reshape(-1, hidden.shape[-1]).index_select(0, positions)
            transform = Transform.of(float(logit_scale), softcap and float(softcap), 1.0)
            plan = _Plan(formula, targets.shape, positions, targets.take(positions).long(), ends, transform, wanted)
            loss, summaries = _GroupedHead.apply(states, weight, bias, plan)
            return loss, plan.scores(summaries)

    options: dict[str, Any] = wanted._asdict() | {"logit_scale": logit_scale, "softcap": softcap}
    scores = linear_logprobs(hidden, weight, targets, bias, ignore_index=ignore_index, **options)
    return formula(scores).where(scored.any(), 0.0), scores._replace(logprobs=scores.logprobs.detach())


class _Plan(NamedTuple):
    formula: Formula
    shape: torch.Size  # [B, T]
    positions: Tensor  # in B * T, of the scored tokens in order of group
    ids: Tensor
    ends: list[int]  # of each group, among those tokens
    transform: Transform
    wanted: Wanted

    def scores(self, summaries: Tensor) -> TokenScores:
        columns = summaries.view(*self.shape, -1).unbind(-1)
        return TokenScores._make(
            column if on else None for column, on in zip(columns, (True, *self.wanted), strict=True)
        )

    def evaluate(self, summaries: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        """The loss, with zeros for the tokens not scored yet, and its gradient at `rows`."""
        scores = self.scores(summaries)
        logprobs = scores.logprobs.detach().requires_grad_()
        with own_graph():
            loss = self.formula(scores._replace(logprobs=logprobs))
        return loss.detach(), torch.autograd.grad(loss, logprobs)[0].take(self.positions[rows])


class _GroupedHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, plan: _Plan) -> tuple[Tensor, Tensor]:
        dtype, operations = autocast_dtype(hidden.device.type) or hidden.dtype, tile_operations(hidden.device)
        states, vectors = hidden.to(dtype), weight.to(dtype).contiguous()
        offsets = None if bias is None else bias.contiguous()
        sums = Sums.like(hidden, weight, bias, ctx.needs_input_grad[:3])
        summary = hidden.new_empty(len(hidden), layout.COLUMNS, dtype=torch.float32)
        summaries = summary.new_zeros(plan.shape.numel(), len(TokenScores._fields))  # in the caller's order
        current = Workspace(hidden, len(weight), dtype)
        spare = Workspace(hidden[current.rows :], len(weight), dtype)
        tiles, unit = list(blocks(len(hidden), current.rows)), summary.new_ones(())

        def score(workspace: Workspace, rows: slice) -> Tensor:
            tile = workspace.project(states[rows], vectors)
            operations.summarise(tile, offsets, plan.ids[rows], summary[rows], plan.transform, plan.wanted)
            summaries.index_copy_(0, plan.positions[rows], summary[rows, : summaries.shape[1]])
            return tile

        with torch.autocast(hidden.device.type, enabled=False):
            scored, latest = 0, hidden  # how many tiles have been scored, and the last of them
            for index, rows in enumerate(tiles):
                if index == scored:
                    tile, scored = score(current, rows), scored + 1
                elif index == scored - 1:
                    tile, current, spare = latest, spare, current
                else:
                    tile = current.project(states[rows], vectors)
                while scored * current.rows < plan.ends[bisect.bisect_left(plan.ends, rows.stop)]:
                    latest, scored = score(spare, tiles[scored]), scored + 1

                loss, upstream = plan.evaluate(summaries, rows)
                if dtype == torch.float16:  # the others have float32's range
                    unit = sums.in_units_of(unit_of(upstream), unit, rows)
                    upstream = upstream / unit
                operations.differentiate(
                    tile, offsets, 0, plan.ids[rows], summary[rows], plan.transform, upstream, None
                )
                sums.add(tile, states[rows], vectors, rows)
        ctx.save_for_backward(hidden, weight, bias, unit * plan.transform.slope, *sums)
        ctx.mark_non_differentiable(summaries)
        return loss, summaries

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, unit, *sums = ctx.saved_tensors
        return *Sums(*sums).times(grad * unit, hidden, weight, bias), None
