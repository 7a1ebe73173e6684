"""out(norm(gated delta rule(silu(conv(q, k, v)), b, a)) * silu(z))"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from patchkit.engine.layers.mixer import MixerForm
from patchkit.engine.layers.parts import DecodeFrame, Footprint, Frame, Reader, Unfused
from patchkit.engine.layers.projection import ProjectionOf
from patchkit.engine.layers.rehearsal import confirm, outputs_of
from patchkit.engine.layers.token_mixers import Recurrent
from patchkit.engine.layers.token_mixers.convolution import Convolution, shapes_of, slot_of
from patchkit.engine.layers.trace import Mismatch, Trace
from patchkit.engine.reasons import Why
from patchkit.engine.tokens import PackedTokens
from patchkit.kernels.recurrent import delta, formulas, gated_norm
from patchkit.kernels.recurrent.convolution import Filter
from patchkit.kernels.recurrent.delta import DeltaRule, Heads
from patchkit.kernels.recurrent.step import WIDEST_HEAD, Rule, delta_step
from patchkit.kernels.tape import pop

_HEADS = "num_k_heads", "num_v_heads", "head_k_dim", "head_v_dim"
_RULE = "A_log", "dt_bias", "norm.weight"


def widths_of(heads: Heads) -> list[int]:
    """Of q, k and v together, and of z, b and a."""
    values = heads.values * heads.value_size
    return [2 * heads.keys * heads.key_size + values, values, heads.values, heads.values]


@dataclass(frozen=True)
class DeltaNet(Recurrent):
    """Takes q, k, v, z, b and a side by side. Its state is the convolution's, and then the rule's."""

    name = "gated delta rule"
    projections: ClassVar[Sequence[str]] = "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"
    heads: Heads
    conv: Convolution
    log_rate: int
    bias: int
    norm_weight: int
    eps: float

    @classmethod
    def recognise(cls, module: Any, traced: Callable[[], Trace]) -> MixerForm | None:
        if module._modules.keys() != {*cls.projections, "conv1d", "norm", "out_proj"}:
            return None
        heads, norm = Heads(*(getattr(module, name, 0) for name in _HEADS)), module.norm
        shapes, first = shapes_of(module, "conv1d"), [module._modules[name] for name in cls.projections]
        has_parameters = module._parameters.keys() == {*_RULE[:2]} and norm._parameters.keys() == {"weight"}
        if not (has_parameters and all(heads) and hasattr(norm, "variance_epsilon")):
            raise Mismatch("it lacks the parameters or the settings of a gated delta rule, or has others")
        widths, eps = widths_of(heads), float(norm.variance_epsilon)
        ends = [*itertools.accumulate(map(outputs_of, first))]
        if ends[-1] != sum(widths) or ends[len(ends) // 2 - 1] != sum(widths[:2]) or module.conv1d.groups != widths[0]:
            raise Mismatch("its projections and its convolution do not have the widths of its heads")
        if heads.values % heads.keys or max(heads[2:]) > WIDEST_HEAD:
            raise Mismatch(f"its heads are wider than {WIDEST_HEAD}, or its values do not divide among its keys")
        sizes = heads.values, heads.values, heads.value_size
        shapes |= {name: torch.Size([size]) for name, size in zip(_RULE, sizes, strict=True)}

        def formula(named: Mapping[str, Tensor]) -> Tensor:
            x = cls.arranged(torch.cat([named[name] for name in cls.projections], 1), heads)
            (qkv, z, b, a), (log_rate, bias, weight) = x.split_with_sizes(widths, 1), [named[name] for name in _RULE]
            conv = Filter(named["conv1d.weight"], named.get("conv1d.bias"), False)
            return formulas.delta_net(qkv, z, b, a, conv, Rule(log_rate, bias, weight, eps), heads)

        def read(reader: Reader) -> DeltaNet:
            if not delta.supports(heads, reader.autocast or reader.dtype or reader.stream_dtype, reader.device):
                raise Unfused(Why.UNFUSED_FORM(module=type(module).__name__, detail="its kernels need a newer GPU"))
            conv = Convolution.read(module.conv1d, False, reader)
            log_rate, bias = (slot_of(module, name, (heads.values,), reader) for name in _RULE[:2])
            weight = slot_of(norm, "weight", (heads.value_size,), reader)
            return cls(heads, conv, log_rate, bias, weight, eps)

        confirm(module, cls.projections, "out_proj", shapes, formula)
        return MixerForm(cls, (ProjectionOf(first), read, ProjectionOf([module.out_proj])), 0)

    @staticmethod
    def arranged(x: Tensor, heads: Heads) -> Tensor:
        """The projections' outputs in this class's order."""
        return x

    def _kernels(self, tokens: PackedTokens, dtype: torch.dtype) -> DeltaRule:
        return tokens.once((DeltaRule, self.heads, dtype), lambda: DeltaRule(tokens.tree, self.heads, dtype))

    def _rule(self, frame: Frame | DecodeFrame) -> Rule:
        log_rate, bias, weight = (frame.tensors[x].contiguous() for x in (self.log_rate, self.bias, self.norm_weight))
        return Rule(log_rate, bias, weight, self.eps)

    def prepare(self, tokens: PackedTokens, dtype: torch.dtype) -> Footprint:
        """Besides the rule's own: its output before and after the norm, and the states that are handed over."""
        rule, tree, (channels, values, *_) = self._kernels(tokens, dtype), tokens.tree, widths_of(self.heads)
        state = (self.conv.taps - 1) * channels + values * self.heads.key_size * 4 // dtype.itemsize
        outputs = 2 * len(tree.previous) * values
        kept = rule.kept + outputs + len(tree.wanted) * state
        return Footprint(kept=kept, made=rule.made + outputs + self.conv.made(tokens, dtype))

    def forward(self, x: Tensor, frame: Frame) -> Tensor:
        (_, z, b, a), rule = x.split_with_sizes(widths_of(self.heads), 1), self._rule(frame)
        qkv, given = self.conv.forward(x, frame), frame.prefix[1] if frame.prefix else None
        kernels = self._kernels(frame.tokens, frame.dtype)
        read, ends = kernels.forward(qkv, a, b, rule.log_rate, rule.bias, given, frame.tape)
        if frame.handed_over is not None and ends is not None:
            frame.handed_over.append(ends)
        frame.tape += x, read
        return gated_norm.forward(read, z, rule.norm_weight, rule.eps)

    def backward(self, grad: Tensor, frame: Frame) -> Tensor:
        read, x, rule, wanted = pop(frame.tape), pop(frame.tape), self._rule(frame), frame.gradients
        out = x if frame.overwrites else torch.empty_like(x)
        (_, z, _, _), (_, z_out, b_out, a_out) = (each.split_with_sizes(widths_of(self.heads), 1) for each in (x, out))
        grad, of_norm = gated_norm.backward(
            grad, read, z, rule.norm_weight, rule.eps, z_out, self.norm_weight in wanted
        )
        del read
        trains = self.log_rate in wanted or self.bias in wanted
        grad, *found = self._kernels(frame.tokens, frame.dtype).backward(grad, frame.tape, a_out, b_out, trains)
        for slot, each in zip((self.log_rate, self.bias, self.norm_weight), (*found, of_norm), strict=True):
            if slot in wanted and each is not None:
                wanted[slot] = each.to(frame.tensors[slot].dtype)
        self.conv.backward(grad, x, out, frame)
        return out

    def step(self, pieces: Sequence[Tensor], frame: DecodeFrame) -> Tensor:
        (joined, gates), (history, state) = pieces, frame.tokens.take_recurrent().tensors
        conv, rule = self.conv.settings(frame), self._rule(frame)
        return delta_step(joined, gates, conv, rule, history, state, frame.tokens.rows, frame.dtype)
