"""Masked attention on batches of sequences of like size, so that the cost follows each sequence's own length.

Long sequences go a block of queries at a time, and again in backward, so memory is linear in their length.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from patchkit.kernels.attention.gather import gather
from patchkit.kernels.attention.layout import Bucket, Layout
from patchkit.kernels.second_order import Gradients, by_formula, own_graph

MOST_QUERIES = 512  # of a sequence, in one block

_ALL = slice(None)


class _Job(NamedTuple):
    """One bucket's attention. Tensors are [sequences, heads, tokens, size], and any sinks [1, heads, 1, 1]."""

    bucket: Bucket
    scale: float
    window: int | None
    softcap: float | None
    dropout: float

    def run(self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        if q.shape[2] <= MOST_QUERIES:
            return self.block(_ALL, _ALL, None, q, k, v, sinks)
        is_plain = self.window is None and self.softcap is None and sinks is None
        if self.bucket.is_triangle and is_plain and _fuses(q, k, v, self.dropout):
            return functional.scaled_dot_product_attention(q, k, v, None, self.dropout, True, scale=self.scale)
        return _InBlocks.apply(self, q, k, v, *(() if sinks is None else (sinks,)))

    def block(
        self,
        rows: slice,
        seen: slice,
        noise: torch.Generator | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """The tensors hold only the queries `rows` and the keys `seen`. Dropout draws from `noise`, if there is one."""
        bucket, others = self.bucket, self.bucket.key_columns[:, None, None, seen]
        own, first, last = (x[:, None, rows, None] for x in (bucket.query_columns, bucket.firsts, bucket.lasts))
        visible = others <= last
        if self.window is not None:
            visible &= others >= first.minimum(own - (self.window - 1))
        if self.softcap is not None:
            scores = (q @ k.mT * (self.scale / self.softcap)).tanh() * self.softcap
        elif noise is None and sinks is None:
            return functional.scaled_dot_product_attention(q, k, v, visible, self.dropout, scale=self.scale)
        else:
            scores = (q.float() * self.scale) @ k.float().mT
        scores = scores.masked_fill(~visible, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], -1)
        weights = scores.softmax(-1, torch.float32)[..., : k.shape[2]].to(v.dtype)
        if noise is None:
            return functional.dropout(weights, self.dropout) @ v
        kept = torch.empty_like(weights, dtype=torch.bool).bernoulli_(1 - self.dropout, generator=noise)
        return (weights * kept) @ v / (1 - self.dropout or 1)


def _fuses(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> bool:
    """Whether torch has a causal kernel for these that stores no scores."""
    cuda = torch.backends.cuda
    if q.is_cuda:
        return cuda.can_use_efficient_attention(cuda.SDPAParams(q, k, v, None, dropout, True, False))
    return q.is_cpu and cuda.flash_sdp_enabled() and not dropout and q.shape == v.shape  # that flag is the CPU's too


def _noise(seed: int | None, device: torch.device) -> torch.Generator | None:
    return None if seed is None else torch.Generator(device).manual_seed(seed)


def _in_blocks(job: _Job, seed: int | None, q: Tensor, k: Tensor, v: Tensor, *sinks: Tensor) -> Tensor:
    out, noise = q.new_empty(*q.shape[:3], v.shape[3]), _noise(seed, q.device)
    for rows, seen in job.bucket.runs(MOST_QUERIES, job.window):
        out[:, :, rows] = job.block(rows, seen, noise, q[:, :, rows], k[:, :, seen], v[:, :, seen], *sinks)
    return out


class _InBlocks(torch.autograd.Function):
    """Dropout has a generator of its own, so that backward draws the same masks whatever else draws meanwhile."""

    @staticmethod
    def forward(ctx: Any, job: _Job, q: Tensor, *others: Tensor) -> Tensor:
        ctx.save_for_backward(q, *others)
        ctx.job, ctx.seed = job, int(torch.randint(2**62, (), device=q.device)) if job.dropout else None
        return _in_blocks(job, ctx.seed, q, *others)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        job, inputs, noise = ctx.job, ctx.saved_tensors, _noise(ctx.seed, grad.device)
        with torch.autocast(grad.device.type, enabled=False):
            if torch.is_grad_enabled():
                return None, *by_formula(lambda *given: _in_blocks(job, ctx.seed, *given), inputs, [grad])
            totals = [torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in inputs]
            for rows, seen in job.bucket.runs(MOST_QUERIES, job.window):
                spans = (rows, seen, seen, _ALL)[: len(inputs)]
                parts = [x.detach()[:, :, span].requires_grad_() for x, span in zip(inputs, spans, strict=True)]
                with own_graph():
                    found = torch.autograd.grad(job.block(rows, seen, noise, *parts), parts, grad[:, :, rows])
                for total, span, gradient in zip(totals, spans, found, strict=True):
                    total[:, :, span].add_(gradient)
        return None, *(total.to(x.dtype) for total, x in zip(totals, inputs, strict=True))


def attend(query: Tensor, key: Tensor, value: Tensor, layout: Layout, sinks: Tensor | None, **options: Any) -> Tensor:
    """`options` are the other keywords of `packed_attention`, all given."""
    buckets, places = layout.buckets
    groups, outputs = query.shape[1] // key.shape[1], []
    sinks = None if sinks is None else sinks.float().view(1, -1, 1, 1)
    for bucket in buckets:
        q = gather(query, bucket.queries).transpose(1, 2)
        k, v = (gather(x, bucket.keys).transpose(1, 2).repeat_interleave(groups, dim=1) for x in (key, value))
        outputs.append(_Job(bucket, **options).run(q, k, v, sinks).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, places)
