"""How a layer, or a module in it, is called."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from patchkit.engine.attention import Mask

# These say nothing that a part needs. A trace gives them as None, so a module that does read one has no fused form.
_UNREAD = {"position_ids", "cache_position", "use_cache", "output_router_logits", "return_dict"}


class Given(NamedTuple):
    x: Tensor  # [1, tokens, width]
    mask: Mask | None
    angles: Sequence[Tensor]  # the rotary cos and sin, or empty


class Call(NamedTuple):
    """The same for every batch."""

    roles: tuple[tuple[int | str, str | None], ...]  # each argument's place, and the field of `Given` that it is
    width: int
    rotated: int

    def arguments(self, *given: Any) -> tuple[list[Any], dict[str, Any]]:
        named = Given(*given)._asdict()
        values = {place: role and named[role] for place, role in self.roles}
        args = [value for place, value in values.items() if isinstance(place, int)]
        return args, {place: value for place, value in values.items() if isinstance(place, str)}


def call_of(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Call | None, Given]:
    """No call if there is more than hidden states, a mask and rotary angles."""
    places: dict[int | str, Any] = dict(enumerate(args)) | kwargs
    roles = {place: _role(value) for place, value in places.items() if place not in _UNREAD}
    named = {role: places[place] for place, role in roles.items() if role}
    x, angles = named.get("x"), named.get("angles", ())
    given = Given(x, named.get("mask"), angles)  # type: ignore[arg-type]
    if x is None or "other" in named or len(named) < sum(map(bool, roles.values())):
        return None, given
    if x.shape[:-2] != (1,) or any(each.shape[:-1] != x.shape[:-1] for each in angles):
        return None, given
    rotated = angles[0].shape[-1] if angles else 0
    return Call(tuple((place, roles.get(place)) for place in places), x.shape[-1], rotated), given


def _role(value: object) -> str | None:
    if value is None or value is False:
        return None
    if isinstance(value, tuple):
        return "angles" if len(value) == 2 and all(isinstance(each, Tensor) for each in value) else "other"
    return "x" if type(value) is Tensor else "mask" if isinstance(value, Mask) else "other"
