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
    """One bucket's attention. Tensors are [sequences, heads, tokens, size]."""

    bucket: Bucket
    scale: float
    window: int | None
    softcap: float | None
    dropout: float

    def run(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if q.shape[2] <= MOST_QUERIES:
            return self.block(q, k, v, _ALL, _ALL, None)
        if self.bucket.is_triangle and self.window is None and self.softcap is None and _fuses(q, k, v, self.dropout):
            return functional.scaled_dot_product_attention(q, k, v, None, self.dropout, True, scale=self.scale)
        return _InBlocks.apply(q, k, v, self)

    def block(self, q: Tensor, k: Tensor, v: Tensor, rows: slice, seen: slice, noise: torch.Generator | None) -> Tensor:
        """The tensors hold only the queries `rows` and the keys `seen`. Dropout draws from `noise`, if there is one."""
        own, others = self.bucket.query_columns[:, None, rows, None], self.bucket.key_columns[:, None, None, seen]
        visible = others <= own if self.window is None else (others <= own) & (others > own - self.window)
        if self.softcap is not None:
            scores = (q @ k.mT * (self.scale / self.softcap)).tanh() * self.softcap
        elif noise is None:
            return functional.scaled_dot_product_attention(q, k, v, visible, self.dropout, scale=self.scale)
        else:
            scores = (q.float() * self.scale) @ k.float().mT
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1, torch.float32).to(v.dtype)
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


def _in_blocks(job: _Job, seed: int | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out, noise = q.new_empty(*q.shape[:3], v.shape[3]), _noise(seed, q.device)
    for rows, seen in job.bucket.blocks(MOST_QUERIES, job.window):
        out[:, :, rows] = job.block(q[:, :, rows], k[:, :, seen], v[:, :, seen], rows, seen, noise)
    return out


class _InBlocks(torch.autograd.Function):
    """Dropout has a generator of its own, so that backward draws the same masks whatever else draws meanwhile."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, job: _Job) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.job, ctx.seed = job, int(torch.randint(2**62, (), device=q.device)) if job.dropout else None
        return _in_blocks(job, ctx.seed, q, k, v)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        job, inputs, noise = ctx.job, ctx.saved_tensors, _noise(ctx.seed, grad.device)
        with torch.autocast(grad.device.type, enabled=False):
            if torch.is_grad_enabled():
                return *by_formula(lambda *qkv: _in_blocks(job, ctx.seed, *qkv), inputs, [grad]), None
            totals = [torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in inputs]
            for rows, seen in job.bucket.blocks(MOST_QUERIES, job.window):
                spans = rows, seen, seen
                parts = [x.detach()[:, :, span].requires_grad_() for x, span in zip(inputs, spans, strict=True)]
                with own_graph():
                    found = torch.autograd.grad(job.block(*parts, rows, seen, noise), parts, grad[:, :, rows])
                for total, span, gradient in zip(totals, spans, found, strict=True):
                    total[:, :, span].add_(gradient)
        return *(total.to(grad.dtype) for total in totals), None


def attend(query: Tensor, key: Tensor, value: Tensor, layout: Layout, **options: Any) -> Tensor:
    """`options` are the keywords of `packed_attention`, all given."""
    buckets, places = layout.buckets
    groups, outputs = query.shape[1] // key.shape[1], []
    for bucket in buckets:
        q = gather(query, bucket.queries).transpose(1, 2)
        k, v = (gather(x, bucket.keys).transpose(1, 2).repeat_interleave(groups, dim=1) for x in (key, value))
        outputs.append(_Job(bucket, **options).run(q, k, v).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, places)
