"""The engine, for the trainers that hand logits and labels to `get_batch_logps`: ORPO, CPO, and KTO up to TRL 1.5."""

from typing import Any

import torch
from torch import Tensor, nn

from patchkit.engine import context
from patchkit.engine.request import IGNORED, Request, next_tokens
from patchkit.replacements.overrides import is_trls_own
from patchkit.replacements.reasons import Reason, TrainerWhy, Why
from patchkit.replacements.rules import CPO, KTO, ORPO
from patchkit.replacements.scoring.calls import declined
from patchkit.replacements.scoring.lazy_logits import with_scored_logits


def _overridden(trainer: Any, method: str) -> Reason | None:
    is_own = is_trls_own(trainer, method, *ORPO, *CPO, *KTO)
    return None if is_own else TrainerWhy.OVERRIDDEN(method=method)


def forward_for_loss(trainer: Any, method: str, model: nn.Module, batch: dict[str, Any]) -> Any:
    """That method of the trainer, for a caller that takes only the mean or the sum of the logits."""
    if reason := _overridden(trainer, method):
        declined(trainer, model, reason)
    with context.using(logits_unread=reason is None):
        return getattr(trainer, method)(model, batch)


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


def _score(trainer: Any, model: nn.Module, inputs: dict[str, Any], labels: Tensor | Reason, returned: bool) -> Any:
    if isinstance(labels, Reason):
        declined(trainer, model, labels)
        return model(**inputs)
    return with_scored_logits(trainer, model, Request(inputs, next_tokens(labels)), "mean_logits" if returned else None)


def _obstacle(trainer: Any, ids: Tensor, labels: Tensor, returned: bool) -> Reason | None:
    if returned and not context.current().logits_unread:
        return TrainerWhy.LOGITS_WANTED()
    if trainer.model.config.is_encoder_decoder:
        return Why.ENCODER_DECODER()
    if getattr(trainer, "label_pad_token_id", IGNORED) != IGNORED:
        return TrainerWhy.LABEL_PAD()
    if labels.shape != ids.shape:
        return TrainerWhy.LABEL_SHAPES()
    return _overridden(trainer, "get_batch_logps")


def _with_prompts(ids: Tensor, mask: Tensor, labels: Tensor, whole_rows: int) -> Tensor | Reason:
    """One label a position, for the preference term and the NLL term both."""
    whole = (mask == 1) & (torch.arange(len(ids), device=ids.device) < whole_rows)[:, None]
    if (whole & (labels != IGNORED) & (labels != ids)).any():
        return TrainerWhy.LABELS_DIFFER()
    return torch.where(whole, ids, labels)
