"""What token mixers and channel mixers have in common."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from patchkit.engine.layers.parts import DecodeFrame, Part, Recipe
from patchkit.engine.layers.projection import Projection
from patchkit.engine.layers.trace import Trace


class MixerForm(NamedTuple):
    """A module's forward as a chain of parts."""

    kind: "type[Mixer]"
    recipes: Sequence[Recipe]
    returns: int  # as in a `Trace`
    only_reads: bool = False  # it sees other tokens through an earlier layer, and no other token sees it

    def as_returned(self, output: Tensor) -> Any:
        return (output, *[None] * (self.returns - 1)) if self.returns else output


class Mixer(Part):
    """What one of a layer's modules computes between its projections."""

    name: ClassVar[str]  # for the report

    @classmethod
    @abstractmethod
    def recognise(cls, module: nn.Module, traced: Callable[[], Trace]) -> MixerForm | None:
        """None, or a Mismatch, if the module is something else. A kind may go by its class, or by its trace.

        Outside its projections, the module runs no code but its library's.
        """

    def decodes(self, first: Projection) -> bool:
        """Whether it has a `decode` that can follow that projection."""
        return False

    def fits(self, frame: DecodeFrame) -> bool:
        """Whether that step's kernels fit the device, in the frame's dtype."""
        return True

    def decode(self, first: Projection, x: Tensor, frame: DecodeFrame) -> Tensor:
        """One step, from the input of the projection before it to that of the one after."""
        raise NotImplementedError
