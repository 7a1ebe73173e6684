"""Find RoPE in a trace: the operation that a rule has rewritten, or one that is spelt out on a head's two halves."""

from enum import IntEnum

import torch
from torch import Tensor

from patchkit.engine.layers.trace import Mismatch, Trace


class Rotary(IntEnum):
    NONE = 0
    BY_ELEMENT = 1
    BY_PAIR = 2  # the two elements of a pair have one angle, so the angles are half as wide as a head


def optional_rope(trace: Trace, heads: Tensor) -> tuple[Tensor, Rotary]:
    """From attention's [1, heads, tokens, size], the values before any rotation, and its kind."""
    if trace.source(heads).kind != "cat":
        values, is_rotated = trace.optional_rope(heads)
        return values, Rotary.BY_ELEMENT if is_rotated else Rotary.NONE
    joined = trace.made_by("cat", heads)
    if len(joined.inputs) != 2 or any(2 * each.shape[3] != heads.shape[3] for each in joined.inputs):
        raise Mismatch("it joins its queries or keys from several pieces")
    (low, high), turned = _terms(trace, "sub", joined.inputs[0]), _terms(trace, "add", joined.inputs[1])
    if not all(map(torch.equal, (high, low), turned)):
        raise Mismatch("it mixes the halves of a head by something else than a rotation")
    return torch.cat([low, high], 3).transpose(1, 2).flatten(2), Rotary.BY_PAIR


def _terms(trace: Trace, kind: str, values: Tensor) -> list[Tensor]:
    """For a * cos + b * sin, or that difference: a and b."""
    products = [trace.made_by("mul", each).inputs for each in trace.made_by(kind, values).inputs]
    if [*map(len, products)] != [2, 2] or not all(
        torch.equal(factors[1], angles[:, None]) for factors, angles in zip(products, trace.angles, strict=True)
    ):
        raise Mismatch("it mixes the halves of a head by something else than its rotary angles")
    return [factors[0] for factors in products]
