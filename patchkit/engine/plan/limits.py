"""What a model, its inputs and its caller allow a plan. This comes before the wait for the device."""

from typing import Any

import torch
from torch import Tensor

from patchkit.engine.model.decoder import Decoder, decoder_of, keeps_rows_apart
from patchkit.engine.model.describe import Model
from patchkit.engine.model.fsdp import is_sharded
from patchkit.engine.model.noise import pins_rows
from patchkit.engine.plan.passes import PER_TOKEN, SETTINGS, Limits
from patchkit.engine.reasons import Reason, Why
from patchkit.engine.request import Caller

# What a collator that packs adds for flash attention and recurrent layers. The other back ends go by the positions.
_BOUNDARIES = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}


def limits_of(model: Model, inputs: dict[str, Any], shape: torch.Size, caller: Caller, may_skip: bool = True) -> Limits:
    asked = inputs.get("output_router_logits")
    routes = bool(getattr(model.config, "output_router_logits", False) if asked is None else asked)
    others = {name for name, x in inputs.items() if x is not None and x is not False} - {*PER_TOKEN, *SETTINGS}
    idle = caller.idle if torch.is_grad_enabled() else None
    if isinstance(idle, Tensor):
        idle = Why.OTHER_ROWS() if len(idle) != shape[0] or routes else _needs_every_row(model) or idle
    return Limits(
        decoder=_packable(model, inputs, shape, others - _BOUNDARIES) if "packing" in caller.features else None,
        shares=(caller.shares or None) if "shared-prompt" in caller.features else None,
        idle=idle,
        splits_rows=isinstance(idle, Tensor) and not others and keeps_rows_apart(model),
        may_skip=may_skip and not is_sharded(model.root),
        routes=routes,
        has_boundaries="cu_seq_lens_q" in others,
    )


def _needs_every_row(model: Model) -> Reason | None:
    """FSDP's other ranks wait for this one at every layer, so it would gain nothing by skipping alone."""
    return Why.RANKS_IN_STEP() if is_sharded(model.root) else pins_rows(model)


def _packable(model: Model, inputs: dict[str, Any], shape: torch.Size, others: set[str]) -> Decoder | Reason:
    if model.watched:
        return model.watched
    if others:
        return Why.OTHER_INPUTS(names=", ".join(sorted(others)))
    shapes = {name: tuple(inputs[name].shape) for name in PER_TOKEN if inputs.get(name) is not None}
    if shapes.get("input_ids") != shape or not {*shapes.values()} <= {shape, (1, shape[1])}:
        return Why.INPUT_SHAPES()
    if model.inner.config.output_hidden_states or model.inner.config.output_attentions:
        return Why.LAYER_OUTPUTS()
    decoder = decoder_of(model)
    return decoder if isinstance(decoder, Reason) else pins_rows(model) or decoder
