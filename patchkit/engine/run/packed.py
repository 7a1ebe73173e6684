"""Make a model's layers run on packed tokens, for one pass."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from patchkit.engine import context
from patchkit.engine.attention import Switches
from patchkit.engine.model.describe import Model
from patchkit.engine.request import Caller
from patchkit.engine.run.steps import Step
from patchkit.engine.swaps import Swap
from patchkit.kernels.backend import backend_for


@contextlib.contextmanager
def packed(model: Model, step: Step, caller: Caller, mask: Tensor | None = None) -> Iterator[dict[str, Any]]:
    """Yields the inputs to call the model with. `mask` is the padded batch's. A padded step changes nothing."""
    if (tokens := step.tokens) is None:
        yield step.inputs
        return
    switches = model.description.once(Switches, lambda: Switches.of(model.scope.decoder, Swap.ATTENTION))
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, tokens, "is_running", False)
        stack.enter_context(switches.redirected(tokens.attend))
        if "layers" in caller.features and backend_for(model.device.type) == "triton":
            from patchkit.engine.layers.fusion import Fusion  # needs Triton

            stack.enter_context(Fusion(model, tokens, caller).swapped_into(switches.layers))
        if step.origins is None:
            yield step.inputs
        else:
            stack.enter_context(context.around_call(model.inner.base_model, _routing_as_padded(step), Swap.FORWARD))
            yield step.inputs | {"attention_mask": mask}
    caller.record("packing", f"{tokens.backend} attention")


def _routing_as_padded(step: Step) -> context.Function:
    """Give a balancing loss the router logits of the padded batch, in which a shared token counts once for each row.

    The model's forward keeps the padded batch's mask for that loss, so the backbone gets its own here.
    """

    def backbone(call: context.Function, /, *args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **kwargs | {"attention_mask": step.inputs["attention_mask"]})
        if routing := outputs.get("router_logits"):
            outputs["router_logits"] = tuple(logits.flatten(0, -2)[step.origins] for logits in routing)
        return outputs

    return backbone
