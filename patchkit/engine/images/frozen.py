"""Checkpointing asks for the gradient of the patches' embeddings, and so for a frozen tower's backward pass."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from patchkit.engine.context import Function, around_call
from patchkit.engine.images.batch import backbone_of
from patchkit.engine.model.describe import Model
from patchkit.engine.model.reentrant import is_reentrant
from patchkit.engine.model.zero import has_shards
from patchkit.engine.provenance.description import parameters_in
from patchkit.engine.swaps import Swap
from patchkit.engine.walk import having, walk


@contextlib.contextmanager
def sparing_frozen_parts(model: Model) -> Iterator[None]:
    """Around the encoder: its graph begins at its first trained weight."""
    may_spare = torch.is_grad_enabled() and not (model.has_foreign_code or has_shards(model.root))
    with contextlib.ExitStack() as stack:
        for part in backbone_of(model).children() if may_spare else ():
            if not (modules := walk(part, but={model.scope.decoder})):
                continue
            if not any(each.requires_grad for each in parameters_in(modules)):
                stack.enter_context(around_call(part, _as_its_inputs_need, Swap.IMAGES))
            # A reentrant checkpoint trains nothing unless its input asks for a gradient.
            elif not any(map(is_reentrant, having(modules, "gradient_checkpointing"))):
                for module in (each for each in modules if each._forward_hooks):
                    stack.enter_context(around_call(module, _without_a_made_up_leaf, Swap.IMAGES))
        yield


def _as_its_inputs_need(call: Function, /, *args: Any, **kwargs: Any) -> Any:
    with torch.set_grad_enabled(any(isinstance(x, Tensor) and x.requires_grad for x in tree_leaves((args, kwargs)))):
        return call(*args, **kwargs)


def _without_a_made_up_leaf(call: Function, /, *args: Any, **kwargs: Any) -> Any:
    out = call(*args, **kwargs)
    return out.detach() if type(out) is Tensor and out.is_leaf else out
