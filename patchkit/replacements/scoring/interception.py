"""Run a model's own forward, through all its wrappers, with another function in the place of its head."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from patchkit.replacements.models.eligibility import Parts
from patchkit.replacements.overriding import overridden


@contextlib.contextmanager
def intercepted(parts: Parts, head: Callable[[Tensor], Tensor], on_output: Callable[[Any], None]) -> Iterator[None]:
    """`on_output` may edit the model's output before DDP, which looks there for the parameters in use, sees it.

    The model is left exactly as it was, so `generate`, copies and checkpoints never meet patchkit.
    """
    with (
        overridden(parts.head, "forward", head),
        parts.root.register_forward_hook(lambda _module, _args, output: on_output(output), prepend=True),
        parts.language_model.base_model.register_forward_hook(_without_empty_routing),
    ):
        yield


def _without_empty_routing(_module: nn.Module, _args: Any, outputs: Any) -> None:
    """A MoE architecture with no experts fails in its own balancing loss, which TRL's heads never reach."""
    if isinstance(outputs, dict) and outputs.get("router_logits") == ():
        outputs["router_logits"] = None
