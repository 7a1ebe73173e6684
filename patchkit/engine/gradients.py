"""Whether autograd would do nothing with a parameter's gradient but add it to the one that is there."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from patchkit.engine.provenance.hooks import gradient_hooks


def has_gradient(tensor: Tensor) -> bool:
    return type(tensor) is nn.Parameter and tensor.requires_grad and type(tensor.grad) is Tensor


def only_adds(parameters: Sequence[Tensor]) -> bool:
    """Ask it inside a backward pass. DDP's hooks do not show, but they run even where no gradient is handed over."""
    is_plain = torch.autograd._is_checkpoint_valid() and not torch.is_grad_enabled()  # not `autograd.grad` or `inputs`
    return is_plain and all(map(has_gradient, parameters)) and not gradient_hooks(parameters)  # type: ignore[arg-type]


class Totals:
    """For one pass. A layer adds to its parameters' gradients itself, in one launch, where nothing could tell."""

    def __init__(self) -> None:
        self._parameters: list[Tensor] = []
        self._in_task = functools.lru_cache(1)(lambda _, parameters=self._parameters: only_adds(parameters))

    def expect(self, trained: Sequence[Tensor]) -> None:
        self._parameters += (each for each in trained if type(each) is nn.Parameter)

    def of(self, trained: Sequence[Tensor]) -> list[Tensor | None]:
        """For each, the tensor to add its gradient to, or None if autograd must get it."""
        is_free = self._in_task(torch._C._current_graph_task_id())
        return [each.grad if is_free and type(each) is nn.Parameter else None for each in trained]
