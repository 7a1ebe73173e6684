"""What Trainer does between micro-batches, without leaving the GPU idle."""

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from patchkit.replacements.walking import all_modules


def start_training(model: nn.Module) -> None:
    """`model.train()`, unless that would certainly change nothing."""
    modules = all_modules(model)
    unusual = {kind for kind in {type(module) for module in modules} if kind.train is not nn.Module.train}
    if (
        any(not module.training or "train" in vars(module) for module in modules)
        or any(kind.train not in (PreTrainedModel.train, DistributedDataParallel.train) for kind in unusual)
        or any(getattr(module, "use_kernels", False) for module in modules if type(module) in unusual)
    ):
        model.train()


def finite_or(loss: Tensor, other: Tensor) -> Tensor:
    """Chosen on the device, so that the host goes on to the next micro-batch while this one's backward pass runs."""
    return torch.where(loss.isfinite(), loss, other)
