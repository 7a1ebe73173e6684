"""What transformers does between micro-batches, without leaving the GPU idle.

Each walk over the model gives stock's result. A model that has its own way to make one keeps it.
"""

import operator
from collections.abc import Iterable
from itertools import compress, repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from patchkit.engine.description import all_modules, description_of, parameters_in
from patchkit.engine.origins import is_foreign
from patchkit.engine.walk import having, walk

_WALKS = ("modules", "named_modules", "parameters", "named_parameters", "zero_grad")


def _walks_plainly(model: nn.Module) -> bool:
    own = [getattr(getattr(model, name), "__func__", None) for name in _WALKS]
    return own == [getattr(nn.Module, name) for name in _WALKS] and not any(map(is_foreign, own))


def start_training(model: nn.Module) -> None:
    """`model.train()`, unless that would certainly change nothing."""
    modules = all_modules(model)
    kinds: set[Any] = set(map(type, modules))
    known = nn.Module.train, PreTrainedModel.train, DistributedDataParallel.train
    if (
        not all(map(operator.attrgetter("training"), modules))
        or any(kind.train not in known for kind in kinds)
        or any(map(is_foreign, known))
        or next(having(modules, "train", "_use_kernels"), None) is not None
    ):
        model.train()


def modules_of(model: nn.Module) -> Iterable[nn.Module]:
    return walk(model) if _walks_plainly(model) else model.modules()


def modules_that_may_have(model: nn.Module, name: str) -> Iterable[nn.Module]:
    """`model.modules()`, less those that lack this attribute for certain. `hasattr` is slow to say no."""
    modules = list(modules_of(model))
    kinds: list[Any] = list(map(type, modules))
    unsure = {kind for kind in set(kinds) if hasattr(kind, name) or kind.__getattr__ is not nn.Module.__getattr__}
    own = map(dict.__contains__, map(vars, modules), repeat(name))
    return compress(modules, map(operator.or_, own, map(unsure.__contains__, kinds)))


def parameters_of(model: nn.Module) -> Iterable[nn.Parameter]:
    return parameters_in(all_modules(model)) if _walks_plainly(model) else model.parameters()


def drop_gradients(model: nn.Module) -> None:
    """`model.zero_grad()`."""
    if not _walks_plainly(model):
        model.zero_grad()
        return
    for parameter in parameters_in(all_modules(model)):
        if parameter.grad is not None:
            parameter.grad = None


def size_without_embeddings(model: Any) -> int:
    """`model.num_parameters(exclude_embeddings=True)`, counted again only if a parameter has changed."""
    count = getattr(model.num_parameters, "__func__", None)
    if count is not PreTrainedModel.num_parameters or is_foreign(count):
        return model.num_parameters(exclude_embeddings=True)
    basis = [(id(parameter), parameter.numel()) for parameter in parameters_of(model)]
    last = description_of(model).once(size_without_embeddings, dict[str, Any])
    if last.get("basis") != basis:
        last.update(basis=basis, count=model.num_parameters(exclude_embeddings=True))
    return last["count"]


def finite_or(loss: Tensor, other: Tensor) -> Tensor:
    """Chosen on the device, so that the host goes on to the next micro-batch while this one's backward pass runs."""
    return torch.where(loss.isfinite(), loss, other)
