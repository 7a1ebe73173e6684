"""The generalised Jensen-Shannon divergence of two tiles of logits: its maths, and the torch path.

With the student's distribution q, the teacher's p and the mixture m = beta * p + (1 - beta) * q:

    0 < beta < 1    beta KL(p, m) + (1 - beta) KL(q, m)    h = (1 - beta) log(q / m)
    beta = 1        KL(q, p)                               h = log(q / p)
    beta = 0        KL(p, q)                               gradient q - p

and otherwise the gradient of the student's logits is q (h - sum(q h)). Summed as written, these cancel to rounding
noise as the student nears the teacher. So call the distribution with the larger share of m `major` and the other,
whose share is w, `minor`. Everything then follows from t = log(minor / major), in terms that are of order t squared:

    0 < w           sum(w minor t - m log(m / major)), where m / major = 1 + w expm1(t)
    w = 0           sum(minor t - major expm1(t))
"""

from typing import NamedTuple

import torch
from torch import Tensor

from patchkit.kernels.head.layout import FLOOR

# Columns of the float32 terms, which have one row a token.
DIVERGENCE, CROSS_ENTROPY, ENTROPY = range(3)
# Beyond this t, the major distribution has no mass worth counting, and exp(t) is near overflow.
LARGEST_LOG_RATIO = 80.0


class Mixture(NamedTuple):
    """The loss of a token is soft_weight * divergence + hard_weight * cross-entropy."""

    beta: float
    temperature: float  # of the divergence only
    soft_weight: float
    hard_weight: float

    @property
    def student_is_major(self) -> bool:
        return self.beta <= 0.5

    @property
    def minor_share(self) -> float:
        return min(self.beta, 1 - self.beta)

    def loss(self, terms: Tensor) -> Tensor:
        return self.soft_weight * terms[..., DIVERGENCE] + self.hard_weight * terms[..., CROSS_ENTROPY]


def _log_softmax(z: Tensor) -> Tensor:
    """With the peak left out of the sum, so that log p stays precise when p rounds to 1."""
    peak, best = z.max(dim=1, keepdim=True)
    z = (z - peak).clamp(min=FLOOR).scatter(1, best, 0.0)
    return z - z.exp().scatter(1, best, 0.0).sum(dim=1, keepdim=True).log1p()


def terms_of(logits: Tensor, teacher_logits: Tensor, targets: Tensor, mixture: Mixture) -> Tensor:
    """The [n, 3] terms, from float32 logits. The student's may be wider, and only its hard term sees the rest."""
    log_q = _log_softmax(logits[:, : teacher_logits.shape[1]] / mixture.temperature)
    log_p = _log_softmax(teacher_logits / mixture.temperature)
    log_major, log_minor = (log_q, log_p) if mixture.student_is_major else (log_p, log_q)
    major, minor, t, w = log_major.exp(), log_minor.exp(), log_minor - log_major, mixture.minor_share
    if w:
        t = t.clamp(max=LARGEST_LOG_RATIO)
        divergence = w * minor * t - major.lerp(minor, w) * (w * t.expm1()).log1p()
    else:
        divergence = minor * t - torch.where(t < 1, major * t.clamp(max=1).expm1(), minor - major)
    entropy = -(log_q.detach().exp() * log_q.detach()).sum(dim=1)
    hard = -_log_softmax(logits).gather(1, targets[:, None])[:, 0] if mixture.hard_weight else torch.zeros_like(entropy)
    return torch.stack([divergence.sum(dim=1), hard, entropy], dim=1)
