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
from patchkit.replacements.models.probing import HUGE, SMALL, leaving_no_trace, once_per_model, ramp_logits
from patchkit.replacements.outcomes import Decline
from patchkit.replacements.scoring.interception import intercepted

_TOLERANCE = 1e-5


@dataclass(frozen=True)
class Tail:
    """logits = softcap * tanh(logit_scale * head(x) / softcap), or without the cap."""

    logit_scale: float
    softcap: float | None
    reads_backbone: bool  # x is the backbone's last hidden state, untouched

    def same_transform(self, logit_scale: float, softcap: float | None) -> bool:
        pairs = (self.logit_scale, logit_scale), (self.softcap or math.inf, softcap or math.inf)
        return all(math.isclose(ours, theirs, rel_tol=_TOLERANCE) for ours, theirs in pairs)


class _Watcher:
    def __init__(self, head: nn.Linear) -> None:
        self.head = head
        self.head_inputs: list[Tensor] = []
        self.backbone_output: Any = None
        self.logits: Any = None

    def on_backbone(self, _module: nn.Module, _args: Any, output: Any) -> None:
        self.backbone_output = getattr(output, "last_hidden_state", self.backbone_output)

    def on_head(self, hidden: Tensor) -> Tensor:
        self.head_inputs.append(hidden)
        torch.set_grad_enabled(True)  # until `on_output`, so that a trained parameter in the tail shows
        return ramp_logits(self.head)

    def on_output(self, output: Any) -> None:
        torch.set_grad_enabled(False)
        self.logits = getattr(output, "logits", None)


@once_per_model
def tail_of(parts: Parts, inputs: dict[str, Any], shape: torch.Size) -> Tail | Decline:
    """Run one forward on `inputs`, which have that `shape`. It goes round DDP, since one rank may probe alone."""
    watcher, name = _Watcher(parts.head), type(parts.language_model).__name__
    backbone = parts.language_model.base_model
    decoder = parts.language_model.get_decoder()  # OPT calls this, and not the backbone around it
    try:
        with (
            leaving_no_trace(parts.root),
            torch.no_grad(),
            intercepted(parts, watcher.on_head, watcher.on_output),
            backbone.register_forward_hook(watcher.on_backbone),
            decoder.register_forward_hook(watcher.on_backbone),
        ):
            parts.root(**inputs)
    except (RuntimeError, IndexError, ValueError) as error:
        if not watcher.head_inputs or isinstance(error, torch.OutOfMemoryError):
            raise  # not the stand-in's doing
        return Decline(f"{name}'s forward needs whole logits: {error}")

    if [hidden.shape[:-1] for hidden in watcher.head_inputs] != [shape]:
        return Decline(f"{name}'s forward does not call its head once, on every position")
    if (transform := _fit(ramp_logits(parts.head), watcher.logits)) is None:
        return Decline(f"{name}'s forward does more to its logits than a constant scale and a tanh cap")
    hidden, states = watcher.head_inputs[0], watcher.backbone_output
    return Tail(*transform, states is not None and torch.equal(hidden, states.to(hidden.dtype)))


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
