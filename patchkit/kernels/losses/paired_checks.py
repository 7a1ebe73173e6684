"""Argument checks for the losses that have a second model, or options by name."""

from collections.abc import Collection

from torch import Tensor

from patchkit.kernels.backend import FLOAT_DTYPES, autocast_dtype
from patchkit.kernels.head.checks import check_number, check_shape, check_tensor
from patchkit.kernels.losses.paired import Projection


def check_choice(name: str, value: object, valid: Collection[str]) -> None:
    if not isinstance(value, str) or value not in valid:
        raise ValueError(f"{name} must be one of {', '.join(valid)}, but is {value!r}")


def check_between(name: str, value: float, low: float, high: float) -> None:
    check_number(name, value, positive=False)
    if not low <= value <= high:
        raise ValueError(f"{name} must be in [{low}, {high}], but is {value}")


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
