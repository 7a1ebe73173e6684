"""The seam, for the trainers that hand logits and labels to `get_batch_logps`: ORPO, CPO, and KTO up to TRL 1.5."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from patchkit.replacements.outcomes import LOGITS_WANTED, Decline
from patchkit.replacements.planning.passes import IGNORED, next_tokens
from patchkit.replacements.provenance import is_trls_own
from patchkit.replacements.rules import CPO, KTO, ORPO
from patchkit.replacements.scoring.seam import Request, declined
from patchkit.replacements.scoring.stand_in import with_scored_logits

# Set while the trainer's own loss calls the method that returns logits. Any other caller gets real ones back.
_FOR_THE_LOSS: ContextVar[bool] = ContextVar("for_the_loss", default=False)


def _overridden(trainer: Any, method: str) -> Decline | None:
    is_own = is_trls_own(trainer, method, *ORPO, *CPO, *KTO)
    return None if is_own else Decline(f"{method} is overridden, and may read the logits")


def forward_for_loss(trainer: Any, method: str, model: nn.Module, batch: dict[str, Any]) -> Any:
    """That method of the trainer, for a caller that takes only the mean or the sum of the logits."""
    if decline := _overridden(trainer, method):
        declined(trainer, model, decline)
    token = _FOR_THE_LOSS.set(decline is None)
    try:
        return getattr(trainer, method)(model, batch)
    finally:
        _FOR_THE_LOSS.reset(token)


def score_labelled(
    trainer: Any, model: nn.Module, labels: Tensor, returned: bool, /, *ids: Tensor, **inputs: Any
) -> Any:
    """KTO's forward. If its logits are `returned`, their sum over the real tokens is logged."""
    inputs = dict(zip(["input_ids"], ids, strict=False)) | inputs
    return _score(trainer, model, inputs, _obstacle(trainer, inputs["input_ids"], labels, returned) or labels, returned)


def score_concatenated(
    trainer: Any, model: nn.Module, batch: dict[str, Tensor], others: dict[str, Any], *, whole_rows: int = 0
) -> Any:
    """ORPO's or CPO's forward. The first `whole_rows` are scored on their prompts too."""
    ids, mask, labels = (batch[f"concatenated_{name}"] for name in ("input_ids", "attention_mask", "labels"))
    inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False, **others}
    found = _obstacle(trainer, ids, labels, returned=True) or _with_prompts(ids, mask, labels, whole_rows)
    return _score(trainer, model, inputs, found, returned=True)


def _score(trainer: Any, model: nn.Module, inputs: dict[str, Any], labels: Tensor | Decline, returned: bool) -> Any:
    if isinstance(labels, Decline):
        declined(trainer, model, labels)
        return model(**inputs)
    return with_scored_logits(trainer, model, Request(inputs, next_tokens(labels)), "mean_logits" if returned else None)


def _obstacle(trainer: Any, ids: Tensor, labels: Tensor, returned: bool) -> Decline | None:
    if returned and not _FOR_THE_LOSS.get():
        return LOGITS_WANTED
    if trainer.model.config.is_encoder_decoder:
        return Decline("the model is an encoder-decoder")
    if getattr(trainer, "label_pad_token_id", IGNORED) != IGNORED:
        return Decline(f"label_pad_token_id is not {IGNORED}")
    if labels.shape != ids.shape:
        return Decline("the batch does not have one label for each of its input_ids", expected=True)
    return _overridden(trainer, "get_batch_logps")


def _with_prompts(ids: Tensor, mask: Tensor, labels: Tensor, whole_rows: int) -> Tensor | Decline:
    """One label a position, for the preference term and the NLL term both."""
    whole = (mask == 1) & (torch.arange(len(ids), device=ids.device) < whole_rows)[:, None]
    if (whole & (labels != IGNORED) & (labels != ids)).any():
        return Decline("the labels differ from the input_ids, which the NLL term scores")
    return torch.where(whole, ids, labels)
