"""Autograd inside autograd: a graph within a forward pass, and backward passes under `create_graph=True`.

Torch's `once_differentiable` will not do: `torch.autograd.grad` never reaches its error, and leaves the terms out.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

Gradients = tuple[Tensor | None, ...]


def by_formula(formula: Callable[..., Any], inputs: Sequence[Tensor | None], grads: Sequence[Tensor]) -> Gradients:
    """The gradients of `formula(*inputs)`, which torch can differentiate again."""
    apart = [None if x is None else x.view_as(x) for x in inputs]  # two of them may be one tensor
    trained = [x for x in apart if x is not None and x.requires_grad]
    found = iter(torch.autograd.grad(formula(*apart), trained, grads, create_graph=True))
    return tuple(next(found) if x is not None and x.requires_grad else None for x in apart)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, gradient: Tensor, *_sources: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(_ctx: Any, *_: Tensor) -> None:
        raise RuntimeError(
            "patchkit's head and losses have no second derivative. In a trainer, call patch_all(skip='head')."
        )


def first_order_only(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """Makes it an error to differentiate the results of `backward`."""

    @functools.wraps(backward)
    def guarded(ctx: Any, *grads: Tensor | None) -> Gradients:
        if not torch.is_grad_enabled():
            return backward(ctx, *grads)
        with torch.no_grad():
            found = backward(ctx, *grads)
        sources = [x for x in (*grads, *ctx.saved_tensors) if x is not None and x.requires_grad]
        return tuple(None if gradient is None else _Refusal.apply(gradient, *sources) for gradient in found)

    return guarded


@contextlib.contextmanager
def own_graph() -> Iterator[None]:
    """Autograd inside a forward pass, unseen by the hooks that a caller has for checkpointing or offloading."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        yield
