"""The engine, for a reward model. It has no tokens to score, so only its backbone gains."""

from typing import Any

import torch
from torch import nn

from patchkit.engine.rewards import rewards
from patchkit.replacements.overrides import differentiates_twice
from patchkit.replacements.reasons import Reason, TrainerWhy
from patchkit.replacements.scoring.calls import caller_of, record_other_kernels
from patchkit.replacements.scoring.model_loss import returns_tuple


@torch.compiler.disable
def score_rewards(trainer: Any, model: nn.Module, inputs: dict[str, Any]) -> Any:
    """`model(**inputs)`."""
    caller, lacks = caller_of(trainer, model), any(inputs.get(name) is None for name in ("input_ids", "attention_mask"))
    obstacle = TrainerWhy.LABEL_SHAPES() if lacks else returns_tuple(model, inputs) or differentiates_twice(trainer)
    if isinstance(outputs := obstacle or rewards(model, inputs, caller), Reason):
        caller.record("packing", outputs)
        return model(**inputs)
    record_other_kernels(trainer, model)
    return outputs
