"""Pick the savings that are switched on and exact for this call, and say why the others are not made."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from patchkit.kernels.backend import autocast_dtype, backend_for
from patchkit.replacements import ACTIVE
from patchkit.replacements.models.eligibility import Body
from patchkit.replacements.outcomes import Decline
from patchkit.replacements.planning.decoder import Decoder, decoder_of, keeps_rows_apart
from patchkit.replacements.planning.losses import couples_rows, has_advantages, unknown_loss
from patchkit.replacements.planning.noise import has_dropout, pins_rows
from patchkit.replacements.planning.packing import Options, Packing
from patchkit.replacements.planning.passes import PER_TOKEN, Batch, Pass, padded_passes
from patchkit.replacements.planning.zero_rows import IDLE_ROWS
from patchkit.replacements.rules import SFT

if TYPE_CHECKING:
    from patchkit.replacements.layers.substitution import LeanLayers

_SETTINGS = ("use_cache", "output_router_logits", "return_dict")
# What TRL's packing adds for flash attention and recurrent layers. The other back ends go by the positions.
_BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


@dataclass
class Plan:
    passes: list[Pass] = field(default_factory=list)
    decoder: Decoder | None = None  # if the passes are packed
    lean: "LeanLayers | None" = None  # if they are, and Triton can run the layers
    outcomes: dict[str, Decline | str] = field(default_factory=dict)  # by feature: why not, or else what it does


def make_plan(trainer: Any, parts: Body, inputs: dict[str, Any], targets: Tensor) -> Plan:
    """Waits for the device once."""
    plan = Plan()
    decoder = _packable(trainer, parts, inputs, targets) if "packing" in ACTIVE else None
    idle = _idle_rows(trainer, parts, inputs, len(targets)) if torch.is_grad_enabled() else None
    read = inputs if isinstance(decoder, Decoder) else {}
    lean = _lean_layers(trainer, parts, decoder, targets.device) if isinstance(decoder, Decoder) else None
    batch = Batch.read(read, targets, idle if isinstance(idle, Tensor) else None, parts.vocabulary)

    if isinstance(decoder, Decoder):
        _pack(plan, trainer, parts, decoder, batch, inputs)
        plan.lean = lean if plan.passes else None
    elif decoder is not None:
        plan.outcomes["packing"] = decoder
    if not plan.passes:
        mixed = batch.idle.any() and not batch.idle.all()
        if mixed and (_other_inputs(inputs, ()) or not keeps_rows_apart(parts, trainer)):
            idle = Decline("this micro-batch cannot be split by row, and only some rows are at 0", expected=True)
            batch = replace(batch, idle=np.zeros_like(batch.idle))
        plan.passes = padded_passes(batch, inputs)
        if "shared-prompt" in ACTIVE and _has_groups(trainer):
            plan.outcomes["shared-prompt"] = Decline("the rows stay padded", expected=True)
    if isinstance(idle, Decline):
        plan.outcomes["skip-zero"] = idle
    elif idle is not None:
        nothing = Decline("no row has an advantage of 0", expected=True)
        plan.outcomes["skip-zero"] = "forward only" if batch.idle.any() else nothing
    return plan


def _lean_layers(trainer: Any, parts: Body, decoder: Decoder, device: torch.device) -> "LeanLayers | None":
    if "layers" not in ACTIVE or backend_for(device.type) != "triton":
        return None
    from patchkit.replacements.layers.substitution import LeanLayers  # needs Triton

    wrapped = getattr(getattr(trainer, "accelerator", None), "native_amp", False)  # autocast begins inside the model
    autocasts = wrapped or autocast_dtype(device.type) is not None
    lean = LeanLayers(parts, decoder, device, autocasts)
    lean.read_ahead()
    return lean


def _idle_rows(trainer: Any, parts: Body, inputs: dict[str, Any], rows: int) -> Tensor | Decline | None:
    idle = IDLE_ROWS.get()
    if idle is None and "skip-zero" in ACTIVE and has_advantages(trainer):
        return unknown_loss(trainer)  # one that never came by `score_policy`
    if isinstance(idle, Tensor) and (len(idle) != rows or _routes(parts, inputs)):
        return Decline("the model is not asked for just these rows' log-probs")
    return (pins_rows(parts) or idle) if isinstance(idle, Tensor) else idle


def _routes(parts: Body, inputs: dict[str, Any]) -> bool:
    """Whether the model will return its router logits, for a balancing loss."""
    asked, config = inputs.get("output_router_logits"), parts.language_model.config.get_text_config()
    return bool(getattr(config, "output_router_logits", False) if asked is None else asked)


def _other_inputs(inputs: dict[str, Any], allowed: tuple[str, ...]) -> list[str]:
    given = {name for name, value in inputs.items() if value is not None and value is not False}
    return sorted(given - {*PER_TOKEN, *_SETTINGS, *allowed})


def _has_groups(trainer: Any) -> bool:
    return not any(cls.__module__ == SFT for cls in type(trainer).__mro__)


def _packable(trainer: Any, parts: Body, inputs: dict[str, Any], targets: Tensor) -> Decoder | Decline:
    model = parts.language_model
    if parts.watched:
        return parts.watched
    if others := _other_inputs(inputs, _BOUNDARIES):
        return Decline(f"the batch has {', '.join(others)}")
    shapes = {name: tuple(inputs[name].shape) for name in PER_TOKEN if inputs.get(name) is not None}
    if shapes.get("input_ids") != targets.shape or not {*shapes.values()} <= {targets.shape, (1, targets.shape[1])}:
        return Decline("the batch's ids, mask and positions are not one number for each target")
    if model.config.output_hidden_states or model.config.output_attentions:
        return Decline("the model is set to return its layers' outputs", expected=True)
    decoder = decoder_of(parts, trainer)
    return decoder if isinstance(decoder, Decline) else pins_rows(parts) or decoder


def _pack(plan: Plan, trainer: Any, parts: Body, decoder: Decoder, batch: Batch, inputs: dict[str, Any]) -> None:
    """Fill in the plan's passes, unless this batch cannot be packed."""
    wanted = "shared-prompt" in ACTIVE and _has_groups(trainer)
    unshared = _shares_noise(trainer, parts.root) if wanted else None
    share = wanted and unshared is None
    options = Options(
        share=share,
        counted_positions=decoder.counted_positions,
        mark_last_position=decoder.length_dependent,
        every_token=_routes(parts, inputs),
    )
    packing = Packing(batch, options)
    obstacle = _ambiguity(packing, decoder, batch, inputs)
    passes = [] if obstacle else packing.passes({name: inputs[name] for name in _SETTINGS if name in inputs})
    window = decoder.narrowest_window
    if (
        window
        and packing.scores_masked_positions
        and any(p.layout and p.layout.longest_reach >= window for p in passes)
    ):
        obstacle = Decline("the loss reads a masked position that has no token in its window")
    if obstacle:
        plan.outcomes["packing"] = obstacle
    else:
        plan.passes, plan.decoder = passes, decoder
        if wanted:
            nothing = Decline("no two rows begin alike", expected=True)
            plan.outcomes["shared-prompt"] = unshared or ("by token ids" if packing.shared else nothing)


def _ambiguity(packing: Packing, decoder: Decoder, batch: Batch, inputs: dict[str, Any]) -> Decline | None:
    """The batches whose meaning depends on the attention back end or the model."""
    if packing.scores_before_any_token:
        return Decline("the loss reads a position that no token precedes")
    if packing.scores_masked_positions and (decoder.flash_backend or decoder.counted_positions):
        return Decline("the loss reads masked positions")
    if decoder.flash_backend and (packing.has_restarts or inputs.get("cu_seq_lens_q") is not None):
        return Decline("the batch is already packed for flash attention", expected=True)
    if decoder.flash_backend and decoder.narrowest_window and packing.has_holes:
        return Decline("flash attention's window skips the holes in a mask")
    if packing.has_restarts and batch.attention_mask is None and not decoder.separates_packed:
        return Decline("this model lets the sequences of a packed row attend to each other")
    return None


def _shares_noise(trainer: Any, model: nn.Module) -> Decline | None:
    """Rows that share a prompt share its dropout. That keeps the expected gradient only if the loss adds up rows."""
    if model.training and couples_rows(trainer) and has_dropout(model):
        return Decline("dropout is on, and the loss may not be a sum over rows", expected=True)
    return None
