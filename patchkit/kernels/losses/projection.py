"""A model's logits, before they are built."""

from typing import NamedTuple

import torch
from torch import Tensor

from patchkit.kernels.checks import check_linear, check_scaling, check_shape


class Projection(NamedTuple):
    """The logits softcap(logit_scale * (hidden @ weight.T + bias)), not yet built."""

    hidden: Tensor  # [N, H]
    weight: Tensor  # [V, H]
    bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None
    trained_columns: Tensor | None = None  # the weight's last ones, if no other needs a gradient

    def logits(self, tile: Tensor) -> Tensor:
        """The float32 logits, from some rows of hidden @ weight.T."""
        z = tile.float() if self.bias is None else tile.float() + self.bias.detach()
        if self.logit_scale != 1:
            z = z * self.logit_scale
        return z if self.softcap is None else self.softcap * torch.tanh(z / self.softcap)


def check_projection(prefix: str, model: Projection, targets: Tensor) -> None:
    """`model` has a state for each of the checked `targets`. Its arguments' names begin with `prefix`."""
    check_linear(prefix, model.hidden, model.weight, model.bias, ("targets", targets))
    check_shape(f"{prefix}hidden", model.hidden, (*targets.shape, model.weight.shape[1]))
    check_scaling(prefix, model.logit_scale, model.softcap)
