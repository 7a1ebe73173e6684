"""Pick the savings that are exact, and say why the others are not made: first from the model, then from the batch."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchkit.engine.images.batch import IMAGE_INPUTS
from patchkit.engine.images.form import images_of
from patchkit.engine.images.pixels import PIXELS
from patchkit.engine.model.decoder import Decoder, decoder_of, keeps_rows_apart
from patchkit.engine.model.describe import Model
from patchkit.engine.model.routers import trains_routing
from patchkit.engine.model.rows import has_dropout, has_recurrent_dropout, noisy_embedding, pins_rows
from patchkit.engine.model.text import without_blank_types
from patchkit.engine.model.zero import has_shards
from patchkit.engine.plan.packing import Packing
from patchkit.engine.plan.passes import BOUNDARIES, PER_TOKEN, SETTINGS, Batch, Limits, PaddedPass, Pass, Plan
from patchkit.engine.reasons import Reason, Why
from patchkit.engine.request import IGNORED, Caller


def limits_of(
    model: Model,
    inputs: dict[str, Any],
    shape: torch.Size,
    caller: Caller,
    may_skip: bool = True,
    takes_images: bool = False,
) -> Limits:
    asked = inputs.get("output_router_logits")
    routes = bool(getattr(model.config, "output_router_logits", False) if asked is None else asked)
    others = {name for name, x in inputs.items() if x is not None and x is not False} - {*PER_TOKEN, *SETTINGS}
    has_others = bool(others)  # which a padded pass hands on whole
    others &= without_blank_types(model, inputs).keys()
    idle = caller.idle if torch.is_grad_enabled() else None
    if isinstance(idle, Tensor):
        idle = Why.OTHER_ROWS() if len(idle) != shape[0] else _needs_every_row(model) or idle
    balances = routes and caller.balancing and isinstance(idle, Tensor) and (others or trains_routing(model))
    noise = None if noisy_embedding(model) is None else Why.NEFTUNE()
    unshared = noise or (Why.RECURRENT_DROPOUT() if has_recurrent_dropout(model) else None)
    shares = (caller.shares and (unshared or caller.shares)) or None
    pictured = IMAGE_INPUTS if takes_images and PIXELS in others else frozenset[str]()
    decoder = _packable(model, inputs, shape, others - BOUNDARIES - pictured) if "packing" in caller.features else None
    images = None
    if pictured and isinstance(decoder, Decoder):  # rows with one image share its dropout, as they do a prompt's
        found = images_of(model, decoder, inputs, merges=shares is True or not has_dropout(model.root))
        decoder, images = (found, None) if isinstance(found, Reason) else (decoder, found)
    return Limits(
        decoder=decoder,
        images=images,
        shares=shares if "shared-prompt" in caller.features else None,
        idle=idle,
        idle_layers=caller.balancing if balances else None,
        splits_rows=isinstance(idle, Tensor) and not (has_others or noise or routes) and keeps_rows_apart(model),
        may_skip=may_skip and not has_shards(model.root),
        routes=routes,
        has_boundaries="cu_seq_lens_q" in others,
    )


def _needs_every_row(model: Model) -> Reason | None:
    """With shards, the other ranks wait for this one at every layer, so it would gain nothing by skipping alone."""
    return Why.RANKS_IN_STEP() if has_shards(model.root) else pins_rows(model)


def _packable(model: Model, inputs: dict[str, Any], shape: torch.Size, others: set[str]) -> Decoder | Reason:
    if model.watched:
        return model.watched
    if others:
        return Why.OTHER_INPUTS(names=", ".join(sorted(others)))
    shapes = {name: tuple(getattr(inputs[name], "shape", ())) for name in PER_TOKEN if inputs.get(name) is not None}
    if shapes.get("input_ids") != shape or not {*shapes.values()} <= {shape, (1, shape[1])}:
        return Why.INPUT_SHAPES()
    if model.inner.config.output_hidden_states or model.inner.config.output_attentions:
        return Why.LAYER_OUTPUTS()
    decoder = decoder_of(model)
    return decoder if isinstance(decoder, Reason) else pins_rows(model) or decoder


def make_plan(batch: Batch, limits: Limits) -> Plan:
    if limits.idle_layers:
        whole = replace(limits, idle=limits.idle_layers, idle_layers=None)
        plan = make_plan(replace(batch, idle=np.zeros_like(batch.idle)), whole)
        return replace(plan, passes=[_sparing_the_head(each, batch) for each in plan.passes])
    packed = _packed(batch, limits, limits.decoder) if isinstance(limits.decoder, Decoder) else limits.decoder
    plan = packed if isinstance(packed, Plan) else _padded(batch, limits, packed)
    if not limits.may_skip:  # a batch with no target at all is idle too
        plan.passes[0] = replace(plan.passes[0], idle=False)
    if isinstance(limits.idle, Reason):
        plan.outcomes["skip-zero"] = limits.idle
    elif limits.idle is not None:
        plan.outcomes.setdefault("skip-zero", "forward only" if batch.idle.any() else Why.NO_IDLE_ROWS())
    return plan


def _sparing_the_head(each: Pass, batch: Batch) -> Pass:
    """The idle rows' scored tokens go last."""
    idle = batch.idle[each.destinations // batch.targets.shape[1]]
    order = np.argsort(idle, kind="stable")
    sources, targets, destinations = each.sources[order], each.targets[order], each.destinations[order]
    return replace(each, sources=sources, targets=targets, destinations=destinations, spared=int(idle.sum()))


def _packed(batch: Batch, limits: Limits, decoder: Decoder) -> Plan | Reason:
    packing = Packing(batch, limits, decoder)
    if reason := _ambiguity(packing, batch, limits, decoder):
        return reason
    passes, window = packing.passes(), decoder.narrowest_window
    if window and packing.scores_masked_positions and any(each.layout.longest_reach >= window for each in passes):
        return Why.EMPTY_WINDOW()
    plan = Plan(batch.targets.shape, batch.device, [*passes], decoder, images=limits.images)
    if isinstance(limits.shares, Reason):
        plan.outcomes["shared-prompt"] = limits.shares
    elif limits.shares:
        plan.outcomes["shared-prompt"] = "by token ids" if packing.shared else Why.NO_SHARED_PREFIX()
    return plan


def _ambiguity(packing: Packing, batch: Batch, limits: Limits, decoder: Decoder) -> Reason | None:
    """The batches whose meaning depends on the attention back end or the model."""
    if packing.scores_before_any_token:
        return Why.NO_CONTEXT()
    if limits.images and packing.has_restarts:
        return Why.IMAGE_LAYOUT()
    if packing.scores_masked_positions and (decoder.flash_backend or decoder.counted_positions):
        return Why.MASKED_TARGETS()
    if decoder.flash_backend and (packing.has_restarts or limits.has_boundaries):
        return Why.FLASH_PACKED()
    if decoder.flash_backend and decoder.narrowest_window and packing.has_holes:
        return Why.FLASH_HOLES()
    if packing.has_restarts and batch.attention_mask is None and not decoder.separates_packed:
        return Why.PACKED_LEAK()
    return _against_recurrence(packing, batch, limits, decoder) if decoder.recurrent else None


def _against_recurrence(packing: Packing, batch: Batch, limits: Limits, decoder: Decoder) -> Reason | None:
    if limits.has_boundaries or (packing.has_restarts and batch.attention_mask is None):
        return Why.RECURRENT_PACKED()
    if packing.scores_masked_positions:
        return Why.MASKED_TARGETS()
    if packing.has_holes or (decoder.feels_padding and packing.has_left_padding):
        return Why.RECURRENT_PADDING()
    return None


def _padded(batch: Batch, limits: Limits, unpacked: Reason | None) -> Plan:
    """Run the rows as they stand, the idle ones apart, and project only the positions that have a target."""
    outcomes: dict[str, Reason | str] = {"packing": unpacked} if unpacked else {}
    if limits.shares:
        outcomes["shared-prompt"] = Why.PADDED()
    idle, width, passes = batch.idle, batch.targets.shape[1], list[Pass]()
    if idle.any() and not idle.all() and not limits.splits_rows:
        idle, outcomes["skip-zero"] = np.zeros_like(idle), Why.UNSPLITTABLE()
    for is_idle in False, True:
        if len(rows := np.flatnonzero(idle == is_idle)):
            targets = batch.targets[rows].ravel()
            sources = np.flatnonzero(targets != IGNORED)
            destinations = rows[sources // width] * width + sources % width
            passes.append(PaddedPass(targets.size, is_idle, sources, targets[sources], destinations, rows))
    return Plan(batch.targets.shape, batch.device, passes, None, outcomes)
