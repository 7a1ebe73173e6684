"""Tell the journal what each feature did in one call."""

from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from patchkit.patcher.report import JOURNAL
from patchkit.replacements import ACTIVE
from patchkit.replacements.layers.rivals import owned_elsewhere
from patchkit.replacements.models.eligibility import without_adapter
from patchkit.replacements.outcomes import Decline, record
from patchkit.replacements.planning.census import added_padding
from patchkit.replacements.rules import DISTILLATION, GKD

if TYPE_CHECKING:
    from patchkit.replacements.planning.choice import Plan
    from patchkit.replacements.planning.running import PackedRun


def teachers_of(trainer: Any) -> list[nn.Module]:
    if all(cls.__module__ not in (*GKD, *DISTILLATION) for cls in type(trainer).__mro__):
        return []
    teachers = [getattr(trainer, "teacher_model", None), *(getattr(trainer, "teacher_models", None) or {}).values()]
    return [teacher for teacher in teachers if isinstance(teacher, nn.Module)]


def stage_of(trainer: Any, model: nn.Module) -> str:
    if model is getattr(trainer, "ref_model", None):
        return "reference model"
    if any(model is x for teacher in teachers_of(trainer) for x in (teacher, without_adapter(teacher))):
        return "teacher"
    return "training" if torch.is_grad_enabled() else "no-grad"


def record_plan(trainer: Any, model: nn.Module, plan: "Plan", packed: "PackedRun | None", positions: int) -> None:
    """After its passes have run, in place of stock's one over that many `positions`."""
    stage = stage_of(trainer, model)
    record_rivals(trainer, model)
    if packed is not None:
        record("packing", trainer, stage, f"{packed.backend} attention")
    if packed is not None and plan.lean is not None:
        for reason in plan.lean.reasons:
            record("layers", trainer, stage, Decline(reason, expected=True))
        if plan.lean.ran:
            record("layers", trainer, stage, "lean layer, as a CUDA graph" if packed.replayed else "lean layer")
    count_tokens(
        stock=positions - (added_padding(trainer) if stage == "training" else 0),
        run=sum(step.tokens for step in plan.passes),
        backward=sum(step.tokens for step in plan.passes if not step.idle) if torch.is_grad_enabled() else 0,
    )


def record_rivals(trainer: Any, model: nn.Module) -> None:
    for reason in owned_elsewhere(model) if "layers" in ACTIVE else ():
        record("layers", trainer, stage_of(trainer, model), reason)


def count_tokens(**counts: int) -> None:
    JOURNAL.tokens.update(counts)
