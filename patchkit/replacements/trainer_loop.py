"""What transformers does between micro-batches, without leaving the GPU idle."""

import operator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from patchkit.engine.provenance.description import description_of
from patchkit.engine.provenance.origins import is_foreign
from patchkit.engine.walk import having


def start_training(model: nn.Module) -> None:
    """`model.train()`, unless that would certainly change nothing. With LoRA it visits thousands of modules."""
    modules = [model, *description_of(model).modules]
    kinds: set[Any] = set(map(type, modules))
    known = nn.Module.train, PreTrainedModel.train, nn.parallel.DistributedDataParallel.train
    if (
        not all(map(operator.attrgetter("training"), modules))
        or any(kind.train not in known for kind in kinds)
        or any(map(is_foreign, known))
        or next(having(modules, "train", "_use_kernels"), None) is not None
    ):
        model.train()


def finite_or(loss: Tensor, other: Tensor) -> Tensor:
    """Chosen on the device, so that the host goes on to the next micro-batch while this one's backward pass runs."""
    return torch.where(loss.isfinite(), loss, other)
