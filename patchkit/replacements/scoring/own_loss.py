"""The engine, for a training step whose loss is the user's own and reads real logits."""

import contextlib
from typing import Any

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from patchkit.engine.model.describe import without_adapter
from patchkit.engine.provenance.origins import label
from patchkit.engine.states import packing_calls
from patchkit.patcher.report import JOURNAL
from patchkit.replacements import ACTIVE
from patchkit.replacements.overrides import differentiates_twice, loss_overrides
from patchkit.replacements.reasons import Reason, TrainerWhy, record
from patchkit.replacements.rules import SFT
from patchkit.replacements.scoring.calls import caller_of


def reported_step(trainer: Any, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`training_step`. If an override took it past all of patchkit's rewrites of the head, the report says so."""
    before = JOURNAL.count("head", name := type(trainer).__name__)
    with contextlib.ExitStack() as stack:
        if _is_supervised(trainer) and (loss_on_logits(trainer) or any(loss_overrides(trainer))):
            if obstacle := differentiates_twice(trainer):
                record("packing", trainer, "training", obstacle)
            else:
                stack.enter_context(packing_calls(model, lambda: caller_of(trainer, model)))
        loss = trainer.training_step(model, *args, **kwargs)
    is_unseen = JOURNAL.count("head", name) == before and is_language_model(trainer.model)
    if is_unseen and (names := ", ".join(label(override) for _, override in loss_overrides(trainer))):
        record("head", trainer, "training", TrainerWhy.LOSS_ON_LOGITS(code=names))
    return loss


def _is_supervised(trainer: Any) -> bool:
    """Whether it is SFT's trainer or a plain one, and its model has a backbone to pack."""
    homes = {cls.__module__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")}
    if "packing" not in ACTIVE or not homes <= {SFT, "trl.trainer.base_trainer"}:
        return False
    return is_language_model(inner := without_adapter(trainer.model)) and inner.base_model is not inner


def is_language_model(model: nn.Module) -> bool:
    """Other models have no head to fuse, which is no news."""
    inner = without_adapter(model)
    return (
        isinstance(inner, PreTrainedModel)
        and isinstance(inner, GenerationMixin)
        and not inner.config.is_encoder_decoder
    )


def loss_on_logits(trainer: Any) -> Reason | None:
    if trainer.compute_loss_func is None and trainer.label_smoother is None:
        return None
    return TrainerWhy.LOSS_ON_LOGITS(code="label smoothing or compute_loss_func")
