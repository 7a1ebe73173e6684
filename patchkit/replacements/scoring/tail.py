"""Learn what a model's forward does to the output of its head, by watching it once.

Config fields are no guide: models name the same transform in five ways, and some never apply the one that they name.
So the head is made to return a ramp of known values, and a scale and a cap are read from the logits that come out.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from patchkit.replacements.models.eligibility import Parts
from patchkit.replacements.models.probing import HUGE, SMALL, ramp_logits, twin_of
from patchkit.replacements.models.stubs import stubs_for
from patchkit.replacements.outcomes import Decline

_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Tail:
    """logits = softcap * tanh(logit_scale * head(x) / softcap), or without the cap."""

    logit_scale: float
    softcap: float | None
    reads_backbone: bool  # x is the backbone's last hidden state for the model's own inputs, untouched

    def same_transform(self, logit_scale: float, softcap: float | None) -> bool:
        pairs = (self.logit_scale, logit_scale), (self.softcap or math.inf, softcap or math.inf)
        return all(math.isclose(ours, theirs, rel_tol=_TOLERANCE) for ours, theirs in pairs)


class _Watcher:
    def __init__(self, head: nn.Linear) -> None:
        self.head = head
        self.head_inputs: list[Tensor] = []
        self.backbone_output: Any = None

    def on_backbone(self, _module: nn.Module, _args: Any, output: Any) -> None:
        self.backbone_output = getattr(output, "last_hidden_state", self.backbone_output)
        if isinstance(output, dict) and output.get("router_logits") == ():  # as in `intercepted`
            output["router_logits"] = None

    def on_head(self, hidden: Tensor) -> Tensor:
        self.head_inputs.append(hidden)
        torch.set_grad_enabled(True)  # so that a trained parameter in the tail shows
        return ramp_logits(self.head)


def tail_of(parts: Parts, inputs: dict[str, Any], shape: torch.Size) -> Tail | Decline:
    """From one forward on `inputs`, which have that `shape`. A forward of the user's is watched on every call."""
    if parts.scope.has_vouched_forward:
        return _tail_of(parts, inputs, shape)
    return parts.description.once(tail_of, lambda: _tail_of(parts, inputs, shape), sees_hooks=parts.has_foreign_code)


def _tail_of(parts: Parts, inputs: dict[str, Any], shape: torch.Size) -> Tail | Decline:
    name, backbone, stubs = (
        type(parts.language_model).__name__,
        parts.language_model.base_model,
        stubs_for(parts, shape),
    )
    with twin_of(parts, stubs, training=parts.scope.has_vouched_forward) as (twin, twins), torch.no_grad():
        watcher = _Watcher(twin.head)
        vars(twin.head)["forward"] = watcher.on_head
        # OPT calls its decoder, and not the backbone around it.
        watched = [m for stub in stubs.values() for m in stub.modules()] or [
            twins[backbone],
            twins[parts.scope.decoder],
        ]
        for module in watched:
            module.register_forward_hook(watcher.on_backbone)
        try:
            logits = getattr(twin.root(**inputs), "logits", None)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            if not (watcher.head_inputs or stubs) or isinstance(error, torch.OutOfMemoryError):
                raise  # not the probe's doing
            need = "whole logits" if watcher.head_inputs else "more of its backbone than the hidden states"
            return Decline(f"{name}'s forward needs {need}: {error}")

    if [hidden.shape[:-1] for hidden in watcher.head_inputs] != [shape]:
        return Decline(f"{name}'s forward does not call its head once, on every position")
    if (transform := _fit(ramp_logits(twin.head), logits)) is None:
        return Decline(f"{name}'s forward does more to its logits than a constant scale and a tanh cap")
    hidden, states = watcher.head_inputs[0], watcher.backbone_output
    reads_backbone = states is not None and torch.equal(hidden, states.to(hidden.dtype))
    if stub := stubs.get(backbone):  # TRL's heads call that, and its hooks, with just the inputs
        given = {id(value) for value in inputs.values() if isinstance(value, Tensor)}
        is_called = stub.given is not None and set(map(id, stub.given)) == given
        reads_backbone &= is_called or not (
            parts.description.survey.entries[backbone].foreign or parts.scope.has_vouched_forward
        )
    return Tail(*transform, reads_backbone)


def _fit(given: Tensor, logits: object) -> tuple[float, float | None] | None:
    """The scale and cap that turn `given` into `logits`, if any do."""
    if not isinstance(logits, Tensor) or logits.shape != given.shape or logits.requires_grad:
        return None
    given = given.to(logits.device)
    small, huge = logits[0, :2, 0].tolist()
    scale = small / SMALL
    cap = abs(huge) if abs(huge) < abs(scale) * HUGE / 2 else None
    expected = given * scale if cap is None else cap * torch.tanh(given * scale / cap)
    return (scale, cap) if torch.allclose(logits, expected.to(logits.dtype), rtol=_TOLERANCE, atol=0) else None
