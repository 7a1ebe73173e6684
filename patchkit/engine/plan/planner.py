"""Pick the savings that are exact for this batch, and say why the others are not made. It looks at no model."""

from dataclasses import replace

import numpy as np

from patchkit.engine.model.decoder import Decoder
from patchkit.engine.plan.packing import Packing
from patchkit.engine.plan.passes import Batch, Limits, PaddedPass, Pass, Plan
from patchkit.engine.reasons import Reason, Why
from patchkit.engine.request import IGNORED


def make_plan(batch: Batch, limits: Limits) -> Plan:
    packed = _packed(batch, limits, limits.decoder) if isinstance(limits.decoder, Decoder) else limits.decoder
    plan = packed if isinstance(packed, Plan) else _padded(batch, limits, packed)
    if not limits.may_skip:  # a batch with no target at all is idle too
        plan.passes[0] = replace(plan.passes[0], idle=False)
    if isinstance(limits.idle, Reason):
        plan.outcomes["skip-zero"] = limits.idle
    elif limits.idle is not None:
        plan.outcomes.setdefault("skip-zero", "forward only" if batch.idle.any() else Why.NO_IDLE_ROWS())
    return plan


def _packed(batch: Batch, limits: Limits, decoder: Decoder) -> Plan | Reason:
    packing = Packing(batch, limits, decoder)
    if reason := _ambiguity(packing, batch, limits, decoder):
        return reason
    passes, window = packing.passes(), decoder.narrowest_window
    if window and packing.scores_masked_positions and any(each.layout.longest_reach >= window for each in passes):
        return Why.EMPTY_WINDOW()
    plan = Plan(batch.targets.shape, batch.device, [*passes], decoder)
    if isinstance(limits.shares, Reason):
        plan.outcomes["shared-prompt"] = limits.shares
    elif limits.shares:
        plan.outcomes["shared-prompt"] = "by token ids" if packing.shared else Why.NO_SHARED_PREFIX()
    return plan


def _ambiguity(packing: Packing, batch: Batch, limits: Limits, decoder: Decoder) -> Reason | None:
    """The batches whose meaning depends on the attention back end or the model."""
    if packing.scores_before_any_token:
        return Why.NO_CONTEXT()
    if packing.scores_masked_positions and (decoder.flash_backend or decoder.counted_positions):
        return Why.MASKED_TARGETS()
    if decoder.flash_backend and (packing.has_restarts or limits.has_boundaries):
        return Why.FLASH_PACKED()
    if decoder.flash_backend and decoder.narrowest_window and packing.has_holes:
        return Why.FLASH_HOLES()
    if packing.has_restarts and batch.attention_mask is None and not decoder.separates_packed:
        return Why.PACKED_LEAK()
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
