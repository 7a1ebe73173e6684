"""Learn what a model's forward does to the output of its head, by watching it once.

Config fields are no guide: models name the same transform in five ways, and some never apply the one that they name.
So the head is made to return a ramp of known values, and a scale and a cap are read from the logits that come out.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from patchkit.engine.model.describe import LanguageModel
from patchkit.engine.model.probe import HUGE, SMALL, attempt, ramp_logits, stubs_for, twin_of
from patchkit.engine.reasons import Reason, Why

_TOLERANCE = 1e-5


@dataclass(frozen=True)
class LogitTransform:
    """logits = softcap * tanh(scale * head(x) / softcap), or without the cap."""

    scale: float
    softcap: float | None
    reads_backbone: bool  # x is the backbone's last hidden state for the model's own inputs, untouched

    def equals(self, scale: float, softcap: float | None) -> bool:
        pairs = (self.scale, scale), (self.softcap or math.inf, softcap or math.inf)
        return all(math.isclose(ours, theirs, rel_tol=_TOLERANCE) for ours, theirs in pairs)


class _Watcher:
    def __init__(self, head: nn.Module) -> None:
        self.head = head
        self.head_inputs: list[Tensor] = []
        self.backbone_output: Any = None

    def on_backbone(self, _module: nn.Module, _args: Any, output: Any) -> None:
        self.backbone_output = getattr(output, "last_hidden_state", self.backbone_output)
        if isinstance(output, dict) and output.get("router_logits") == ():  # as in a real pass
            output["router_logits"] = None

    def on_head(self, hidden: Tensor) -> Tensor:
        self.head_inputs.append(hidden)
        torch.set_grad_enabled(True)  # so that a trained parameter after the head shows
        return ramp_logits(self.head)


def transform_of(model: LanguageModel, inputs: dict[str, Any], shape: torch.Size) -> LogitTransform | Reason:
    """From one forward on `inputs`, which have that `shape`. A forward of the user's is watched on every call."""
    if model.scope.has_vouched_forward:
        return _transform_of(model, inputs, shape)
    return model.description.once(
        transform_of, lambda: _transform_of(model, inputs, shape), sees_hooks=model.has_foreign_code
    )


def _transform_of(model: LanguageModel, inputs: dict[str, Any], shape: torch.Size) -> LogitTransform | Reason:
    backbone, stubs = model.inner.base_model, stubs_for(model, shape)
    with twin_of(model, stubs, training=model.scope.has_vouched_forward) as (twin, twins), torch.no_grad():
        watcher = _Watcher(twin.head)
        vars(twin.head)["forward"] = watcher.on_head
        # OPT calls its decoder, and not the backbone around it.
        stubbed = [module for stub in stubs.values() for module in stub.modules()]
        for module in stubbed or (twins[backbone], twins[model.scope.decoder]):
            module.register_forward_hook(watcher.on_backbone)
        logits = attempt(lambda: getattr(twin.root(**inputs), "logits", None))
    if isinstance(logits, Exception):
        if not (watcher.head_inputs or stubs):
            raise logits  # not the probe's doing
        return Why.PROBE_FAILED(model=model.name, what="logits", error=logits)
    if [hidden.shape[:-1] for hidden in watcher.head_inputs] != [shape]:
        return Why.HEAD_CALLS(model=model.name)
    if (transform := _fit(ramp_logits(twin.head), logits)) is None:
        return Why.LOGIT_TRANSFORM(model=model.name)
    hidden, states = watcher.head_inputs[0], watcher.backbone_output
    reads_backbone = states is not None and torch.equal(hidden, states.to(hidden.dtype))
    if stub := stubs.get(backbone):  # a trainer's own head calls that, and its hooks, with just the inputs
        given = {id(value) for value in inputs.values() if isinstance(value, Tensor)}
        is_called = stub.given is not None and set(map(id, stub.given)) == given
        reads_backbone &= is_called or not (
            model.description.survey.entries[backbone].foreign or model.scope.has_vouched_forward
        )
    return LogitTransform(*transform, reads_backbone)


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
