"""The two wrappers that hold a whole model and only add collective calls: DDP, and DeepSpeed's engine."""

import contextlib
import sys
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

_ENGINES = "deepspeed.runtime.engine"


def inside_wrapper(model: Any) -> Any:
    """Subclasses are not seen through. DeepSpeed's are for pipelines and for its own generation."""
    engine = getattr(sys.modules.get(_ENGINES), "DeepSpeedEngine", None)
    engine = engine if hasattr(engine, "_forward_prologue") else None  # an older one has no hooks for `engines_of`
    return model.module if type(model) in (DistributedDataParallel, engine) else model


def engines_of(root: nn.Module) -> list[Any]:
    """The DeepSpeed engines that hold this model, oldest first. Their hooks run even when it is called directly."""
    hooks = [hook for hook in root._forward_pre_hooks.values() if getattr(hook, "__module__", None) == _ENGINES]
    held = [cell.cell_contents for hook in hooks for cell in getattr(hook, "__closure__", None) or ()]
    return [each for each in held if isinstance(each, sys.modules[_ENGINES].DeepSpeedEngine)]


def precision_inside(wrapper: Any) -> contextlib.AbstractContextManager[Any]:
    """For a call that goes round the wrapper. DeepSpeed's engine sets autocast for itself, on or off."""
    is_engine = inside_wrapper(wrapper) is not wrapper and type(wrapper) is not DistributedDataParallel
    return sys.modules[_ENGINES].autocast_if_enabled(wrapper) if is_engine else contextlib.nullcontext()
