"""Cross-entropy, on logits and fused with the linear layer."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchkit.kernels.backend import FLOAT_DTYPES
from patchkit.kernels.checks import ID_DTYPES, check_between, check_choice, check_ids, check_number, check_tensor
from patchkit.kernels.head import layout
from patchkit.kernels.head.api import check_head, kept_positions, run_head
from patchkit.kernels.head.layout import Wanted, checked_transform
from patchkit.kernels.head.objective import Objective
from patchkit.kernels.losses import rows
from patchkit.kernels.losses.options import public_loss
from patchkit.kernels.losses.rows import ScoredLogits, Scoring, Upstream, check_logits
from patchkit.kernels.second_order import first_order_only


@public_loss()
def cross_entropy(
    logits: Tensor,
    targets: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    inplace: bool = False,
    check_targets: bool = True,
) -> Tensor:
    """Torch's cross-entropy over the last dimension, in float32. With every target ignored it is 0.

    Args:
        logits: [..., V], float32, bfloat16 or float16. A slice such as `logits[:, :-1]` is not copied.
        targets: [...], int64 or int32. `logits[i]` predicts `targets[i]`: nothing is shifted.
        ignore_index: Targets with this value have no loss and no gradient, and their logits are not read.
        reduction: "mean", "sum", or "none" for a loss shaped like `targets`.
        label_smoothing: The share of the target's probability that is spread over the vocabulary.
        class_weight: [V], which gets no gradient. A mean divides by the sum of the targets' weights.
        z_loss: Adds this times logsumexp(logits) ** 2 for each token. Class weights touch neither it nor its mean.
        softcap: First replaces the logits by c * tanh(logits / c).
        inplace: Let the backward pass overwrite the logits with their gradient.
        check_targets: False saves a wait for the device. An id outside [0, V) then gives NaN instead of an error.
    """
    check_logits(logits)
    check_tensor("targets", targets, ID_DTYPES, ("logits", logits), logits.shape[:-1])
    vocabulary = logits.shape[-1]
    objective, divisor = _terms(targets, vocabulary, ignore_index, reduction, label_smoothing, class_weight, z_loss)
    scoring = Scoring(checked_transform(1.0, softcap, 1.0), Wanted(), ignore_index, inplace, objective)
    host = _HostTargets(targets, vocabulary, ignore_index) if check_targets else None
    if reduction != "none":
        return _SummedLoss.apply(logits, targets, scoring, divisor, host)
    scores = ScoredLogits.apply(logits, targets, None, scoring)[0]
    if host:
        host.count()
    return _loss(scores, 1.0)


@public_loss()
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
) -> Tensor:
    """`cross_entropy` on the logits logit_scale * (hidden @ weight.T + bias), which never exist all at once.

    `hidden` is [..., H], `weight` [V, H] and `bias` [V]. Ignored tokens are not projected.
    """
    check_head(hidden, weight, targets, bias)
    objective, divisor = _terms(targets, len(weight), ignore_index, reduction, label_smoothing, class_weight, z_loss)
    transform, kept = checked_transform(logit_scale, softcap, 1.0), targets != ignore_index
    divisor = kept.sum().clamp(min=1) if divisor is None else divisor
    if objective:
        objective = objective.for_tiles()
        divisor = divisor / objective.unit
    expected = None if reduction == "none" else torch.ones_like(targets, dtype=torch.float32)
    positions = kept_positions(targets, kept, len(weight), f"equal ignore_index={ignore_index}")
    scores, *_ = run_head(hidden, weight, targets, bias, positions, transform, Wanted(), expected, objective=objective)
    return _loss(scores if reduction == "none" else scores.sum(), divisor)


class _HostTargets:
    """A copy that is checked while the device reads the logits, so that the backward pass can queue behind."""

    def __init__(self, targets: Tensor, vocabulary: int, ignore_index: int) -> None:
        self.vocabulary, self.ignore_index = vocabulary, ignore_index
        self.ids = targets.to("cpu", non_blocking=targets.is_cuda)
        self.copied = torch.accelerator.current_stream(targets.get_device()).record_event() if targets.is_cuda else None

    def count(self) -> int:
        """Of those not ignored, which must be in the vocabulary. Waits for the copy."""
        if self.copied is not None:
            self.copied.synchronize()
        ids = self.ids.numpy()  # a third of torch's time for each operation
        kept = ids[ids != self.ignore_index]
        if np.count_nonzero(kept.astype(np.uint64) >= self.vocabulary):  # negative ids wrap round
            exception = f"equal ignore_index={self.ignore_index}"
            check_ids("targets", self.ids, self.ids != self.ignore_index, self.vocabulary, exception)
        return len(kept)


class _SummedLoss(torch.autograd.Function):
    """`ScoredLogits` and the reduction in few launches, for those take as long as reading most batches' logits."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        targets: Tensor,
        scoring: Scoring,
        divisor: Tensor | float | None,
        host: _HostTargets | None,
    ) -> Tensor:
        ids, summary = rows.summarised(ctx, logits, targets, None, scoring)
        ctx.save_for_backward(logits, ids, summary)
        total, count = summary.select(2, layout.LOGPROB).sum(), host.count() if host else None
        if divisor is None:
            divisor = summary.select(2, layout.SCORED).sum().clamp(min=1) if count is None else max(count, 1)
        ctx.divisor = -divisor
        return total.div_(ctx.divisor) if count else _loss(total, divisor)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return rows.logits_gradient(ctx, rows.saved_by(ctx), Upstream(factor=grad / ctx.divisor)), *(None,) * 4


def _terms(
    targets: Tensor,
    vocabulary: int,
    ignore_index: int,
    reduction: str,
    smoothing: float,
    class_weight: Tensor | None,
    z_loss: float,
) -> tuple[Objective | None, Tensor | float | None]:
    """How to score each token, and what to divide by: None for the number of targets that are not ignored."""
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    check_between("label_smoothing", smoothing, 0, 1)
    check_number("z_loss", z_loss, positive=False)
    if z_loss < 0:
        raise ValueError(f"z_loss must be at least 0, but is {z_loss}")
    divisor: Tensor | float | None = None if reduction == "mean" else 1.0
    z_weight: Tensor | float | None = z_loss or None
    if class_weight is not None:
        check_tensor("class_weight", class_weight, (*FLOAT_DTYPES, torch.float64), ("targets", targets), (vocabulary,))
        class_weight = class_weight.detach().float().contiguous()
        if reduction == "mean":
            kept = targets != ignore_index
            total = (class_weight.take(targets.long().clamp(0, vocabulary - 1)) * kept).sum()
            divisor = torch.where(total == 0, 1.0, total)
            z_weight = z_loss * divisor / kept.sum().clamp(min=1) if z_loss else None
    plain = not smoothing and not z_loss and class_weight is None
    return None if plain else Objective(vocabulary, smoothing, class_weight, z_weight), divisor


def _loss(scores: Tensor, divisor: Tensor | float) -> Tensor:
    return (0 - scores) / divisor  # a minus sign alone would give -0.0
