"""The seam, for GRPO and RLOO where they build full logits."""

from typing import Any

from torch import nn

from patchkit.replacements.planning.losses import reads_padding
from patchkit.replacements.planning.passes import IGNORED, next_tokens
from patchkit.replacements.scoring.seam import Request
from patchkit.replacements.scoring.stand_in import with_scored_logits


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
