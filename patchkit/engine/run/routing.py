"""Gather the router logits of a plan's passes, for a balancing loss."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from patchkit.engine import context
from patchkit.engine.model.balancing import Routing
from patchkit.engine.model.describe import Model
from patchkit.engine.plan.passes import Limits
from patchkit.engine.run.steps import Step
from patchkit.engine.swaps import Swap


class Routers:
    """The model's forward gets the padded batch's logits in the last pass, if its own `aux_loss` `is_read`."""

    def __init__(self, model: Model, limits: Limits, mask: Tensor | None, is_read: bool) -> None:
        self._model, self._limits, self._mask, self._is_read = model, limits, mask, is_read
        self.routing: Routing | None = None

    @contextlib.contextmanager
    def around(self, step: Step, inputs: dict[str, Any], is_last: bool) -> Iterator[dict[str, Any]]:
        """Yields the inputs for the forward, which keeps the padded batch's mask for that loss."""
        if not self._limits.routes:
            yield inputs
            return
        backbone = functools.partial(self._backbone, step, is_last)
        with context.around_call(self._model.inner.base_model, backbone, Swap.FORWARD):
            yield inputs if step.origins is None else inputs | {"attention_mask": self._mask}
        if is_last and self.routing and (watcher := context.current().on_routing):
            watcher(self.routing)

    def _backbone(self, step: Step, is_last: bool, call: context.Function, /, *args: Any, **kwargs: Any) -> Any:
        own = {} if step.origins is None else {"attention_mask": step.inputs["attention_mask"]}
        outputs = call(*args, **kwargs | own)
        if not (logits := isinstance(outputs, dict) and outputs.get("router_logits")):
            return outputs
        if isinstance(self._limits.idle, Tensor) and self._limits.idle_layers is None:  # they need no gradient
            logits = [each.detach() for each in logits]
        if self.routing:
            logits = [torch.cat(pair, -2) for pair in zip(self.routing.logits, logits, strict=True)]
        self.routing = Routing(logits, self._mask, step.origins)
        outputs["router_logits"] = self.routing.padded() if is_last and self._is_read else None
        return outputs
