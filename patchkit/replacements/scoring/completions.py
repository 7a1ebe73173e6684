"""The engine, for GRPO and RLOO where they build full logits."""

from typing import Any

from torch import nn

from patchkit.engine.request import IGNORED, Request, next_tokens
from patchkit.replacements.groups.losses import reads_padding
from patchkit.replacements.scoring.lazy_logits import with_scored_logits


def score_completions(trainer: Any, model: nn.Module, inputs: dict[str, Any], length: int, entropy: bool) -> Any:
    """`model(**inputs)`, for the last `length` tokens of each row, at the trainer's temperature."""
    ids = inputs["input_ids"]
    labels = ids.clone() if reads_padding(trainer) else ids.masked_fill(inputs["attention_mask"] == 0, IGNORED)
    labels[:, :-length] = IGNORED
    request = Request(
        inputs,
        next_tokens(labels),
        ("entropy",) if entropy else (),
        temperature=trainer.temperature,
        entropy_in_loss=getattr(trainer, "_entropy_bonus_enabled", False),
    )
    return with_scored_logits(trainer, model, request)
