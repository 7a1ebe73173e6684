"""What a forward pass by hand keeps for its backward pass."""

from collections.abc import MutableSequence

from torch import Tensor

Tape = MutableSequence[Tensor | None]  # forward appends what backward needs, and backward pops it


def pop(tape: Tape) -> Tensor:
    tensor = tape.pop()
    assert tensor is not None
    return tensor
