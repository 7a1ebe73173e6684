"""Find out whether a run is in half precision, or see to it that it is not."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from patchkit.cli.verification.hooks import Wrapper, around
from patchkit.cli.verification.models import HALF, widen


class Precision:
    def __init__(self, force_float32: bool) -> None:
        self._forced = force_float32
        self._seen: set[torch.dtype] = set()

    @property
    def name(self) -> str:
        return next((str(dtype).removeprefix("torch.") for dtype in HALF if dtype in self._seen), "float32")

    def install(self) -> None:
        around(torch.autocast, "__enter__", self._autocast)
        if self._forced:
            nn.modules.module.register_module_forward_pre_hook(_before_forward)  # type: ignore[arg-type]

    def meet(self, models: Iterable[nn.Module]) -> None:
        """As training starts."""
        for model in models:
            self._seen.update(weight.dtype for weight in model.parameters())
            if self._forced:
                widen(model)
        if self._forced:
            torch.compiler.set_stance("force_eager")

    def _autocast(self, original: Wrapper, context: Any) -> Any:
        result = original(context)
        if self._forced:
            torch.set_autocast_enabled(context.device, False)
        elif torch.is_autocast_enabled(context.device):
            self._seen.add(torch.get_autocast_dtype(context.device))
        return result


def _before_forward(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A model may run before training does, as when DPO precomputes its reference's log-probs."""
    if isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())):
        widen(module)
    if (weight := next(module.parameters(recurse=False), None)) is None or weight.dtype != torch.float32:
        return None
    if type(module).__module__.startswith("vllm"):
        return None
    return tuple(x.float() if isinstance(x, torch.Tensor) and x.dtype in HALF else x for x in inputs)
