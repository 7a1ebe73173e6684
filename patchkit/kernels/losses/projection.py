"""A model's logits, before they are built."""

from typing import NamedTuple

import torch
from torch import Tensor

from patchkit.kernels.backend import FLOAT_DTYPES, autocast_dtype
from patchkit.kernels.head.checks import check_number, check_shape, check_tensor


class Projection(NamedTuple):
    """The logits softcap(logit_scale * (hidden @ weight.T + bias)), not yet built."""

    hidden: Tensor  # [N, H]
    weight: Tensor  # [V, H]
    bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None

    def logits(self, tile: Tensor) -> Tensor:
        """The float32 logits, from some rows of hidden @ weight.T."""
        z = tile.float() if self.bias is None else tile.float() + self.bias.detach()
        if self.logit_scale != 1:
            z = z * self.logit_scale
        return z if self.softcap is None else self.softcap * torch.tanh(z / self.softcap)


def check_projection(prefix: str, model: Projection, hidden: Tensor) -> None:
    """`model` has a state for each of `hidden`'s, of any size. Its arguments' names begin with `prefix`."""
    tensors = {"hidden": model.hidden, "weight": model.weight} | ({} if model.bias is None else {"bias": model.bias})
    for name, tensor in tensors.items():
        check_tensor(prefix + name, tensor, FLOAT_DTYPES, ("hidden", hidden))
        if tensor.dtype != model.hidden.dtype and not autocast_dtype(hidden.device.type):
            raise TypeError(
                f"{prefix}{name} is {tensor.dtype} but {prefix}hidden is {model.hidden.dtype}; "
                "outside autocast they must match"
            )
    if model.weight.ndim != 2 or 0 in model.weight.shape:
        shape = list(model.weight.shape)
        raise ValueError(f"{prefix}weight must be [vocabulary, hidden size] and not empty, but is {shape}")
    check_shape(f"{prefix}hidden", model.hidden, (*hidden.shape[:-1], model.weight.shape[1]))
    if model.bias is not None:
        check_shape(f"{prefix}bias", model.bias, model.weight.shape[:1])
    check_number(f"{prefix}logit_scale", model.logit_scale, positive=False)
    if model.softcap is not None:
        check_number(f"{prefix}softcap", model.softcap, positive=True)
