"""Which of a trainer's code is upstream's, and which is a user's that patchkit knows nothing of."""

import re
import sys
from collections.abc import Iterator
from typing import Any

import torch

from patchkit.engine.provenance import origins
from patchkit.engine.provenance.origins import Foreign
from patchkit.engine.provenance.reach import foreign_behind
from patchkit.engine.provenance.surroundings import surroundings_of
from patchkit.engine.provenance.vouch import is_vouched
from patchkit.replacements.reasons import Reason, TrainerWhy
from patchkit.replacements.rules import GRPO, RLOO, UTILS

# Where any trainer's methods may be defined, and the decorators around them.
_SHARED_HOMES = {"transformers.trainer", "trl.extras.profiling", "torch.utils._contextlib"}
# What reduces logits in TRL's trainers and heads. The fused head does their work, and does not call them.
_REDUCTIONS = """
    selective_log_softmax selective_log_softmax_and_entropy entropy_from_logits _ChunkedLogProbFunction
    _chunked_cross_entropy_loss F torch nn functional cross_entropy log_softmax
"""
_BYPASSED = tuple(_REDUCTIONS.split())
_SECOND_ORDER = {"create_graph", "hessian", "hvp", "vhp", "jvp"}
_NEAR_THE_LOSS = re.compile("loss|logp|log_prob|forward|training_step|_prepare_inputs|_generate_and_score")


def is_trls_own(trainer: Any, method: str, *homes: str) -> bool:
    """Whether the method comes from one of those modules, or by default from GRPO's or RLOO's."""
    found = {origins.home_of(function) for function in origins.functions_of(getattr(trainer, method))}
    return bool(found) and found <= {*(homes or (GRPO, RLOO)), *_SHARED_HOMES}


def replaced_reduction(trainer: Any) -> Foreign | None:
    """Foreign code in the place of a function that would have been given the logits."""
    homes = dict.fromkeys(cls.__module__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl."))
    modules = (sys.modules[home] for home in ((*homes, UTILS) if homes else ()) if home in sys.modules)
    return next(filter(None, (foreign_behind(module, _BYPASSED) for module in modules)), None)


def loss_overrides(trainer: Any) -> Iterator[tuple[str, Any]]:
    """The user's functions that run between a forward pass and its backward pass, each with its attribute's name."""
    for holder in trainer, *type(trainer).__mro__:
        for name, value in vars(holder).items():
            is_routine = callable(value) and _NEAR_THE_LOSS.search(name) and not hasattr(value, "_modules")
            if is_routine and origins.is_foreign(value):
                yield name, value


def reads_captures(trainer: Any) -> Foreign | None:
    """An override that may read what a hook has kept, and that the user has not vouched for."""
    return next((Foreign(origins.label(code)) for _, code in loss_overrides(trainer) if not is_vouched(code)), None)


def micro_batch_watcher(trainer: Any) -> Foreign | None:
    """Foreign code that runs around each micro-batch, and can get at the model."""
    contexts = trainer.compute_loss_context_manager, trainer.autocast_smart_context_manager
    for code in *contexts, trainer.accelerator.backward, torch.Tensor.backward, torch.autograd.backward:
        if origins.is_foreign(code) and not is_vouched(code):
            return Foreign(origins.label(code))
    for callback in trainer.callback_handler.callbacks:
        if origins.is_foreign(event := getattr(callback, "on_substep_end", None)) and not is_vouched(event):
            around = surroundings_of(event)
            if around.has_weights or not around.words.isdisjoint(("model", "optimizer")):
                return Foreign(f"the callback {origins.label(event)}")
    return None


def differentiates_twice(trainer: Any) -> Reason | None:
    for name in "training_step", "compute_loss", "_compute_loss", "compute_loss_func":
        if origins.is_foreign(code := getattr(trainer, name, None)) and _SECOND_ORDER & surroundings_of(code).words:
            return TrainerWhy.SECOND_DERIVATIVE(code=origins.label(code))
    return None
