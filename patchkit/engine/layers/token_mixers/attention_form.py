"""Walk an attention module's trace back from its output."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from patchkit.engine.layers.glue import NormOf
from patchkit.engine.layers.projection import ProjectionOf
from patchkit.engine.layers.token_mixers.attention_rope import Rotary, optional_rope
from patchkit.engine.layers.trace import Mismatch, Trace


class AttentionForm(NamedTuple):
    first: ProjectionOf
    last: ProjectionOf
    heads: tuple[int, ...]  # of queries, keys and values
    size: int
    norms: tuple[NormOf | None, ...]  # of those three
    rotary: Rotary
    scale: float
    softcap: float | None
    gated: bool
    values_from_keys: bool
    borrows: Hashable | None  # the name under which an earlier layer left its keys and values
    lends: Hashable | None  # and that under which it leaves its own
    sinks: tuple[nn.Module, str] | None  # a parameter, by its module and name


def attention_form(trace: Trace) -> AttentionForm:
    (last, mixed), gate = trace.projection_behind([trace.output]), None
    if trace.source(mixed).kind == "mul":
        sigmoid, mixed = trace.factors(mixed, ["sigmoid"])
        (gate,) = sigmoid.inputs
    attention = trace.made_by("attention", mixed)
    (q, k, v), options = attention.inputs, attention.detail
    heads, size = tuple(each.shape[1] for each in (q, k, v)), q.shape[3]
    if options.get("dropout") or {k.shape[3], v.shape[3]} != {size}:
        raise Mismatch("it has attention dropout, or heads of several sizes")
    borrows, lends = trace.borrowed(k, v), _lent_as(trace, k, v)
    if borrows is not None and lends is not None:
        raise Mismatch("it passes on an earlier layer's keys")
    if (sinks := trace.owner_of(options.get("s_aux"))) is None and options.get("s_aux") is not None:
        raise Mismatch("its sinks are not one of its parameters")

    q, rotary = optional_rope(trace, q)
    q, query_norm = trace.optional_norm(q)
    if gate is not None:
        if query_norm and query_norm.width != size:
            raise Mismatch("it has a gate, and a norm that does not span one head")
        q = torch.cat([each.unflatten(2, (-1, size)) for each in (q, gate)], 3).flatten(2)
    pieces, key_norm, value_norm, values_from_keys = [q], None, None, False
    if borrows is None:
        k, rotates_keys = optional_rope(trace, k)
        if rotates_keys != rotary:
            raise Mismatch("it rotates only one of its queries and keys")
        (k, key_norm), (v, value_norm) = trace.optional_norm(k), trace.optional_norm(v.transpose(1, 2).flatten(2))
        values_from_keys = key_norm is not None and torch.equal(k, v)  # without that norm, keys are rotated in place
        pieces += [k] if values_from_keys else [k, v]
    scale = size**-0.5 if options.get("scaling") is None else options["scaling"]
    settings = heads, size, (query_norm, key_norm, value_norm), rotary, scale, options.get("softcap")
    first = trace.projection_of_input(pieces)
    return AttentionForm(first, last, *settings, gate is not None, values_from_keys, borrows, lends, sinks)


def _lent_as(trace: Trace, keys: Tensor, values: Tensor) -> Hashable | None:
    match list(trace.lent.items()):
        case []:
            return None
        case [(str() | int() as name, tuple((first, second)))] if first is keys and second is values:
            return name
    raise Mismatch("it leaves later layers something else than its keys and values")
