"""Run a model's own forward, through all its wrappers, with another function in the place of its head."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from patchkit.engine.overrides import Function, around_call, wrapped
from patchkit.replacements.models.eligibility import Parts


@contextlib.contextmanager
def intercepted(parts: Parts, head: Callable[[Tensor], tuple[Tensor, Any]], forward: Function) -> Iterator[None]:
    """`head` gives the model something for logits, and its own result. `forward` wraps the model's, inside DDP.

    Afterwards the model is exactly as it was, so `generate`, copies and checkpoints never meet patchkit. Meanwhile a
    hook in the backbone may call the head or the model for itself, and gets stock's.
    """
    depth = 0

    def outside_the_backbone(wrapper: Function) -> Function:
        return lambda stock, /, *args, **kwargs: stock(*args, **kwargs) if depth else wrapper(stock, *args, **kwargs)

    def body(call: Function, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        depth += 1
        try:
            outputs = call(*args, **kwargs)
        finally:
            depth -= 1
        # A MoE architecture with no experts fails in its own balancing loss, which TRL's heads never reach.
        if isinstance(outputs, dict) and outputs.get("router_logits") == ():
            outputs["router_logits"] = None
        return outputs

    with contextlib.ExitStack() as stack:
        # FSDP gathers a module's weights again when the gradient reaches what its forward returned, so that is both.
        stack.enter_context(wrapped(parts.head, "forward", outside_the_backbone(lambda _, hidden: head(hidden))))
        stack.enter_context(around_call(parts.head, outside_the_backbone(lambda call, hidden: call(hidden)[0])))
        stack.enter_context(wrapped(parts.root, "forward", outside_the_backbone(forward)))
        for module in {*parts.scope.bodies, parts.scope.decoder} - {parts.language_model}:
            stack.enter_context(around_call(module, body))
        yield
