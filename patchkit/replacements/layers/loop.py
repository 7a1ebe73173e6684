"""What Trainer does between micro-batches, without leaving the GPU idle."""

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from patchkit.replacements.walking import all_modules, having


def start_training(model: nn.Module) -> None:
    """`model.train()`, unless that would certainly change nothing."""
    modules = all_modules(model)
    kinds: set[Any] = set(map(type, modules))
    known = nn.Module.train, PreTrainedModel.train, DistributedDataParallel.train
    if (
        not all(map(operator.attrgetter("training"), modules))
        or any(kind.train not in known for kind in kinds)
        or next(having(modules, "train", "_use_kernels"), None) is not None
    ):
        model.train()


def finite_or(loss: Tensor, other: Tensor) -> Tensor:
    """Chosen on the device, so that the host goes on to the next micro-batch while this one's backward pass runs."""
    return torch.where(loss.isfinite(), loss, other)
