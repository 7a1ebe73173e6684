"""o(softmax attention([rope] [norm] q(x), [rope] [norm] k(x), v(x)))"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from patchkit.engine.layers.glue import RMSNorm
from patchkit.engine.layers.mixer import MixerForm
from patchkit.engine.layers.parts import DecodeFrame, Footprint, Frame, Reader
from patchkit.engine.layers.projection import Projection
from patchkit.engine.layers.token_mixers import TokenMixer
from patchkit.engine.layers.trace import Mismatch, Trace
from patchkit.engine.tokens import PackedTokens
from patchkit.kernels.attention.by_hand import AttentionKernels
from patchkit.kernels.attention.padding_by_hand import PaddedKernels
from patchkit.kernels.decode import attention as decode_kernels
from patchkit.kernels.decode.store import Heads
from patchkit.kernels.layers import rope


@dataclass(frozen=True)
class Attention(TokenMixer):
    """Takes queries, keys and values side by side. Its state is keys and values. A norm spans one head or several."""

    name = "attention"
    heads: tuple[int, ...]  # of queries, keys and values
    size: int
    query_norm: RMSNorm | None
    key_norm: RMSNorm | None
    rotary: bool
    scale: float
    window: int | None
    softcap: float | None

    @classmethod
    def recognise(cls, module: nn.Module, traced: Callable[[], Trace]) -> MixerForm | None:
        if not (trace := traced()).has("attention"):
            return None
        out, mixed = trace.projection_behind([trace.output])
        attention = trace.made_by("attention", mixed)
        (q, k, v), options = attention.inputs, attention.detail
        heads, size = tuple(each.shape[1] for each in (q, k, v)), q.shape[3]
        if options.get("dropout") or {k.shape[3], v.shape[3]} != {size}:
            raise Mismatch("it has attention dropout, or heads of several sizes")
        if rotary := trace.source(q).kind == "rope":
            (q,), (k,) = trace.made_by("rope", q).inputs, trace.made_by("rope", k).inputs
        q, k, v = (each.transpose(1, 2).flatten(2) for each in (q, k, v))
        (q, query_norm), (k, key_norm) = trace.optional_norm(q), trace.optional_norm(k)
        scale = size**-0.5 if options.get("scaling") is None else options["scaling"]

        def read(reader: Reader) -> Attention:
            first, second = (norm(reader) if norm else None for norm in (query_norm, key_norm))
            return cls(heads, size, first, second, rotary, scale, reader.window, options.get("softcap"))

        return MixerForm(cls, (trace.projection_of_input((q, k, v)), read, out), trace.returns)

    def _kernels(self, tokens: PackedTokens, dtype: torch.dtype) -> AttentionKernels:
        softcap = self.softcap if tokens.applies_softcap else None
        settings = self.heads, self.size, dtype, self.scale, self.window, softcap
        if padding := tokens.padding:
            return tokens.once(settings, lambda: PaddedKernels(padding, *settings))
        return tokens.once(settings, lambda: AttentionKernels(tokens.layout, *settings))

    def prepare(self, tokens: PackedTokens, dtype: torch.dtype) -> Footprint:
        """Each sequence has its own gradient of shared keys. Flash attention also copies those keys."""
        tokens.backend = self._kernels(tokens, dtype).backend
        if tokens.padding:
            return Footprint(uncapturable=True)
        queries, keys, _ = (2 * count * self.size * sum(map(len, tokens.layout.keys)) for count in self.heads)
        if tokens.backend == "flash":  # which has a gradient for each query head
            return Footprint(kept=keys, made=queries + keys)
        return Footprint(made=keys, uncapturable=tokens.backend == "dense")

    def prepare_backward(self, tokens: PackedTokens, dtype: torch.dtype) -> None:
        self._kernels(tokens, dtype).ready_backward()

    def _split(self, joined: Tensor) -> tuple[Tensor, ...]:
        return joined.view(joined.shape[0], -1, self.size).split_with_sizes(self.heads, 1)

    def forward(self, x: Tensor, frame: Frame) -> Tensor:
        q, k, v = self._split(x)
        q, k = (
            norm.of_sum(_rows(each, norm), frame, frame.dtype)[0].view(each.shape) if norm else each
            for each, norm in ((q, self.query_norm), (k, self.key_norm))
        )
        if self.rotary:  # in place: backward needs neither input
            rope.rotate(q, k, frame.angles[0], frame.angles[1], q, k, backward=False)
        if frame.handed_over is not None and (tokens := frame.tokens.handed_over) is not None:
            frame.handed_over += k.index_select(0, tokens), v.index_select(0, tokens)
        if frame.prefix:
            k, v = (torch.cat([own, old.to(own.dtype)]) for own, old in zip((k, v), frame.prefix, strict=True))
        return self._kernels(frame.tokens, frame.dtype).forward(q, k, v, frame.tape).flatten(1)

    def backward(self, grad: Tensor, frame: Frame) -> Tensor:
        joined = grad.new_empty(grad.shape[0], sum(self.heads) * self.size)
        q_out, k_out, v_out = self._split(joined)
        q, k = self._kernels(frame.tokens, frame.dtype).backward(grad.view(q_out.shape), frame.tape, v_out)
        if self.rotary:
            targets = q if self.query_norm else q_out, k if self.key_norm else k_out
            rope.rotate(q, k, frame.angles[0], frame.angles[1], *targets, backward=True)
        for each, norm, out in (k, self.key_norm, k_out), (q, self.query_norm, q_out):
            if norm:
                norm.backward(_rows(each, norm), frame, out=_rows(out, norm))
            elif not self.rotary:
                out.copy_(each)
        return joined

    def decodes(self, first: Projection) -> bool:
        """Not for a subclass, which computes something else."""
        norms = zip((self.query_norm, self.key_norm), self.heads, strict=False)
        has_plain_norms = all(norm.width in (self.size, count * self.size) for norm, count in norms if norm)
        is_plain = type(self) is Attention and len(first.pieces) == 1
        return is_plain and has_plain_norms and 8 * self.size <= decode_kernels.MOST_BYTES

    def decode(self, first: Projection, x: Tensor, frame: DecodeFrame) -> Tensor:
        tokens, norms = frame.tokens, [x.settings(frame) if x else None for x in (self.query_norm, self.key_norm)]
        heads = Heads(self.heads[:2], norms, frame.angles if self.rotary else ())
        layer, softcap = tokens.take_state(self.window), self.softcap if tokens.applies_softcap else None
        return decode_kernels.attend(first.decode(x, frame), heads, layer, tokens.rows, self.scale, softcap).flatten(1)


def _rows(heads: Tensor, norm: RMSNorm) -> Tensor:
    return heads.view(heads.shape[0], -1, norm.width)
