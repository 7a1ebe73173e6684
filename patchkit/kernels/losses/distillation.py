"""Distillation, fused with the student's and the teacher's linear layers."""

from typing import NamedTuple

import torch
from torch import Tensor

from patchkit.kernels.backend import imported
from patchkit.kernels.checks import check_between, check_choice, check_number, check_scaling
from patchkit.kernels.head import products
from patchkit.kernels.head.api import check_head, kept_positions
from patchkit.kernels.losses import divergence
from patchkit.kernels.losses.divergence import Mixture
from patchkit.kernels.losses.options import public_loss
from patchkit.kernels.losses.paired import summed_comparison, summed_divergence
from patchkit.kernels.losses.projection import Projection, check_projection


class DistillationOutput(NamedTuple):
    """Float32 scalars, all reduced in the same way. Only `loss` is differentiable."""

    loss: Tensor
    divergence: Tensor
    cross_entropy: Tensor | None  # None when `hard_weight` is 0
    entropy: Tensor  # the student's, as the divergence sees it


@public_loss()
def linear_distillation_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None = None,
    beta: float = 0.5,
    temperature: float = 1.0,
    soft_weight: float = 1.0,
    hard_weight: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> DistillationOutput:
    """soft_weight * the generalised Jensen-Shannon divergence + hard_weight * the student's cross-entropy.

    Args:
        hidden: [..., H], the student's.
        weight: [V, H].
        targets: [...]. `hidden[i]` predicts `targets[i]`: nothing is shifted. Without a hard term they only mask.
        bias: [V].
        teacher_hidden: [..., G]. The teacher gets no gradient.
        teacher_weight: [U, G]. Both distributions are normalised over the first min(V, U) tokens.
        teacher_bias: [U].
        beta: The teacher's share of the mixture. 0 gives KL(teacher, student), and 1 gives KL(student, teacher).
        temperature: Divides both models' logits, last, in the divergence alone. The loss is not multiplied by its
            square: put that in `soft_weight`.
        soft_weight: Multiplies the divergence.
        hard_weight: Multiplies the cross-entropy of `targets`, at temperature 1 and over all V tokens.
        logit_scale: Multiplies the student's logits, first. `teacher_logit_scale` is the teacher's.
        softcap: c in c * tanh(logits / c), for the student. `teacher_softcap` is the teacher's.
        ignore_index: Targets with this value are not projected, and add nothing.
        reduction: "mean" over the other tokens, or "sum".
    """
    check_head(hidden, weight, targets, bias)
    student = Projection(hidden, weight, bias, logit_scale, softcap)
    teacher = Projection(teacher_hidden, teacher_weight, teacher_bias, teacher_logit_scale, teacher_softcap)
    check_scaling("", logit_scale, softcap)
    check_projection("teacher_", teacher, targets)
    check_between("beta", beta, 0, 1)
    check_number("temperature", temperature, positive=True)
    check_number("soft_weight", soft_weight, positive=False)
    check_number("hard_weight", hard_weight, positive=False)
    check_choice("reduction", reduction, ("mean", "sum"))
    mixture = Mixture(*map(float, (beta, temperature, soft_weight, hard_weight)))

    # Without a hard term, an id from the teacher's wider vocabulary is as good a mask as any.
    vocabulary = len(weight) if hard_weight else max(len(weight), len(teacher_weight))
    kept = kept_positions(targets, targets != ignore_index, vocabulary, f"equal ignore_index={ignore_index}")
    ids = (targets.reshape(-1) if kept is None else targets.reshape(-1)[kept]).long().contiguous()
    student = _flattened(student, kept, len(weight))
    with torch.no_grad():
        teacher = _flattened(teacher, kept, len(weight))
    terms = hidden.new_empty(len(ids), 3, dtype=torch.float32)

    def in_torch(logits: Tensor, teacher_logits: Tensor, rows: slice) -> Tensor:
        found = divergence.terms_of(logits, teacher_logits, ids[rows], mixture)
        terms[rows] = found.detach()
        return mixture.loss(found).sum()

    def in_triton(tile: Tensor, teacher_tile: Tensor, rows: slice, training: bool) -> tuple[Tensor, Tensor | None]:
        kernels = imported("patchkit.kernels.losses.divergence_triton")
        units = kernels.compare(tile, teacher_tile, student, teacher, ids[rows], mixture, terms[rows], training)
        return mixture.loss(terms[rows]).sum(), units

    if products.backend_for(hidden.device.type) == "triton":
        loss = summed_comparison(in_triton, student, teacher)
    else:
        loss = summed_divergence(in_torch, student, teacher)
    count = max(1, len(ids)) if reduction == "mean" else 1
    soft, hard, entropy = terms.sum(dim=0) / count
    return DistillationOutput(loss / count, soft, hard if hard_weight else None, entropy)


def _flattened(model: Projection, kept: Tensor | None, vocabulary: int) -> Projection:
    """Its `kept` rows, and at most the first `vocabulary` tokens."""
    states, weight, bias = model.hidden.reshape(-1, model.weight.shape[1]), model.weight, model.bias
    if len(weight) > vocabulary:  # slicing a trained weight would copy its gradient
        weight, bias = weight[:vocabulary], None if bias is None else bias[:vocabulary]
    return Projection(
        states if kept is None else states.index_select(0, kept),
        weight,
        None if bias is None else bias.contiguous(),
        float(model.logit_scale),
        model.softcap and float(model.softcap),
    )
