"""What a forward pass by hand keeps for its backward pass."""

from collections.abc import MutableSequence, Sequence
from typing import Any

from torch import Tensor

Tape = MutableSequence[Tensor | None]  # forward appends what backward needs, and backward pops it


def pop(tape: Tape) -> Tensor:
    tensor = tape.pop()
    assert tensor is not None
    return tensor


class Places:
    """Where a tape's tensors lie in its buffers, so that copies of those make the same tape again."""

    def __init__(self, tape: Tape) -> None:
        indices: dict[object, int] = {}
        self._places: list[tuple[int, Any, Any, Any] | None] = []
        for x in tape:
            if x is not None:
                index = indices.setdefault((x.untyped_storage(), x.dtype), len(indices))
            self._places.append(None if x is None else (index, x.shape, x.stride(), x.storage_offset()))
        self.count = len(indices)

    def buffers(self, tape: Tape) -> list[Tensor]:
        """Each is flat, and has all of a storage."""
        found = {place[0]: x for place, x in zip(self._places, tape, strict=True) if place and x is not None}
        return [x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0) for x in found.values()]

    def tape(self, buffers: Sequence[Tensor]) -> Tape:
        def view(index: int, shape: Any, strides: Any, offset: int) -> Tensor:
            return buffers[index].as_strided(shape, strides, buffers[index].storage_offset() + offset)

        return [place and view(*place) for place in self._places]
