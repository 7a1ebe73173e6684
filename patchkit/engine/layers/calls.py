"""What a layer or a mixer is called with."""

from collections import UserDict
from collections.abc import Hashable, MutableMapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from patchkit.engine.attention import Mask
from patchkit.kernels.attention.layout import TwoWay

# These say nothing that a part needs. A trace gives them as None, so a module that does read one has no fused form.
_UNREAD = {"position_ids", "cache_position", "use_cache", "output_router_logits", "return_dict"}


class Given(NamedTuple):
    x: Tensor  # [1, tokens, width]
    mask: Mask | None
    angles: Sequence[Tensor]  # the rotary cos and sin, or empty
    side: Tensor | None = None  # a second input, [1, tokens, features]
    shared: MutableMapping[Hashable, Sequence[Tensor]] | None = None  # keys and values that pass between layers

    @property
    def masking(self) -> tuple[int | None, TwoWay]:
        """All that a part needs of the mask: its window, and what it does with blocks."""
        return (self.mask.window, self.mask.two_way) if self.mask else (None, TwoWay.NEVER)


class Call(NamedTuple):
    """The same for every batch."""

    roles: tuple[tuple[int | str, str | None], ...]  # each argument's place, and the field of `Given` that it is
    width: int
    rotated: int
    side: int  # its width, or 0

    def arguments(self, *given: Any) -> tuple[list[Any], dict[str, Any]]:
        named = Given(*given)._asdict()
        values = {place: role and named[role] for place, role in self.roles}
        args = [value for place, value in values.items() if isinstance(place, int)]
        return args, {place: value for place, value in values.items() if isinstance(place, str)}


def call_of(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Call | None, Given]:
    """No call if there is more than a `Given` holds."""
    places: dict[int | str, Any] = dict(enumerate(args)) | kwargs
    roles = {place: _role(value) for place, value in places.items() if place not in _UNREAD}
    for second in [place for place, role in roles.items() if role == "x"][1:]:
        roles[second] = "side"
    named = {role: places[place] for place, role in roles.items() if role}
    x, angles, side = named.get("x"), named.get("angles", ()), named.get("side")
    given = Given(x, named.get("mask"), angles, side, named.get("shared"))  # type: ignore[arg-type]
    if x is None or "other" in named or len(named) < sum(map(bool, roles.values())):
        return None, given
    if x.shape[:-2] != (1,) or any(each.shape[:-1] != x.shape[:-1] for each in angles):
        return None, given
    if side is not None and (side.shape[:-1] != x.shape[:-1] or not side.is_floating_point() or not side.numel()):
        return None, given
    widths = x.shape[-1], angles[0].shape[-1] if angles else 0, 0 if side is None else side.shape[-1]
    return Call(tuple((place, roles.get(place)) for place in places), *widths), given


def _role(value: object) -> str | None:
    if value is None or value is False:
        return None
    if isinstance(value, tuple):
        return "angles" if _is_pair(value) else "other"
    if isinstance(value, UserDict):
        return "shared" if all(_is_pair(x) and x[0].ndim == x[1].ndim == 4 for x in value.values()) else "other"
    return "x" if type(value) is Tensor else "mask" if isinstance(value, Mask) else "other"


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(isinstance(each, Tensor) for each in value)
