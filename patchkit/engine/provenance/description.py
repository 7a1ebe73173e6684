"""The one description of a live model. The model owns it, so the two die together."""

import operator
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import nn

from patchkit.engine.provenance.survey import Survey
from patchkit.engine.provenance.wrappers import inside_wrapper
from patchkit.engine.walk import walk

T = TypeVar("T")

_ATTRIBUTE = "_engine_description"
_children_of, _parameters_of = operator.attrgetter("_modules"), operator.attrgetter("_parameters")
_place_of = operator.attrgetter("dtype", "device")


class Description:
    """Its modules, which of their code is foreign, and all that has been worked out from them."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self._modules: list[nn.Module] = []
        self._children: list[Any] | None = None
        self._survey: Survey | None = None
        self.parameters: list[nn.Parameter] = []  # as of the last `refresh`, in the order of `root.parameters()`
        self._of_form: dict[Hashable, Any] = {}
        self._of_hooks: dict[Hashable, Any] = {}
        self._basis: object = None
        # Emptied when any parameter is replaced, cast or moved, or a module in a decoder layer changes.
        self.of_weights: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model, or a pickle, gets none."""
        return type(None), ()

    @property
    def modules(self) -> list[nn.Module]:
        """As they now stand, in the order of `root.modules()`. It is the same list until they change."""
        if list(map(_children_of, self._modules)) != self._children:
            self._modules = walk(self.root)
            self._children = list(map(dict, map(_children_of, self._modules)))
        return self._modules

    @property
    def survey(self) -> Survey:
        """As of the last `refresh`."""
        assert self._survey is not None
        return self._survey

    def refresh(self) -> None:
        """Call it before each pass. Whatever rested on something that has changed is forgotten."""
        modules = self.modules
        slots = parameters_in(modules)
        self.parameters = list({id(each): each for each in slots}.values())
        changes = self._survey.changes() if self._survey and self._survey.modules is modules else None
        if changes is None:
            self._survey, self._of_form = None, {}
            self._survey = Survey(modules)
        if changes is None or changes:
            self._of_hooks = {}
        size = id if "ds_id" in vars(self.root) else torch.Tensor.size  # ZeRO-3 empties weights, and refills them
        with torch._C.DisableTorchFunction():  # which may be a user's
            forms = [[*map(read, slots)] for read in (id, _place_of, size)]
        if (basis := (self.survey, self.survey.version, forms)) != self._basis:
            self._basis, self.of_weights = basis, {}

    def once(self, key: Hashable, compute: Callable[[], T], *, sees_hooks: bool = False) -> T:
        """`compute()`, kept until the model's code or settings change; and if it `sees_hooks`, until they do."""
        known = self._of_hooks if sees_hooks else self._of_form
        if key not in known:
            known[key] = compute()
        return known[key]


def description_of(model: nn.Module) -> Description:
    """Of the model inside DDP or DeepSpeed's engine, if it is. It may need a `refresh`."""
    if (found := known_description(model)) is None:
        root = inside_wrapper(model)
        found = vars(root)[_ATTRIBUTE] = Description(root)
    return found


def known_description(model: nn.Module) -> Description | None:
    """As `description_of`, but only for a model that the engine has already been asked about."""
    found = vars(root := inside_wrapper(model)).get(_ATTRIBUTE)
    return found if found is not None and found.root is root else None  # a shallow copy has the original's


def parameters_in(modules: list[nn.Module]) -> list[nn.Parameter]:
    """A tied one is there for each of its places."""
    return [p for table in filter(None, map(_parameters_of, modules)) for p in table.values() if p is not None]
