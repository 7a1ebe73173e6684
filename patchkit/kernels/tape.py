"""What a forward pass by hand keeps for its backward pass."""

from typing import Any

from torch import Tensor

Tape = list[Tensor | None]  # forward appends what backward needs, and backward pops it


def pop(tape: Tape) -> Tensor:
    tensor = tape.pop()
    assert tensor is not None
    return tensor


class Discard(Tape):
    """A tape that keeps nothing alive."""

    def append(self, _: Tensor | None) -> None:
        pass

    def __iadd__(self, _: Any) -> "Discard":  # type: ignore[override, misc]
        return self
