"""TRL's reductions of logits, for lazy logits. Given real logits, as when the engine declines, each is TRL's own."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from trl.trainer import utils

from patchkit.engine.request import IGNORED
from patchkit.replacements.scoring.lazy_logits import LazyLogits


def _callers(name: str) -> Any:
    """The function that the trainer's own line called. A user may have replaced it in that trainer's module."""
    return sys._getframe(2).f_globals.get(name) or getattr(utils, name)


def _masked(field: Tensor, row_mask: object) -> Tensor:
    """Always a copy, since trainers mask it in place."""
    return field.masked_fill(row_mask == 0, 0.0) if isinstance(row_mask, Tensor) else field.clone()


def read_logprobs(logits: Tensor | LazyLogits, targets: Tensor, **options: Tensor | float) -> Tensor:
    if isinstance(logits, LazyLogits):
        return _masked(logits.fields["logprobs"], options.get("row_mask"))
    return _callers("selective_log_softmax")(logits, targets, **options)


def read_entropy(logits: Tensor | LazyLogits) -> Tensor:
    return (
        logits.fields["entropy"].clone() if isinstance(logits, LazyLogits) else _callers("entropy_from_logits")(logits)
    )


def read_logprobs_and_entropy(
    logits: Tensor | LazyLogits, targets: Tensor, *, entropy_requires_grad: bool = True, **options: Tensor | float
) -> tuple[Tensor, Tensor]:
    if not isinstance(logits, LazyLogits):
        return _callers("selective_log_softmax_and_entropy")(logits, targets, entropy_requires_grad, **options)
    entropy = _masked(logits.fields["entropy"], options.get("row_mask"))
    return read_logprobs(logits, targets, **options), entropy if entropy_requires_grad else entropy.detach()


def read_log_sum_sq(logits: Tensor | LazyLogits) -> Tensor:
    """log(sum(p ** 2))."""
    if isinstance(logits, LazyLogits):
        return logits.fields["log_sum_sq_probs"]
    return (2 * logits).logsumexp(-1) - 2 * logits.logsumexp(-1)


def read_nll(logits: Tensor | LazyLogits, labels: Tensor, ignore_index: int = IGNORED) -> Tensor:
    """The mean cross-entropy of [tokens, vocabulary] logits."""
    if isinstance(logits, LazyLogits):
        only_class = torch.where(labels == ignore_index, IGNORED, 0)
        return nn.functional.nll_loss(logits.fields["logprobs"][:, None], only_class)
    return nn.functional.cross_entropy(logits, labels, ignore_index=ignore_index)


def read_cross_entropy(criterion: nn.CrossEntropyLoss, logits: Tensor | LazyLogits, labels: Tensor) -> Tensor:
    """For a criterion with the default settings."""
    return read_nll(logits, labels) if isinstance(logits, LazyLogits) else criterion(logits, labels)
