"""Argument checks of the public functions."""

import math
from collections.abc import Collection, Sequence
from numbers import Real

import torch
from torch import Tensor

from patchkit.kernels.backend import FLOAT_DTYPES, autocast_dtype

ID_DTYPES = (torch.int64, torch.int32)


def check_tensor(
    name: str, tensor: object, dtypes: Sequence[torch.dtype] | None, first: tuple[str, Tensor], *shapes: tuple[int, ...]
) -> None:
    """`first` is the call's first argument, by name, whose device the others share. With no `shapes`, any will do."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.device != first[1].device:
        raise ValueError(f"{name} is on {tensor.device}, but {first[0]} is on {first[1].device}")
    if dtypes is not None and tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}; it must be one of {', '.join(map(str, dtypes))}")
    if shapes:
        check_shape(name, tensor, *shapes)


def check_shape(name: str, tensor: Tensor, *shapes: tuple[int, ...]) -> None:
    if tensor.shape not in shapes:
        valid = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
        raise ValueError(f"{name} must have shape {valid}, but has {list(tensor.shape)}")


def check_linear(prefix: str, hidden: Tensor, weight: Tensor, bias: Tensor | None, first: tuple[str, Tensor]) -> None:
    """The operands of hidden @ weight.T + bias, whose names begin with `prefix`."""
    for name, tensor in ({"hidden": hidden, "weight": weight} | ({} if bias is None else {"bias": bias})).items():
        check_tensor(prefix + name, tensor, FLOAT_DTYPES, first)
        if tensor.dtype != hidden.dtype and not autocast_dtype(hidden.device.type):
            raise TypeError(
                f"{prefix}{name} is {tensor.dtype} but {prefix}hidden is {hidden.dtype}; "
                "outside autocast they must match"
            )
    if weight.ndim != 2 or 0 in weight.shape:
        raise ValueError(f"{prefix}weight must be [vocabulary, hidden size] and not empty, but is {list(weight.shape)}")
    if hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"{prefix}hidden must be [..., {weight.shape[1]}] to match {prefix}weight, but is {list(hidden.shape)}"
        )
    if bias is not None:
        check_shape(f"{prefix}bias", bias, weight.shape[:1])


def check_number(name: str, value: object, *, positive: bool) -> None:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a Python number, not {type(value).__name__}")
    if not math.isfinite(value) or (positive and value <= 0):
        raise ValueError(f"{name} must be finite{' and positive' if positive else ''}, but is {value}")


def check_scaling(prefix: str, logit_scale: float, softcap: float | None) -> None:
    check_number(f"{prefix}logit_scale", logit_scale, positive=False)
    if softcap is not None:
        check_number(f"{prefix}softcap", softcap, positive=True)


def check_ids(name: str, ids: Tensor, kept: Tensor | None, vocabulary: int, exception: str) -> None:
    """Refuses `kept` ids outside the vocabulary. Waits for the device."""
    invalid = ids.clamp(0, vocabulary - 1) != ids
    if kept is not None:
        invalid = invalid.logical_and_(kept)
    if invalid.any():
        raise ValueError(
            f"{name} must be in [0, {vocabulary}) or {exception}, but {invalid.sum().item()} "
            f"of them are not; the first is {ids[invalid][0].item()}"
        )


def check_choice(name: str, value: object, valid: Collection[str]) -> None:
    if not isinstance(value, str) or value not in valid:
        raise ValueError(f"{name} must be one of {', '.join(valid)}, but is {value!r}")


def check_between(name: str, value: float, low: float, high: float) -> None:
    check_number(name, value, positive=False)
    if not low <= value <= high:
        raise ValueError(f"{name} must be in [{low}, {high}], but is {value}")
