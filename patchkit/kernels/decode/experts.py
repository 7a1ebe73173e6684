"""One decode step of routed experts. PLACEHOLDER in torch, which fixes the interface; the kernels replace it."""

import torch
from torch import Tensor

from patchkit.kernels.decode.cache import Rows
from patchkit.kernels.experts import formulas
from patchkit.kernels.experts.stacks import Activation, Stack


class ExpertStep:
    """For one layer and one call of the sampler. It reads each stack's `weight` where it lies."""

    def __init__(self, up: Stack, down: Stack, activation: Activation, dtype: torch.dtype) -> None:
        self._experts, self._dtype = (up, down, activation), dtype

    def __call__(self, x: Tensor, chosen: Tensor, gains: Tensor, rows: Rows, added: Tensor | None = None) -> Tensor:
        """[splits, rows, width] in float32, to be added up. So is `added`. A row that has ended uses no expert."""
        out = formulas.routed(x.to(self._dtype), chosen, gains, *self._experts).float()[None]
        return out if added is None else torch.cat([out, added])
