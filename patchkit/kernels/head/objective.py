"""What cross-entropy's options make of a token's log-prob. With class weights w, smoothing e and a vocabulary of V:

    score = (1 - e) w_t log p_t + e / V * sum(w log p) - z_weight * logsumexp(z) ** 2

It is still one number a token, with one upstream gradient, so each of the head's routes to a gradient serves it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from patchkit.kernels.head import layout


class Objective(NamedTuple):
    vocabulary: int
    smoothing: float
    class_weight: Tensor | None  # contiguous float32
    z_weight: Tensor | float | None
    unit: Tensor | float = 1.0  # divides the score

    def for_tiles(self) -> "Objective":
        """With a unit that lets float16 hold the gradient before the upstream's own size is applied."""
        unit: Tensor | float = 1.0
        if self.class_weight is not None:
            largest = self.class_weight.abs().amax()
            unit = torch.where(largest > 0, largest, 1.0)
        if self.z_weight is not None:
            unit = unit + 256 * self.z_weight  # enough for any logsumexp below 4,000
        return self._replace(unit=unit)

    def apply(self, summary: Tensor, targets: Tensor) -> None:
        """Replace the log-prob in `summary` by the score, and add the coefficients of its gradient."""
        share = self.smoothing / self.unit
        own, shift = (1 - self.smoothing) / self.unit, -share
        if self.class_weight is not None:
            own = own * self.class_weight[targets.clamp(0, self.vocabulary - 1)]
            shift = shift * self.class_weight.mean()
        score = summary[..., layout.LOGPROB].mul_(own - shift)
        if self.smoothing:
            score += share * summary[..., layout.SPREAD]
            summary[..., layout.EVEN] = share / self.vocabulary
        if self.z_weight is not None:
            log_norm = summary[..., layout.LOG_NORM]
            pull = self.z_weight / self.unit * log_norm
            score -= pull * log_norm
            shift = shift - 2 * pull
        summary[..., layout.OWN], summary[..., layout.SHIFT] = own, shift
