"""Plan a pass that gives every position of a batch the state that stock gives it, its padding included."""

import functools
from dataclasses import replace

import numpy as np
import torch

from patchkit.engine.model.decoder import Decoder
from patchkit.engine.model.describe import Model
from patchkit.engine.plan.packing import positions_of
from patchkit.engine.plan.passes import Batch, Limits, PackedPass, Plan
from patchkit.engine.plan.planner import make_plan
from patchkit.engine.reasons import Reason, Why
from patchkit.engine.request import IGNORED
from patchkit.kernels.attention.padding import Padding
from patchkit.kernels.backend import autocast_dtype


def plan_everywhere(model: Model, batch: Batch, limits: Limits) -> Plan | Reason:
    """One pass, whose `sources` are the token at each position. The real tokens come first, packed as ever."""
    decoder, ids = limits.decoder, batch.input_ids
    assert isinstance(decoder, Decoder) and ids is not None
    masked = np.zeros(ids.shape, bool) if batch.attention_mask is None else batch.attention_mask == 0
    limits = Limits(decoder=decoder, may_skip=False, has_boundaries=limits.has_boundaries)
    plan = make_plan(replace(batch, targets=np.where(masked, IGNORED, 0)), limits)
    if not isinstance(real := plan.passes[0], PackedPass):
        reason = plan.outcomes["packing"]
        assert isinstance(reason, Reason)
        return reason
    if not masked.any():
        return plan
    if decoder.recurrent:
        return Why.RECURRENT_PADDING()
    if decoder.counted_positions and batch.position_ids is None:
        return Why.PADDING_POSITIONS(model=model.name)

    sources, places = np.empty(ids.shape, np.int64), np.flatnonzero(masked)
    sources[~masked], sources[masked] = real.sources, real.tokens + np.arange(len(places))
    # Flash attention takes the padding out, and puts zeros in its place.
    keys = [row[:0] if decoder.flash_backend else row[~hidden] for row, hidden in zip(sources, masked, strict=True)]
    padding = Padding(real.layout, keys, [*map(np.flatnonzero, masked)])
    if sum(map(len, padding.sees(decoder.narrowest_window))) < len(places) and not _gives_zeros(model, decoder):
        return Why.BLIND_PADDING(backend=model.config._attn_implementation)
    places = np.append(real.places, places)
    plan.passes[0] = replace(
        real,
        tokens=len(places),
        sources=sources.ravel(),
        targets=np.zeros(ids.size, np.int64),
        destinations=np.arange(ids.size),
        input_ids=ids.take(places),
        position_ids=positions_of(batch, decoder).take(places),
        places=places,
        padding=padding,
    )
    return plan


def _gives_zeros(model: Model, decoder: Decoder) -> bool:
    """Whether stock's attention does, for a query that sees no key. Eager attention spreads it over the whole row."""
    config, cuda = model.config, torch.backends.cuda
    if config._attn_implementation != "sdpa":
        return config._attn_implementation != "eager"
    dtype = autocast_dtype(model.device.type) or model.inner.dtype
    kernels = cuda.cudnn_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.flash_sdp_enabled()
    return all(_sdpa_gives_zeros(model.device, dtype, n, torch.is_grad_enabled(), kernels) for n in decoder.head_sizes)


@functools.cache
def _sdpa_gives_zeros(device: torch.device, dtype: torch.dtype, size: int, trains: bool, _kernels: object) -> bool:
    """It depends on the kernel that torch picks, and on torch's release."""
    ones = torch.ones(2, 2, 64, size, dtype=dtype, device=device, requires_grad=trains)
    visible = torch.ones(2, 1, 64, 64, dtype=torch.bool, device=device).tril()
    visible[..., 0] = False
    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
        return not torch.nn.functional.scaled_dot_product_attention(ones, ones, ones, visible)[:, :, 0].any()
