"""The experts' forward and backward passes. PLACEHOLDER in torch, which fixes the interface; the kernels replace it."""

import ctypes
import functools

import torch
from torch import Tensor

from patchkit.kernels.experts import formulas
from patchkit.kernels.experts.stacks import Activation, Gradients, Stack, Trained
from patchkit.kernels.tape import Tape, pop


def _found(stack: Stack) -> Stack:
    like = stack.weight
    raw = (ctypes.c_char * like.nbytes).from_address(int(stack.address))
    return stack._replace(weight=torch.frombuffer(raw, dtype=like.dtype).as_strided(like.shape, like.stride()))


def record(
    x: Tensor, chosen: Tensor, gains: Tensor, up: Stack, down: Stack, activation: Activation, tape: Tape
) -> None:
    """`forward` for the tape alone, which needs no second product."""
    tape += x, chosen, gains


def forward(
    x: Tensor, chosen: Tensor, gains: Tensor, up: Stack, down: Stack, activation: Activation, tape: Tape
) -> Tensor:
    """[tokens, width], in the dtype of x, which is that of the products. All three are contiguous.

    `chosen` is int64 and `gains` any float, both [tokens, experts a token]. With `tape.maxlen == 0` nothing is kept.
    """
    tape += x, chosen, gains
    return formulas.routed(x, chosen, gains, _found(up), _found(down), activation)


def backward(
    grad: Tensor,
    up: Stack,
    down: Stack,
    activation: Activation,
    tape: Tape,
    trained: tuple[Trained, Trained],
    overwrites: bool,
) -> tuple[Tensor, Tensor, Gradients, Gradients]:
    """The gradients of x, of the gains in float32, and of each stack. If it `overwrites`, it may spoil the tape."""
    gains, chosen, x = pop(tape).float(), pop(tape), pop(tape)
    leaf = lambda t: t.detach().requires_grad_()
    with torch.enable_grad():
        x, gains = leaf(x), leaf(gains)
        stacks = [
            s._replace(**{n: leaf(getattr(s, n)) for n in Gradients._fields if getattr(s, n) is not None})
            for s in map(_found, (up, down))
        ]
        formulas.routed(x, chosen, gains, *stacks, activation).backward(grad)
    found = [
        Gradients(*[getattr(s, n).grad if w else None for n, w in zip(Gradients._fields, (*t, t.adapter))])
        for s, t in zip(stacks, trained)
    ]
    return x.grad, gains.grad, *found
