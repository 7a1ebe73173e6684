"""Tell the journal what each feature did in one call."""

from typing import Any

import torch
from torch import nn

from patchkit.replacements import JOURNAL
from patchkit.replacements.scoring.eligibility import Decline


def stage_of(trainer: Any, model: nn.Module) -> str:
    if model is getattr(trainer, "ref_model", None):
        return "reference model"
    return "training" if torch.is_grad_enabled() else "no-grad"


def record(feature: str, trainer: Any, stage: str, outcome: Decline | str) -> None:
    """`outcome` is why the feature did not run, or else how it did."""
    name = type(trainer).__name__
    if isinstance(outcome, Decline):
        JOURNAL.record(feature, name, stage, "not-needed" if outcome.by_request else "declined", reason=outcome.reason)
    else:
        JOURNAL.record(feature, name, stage, "ran", backend=outcome)


def count_tokens(**counts: int) -> None:
    JOURNAL.tokens.update(counts)
