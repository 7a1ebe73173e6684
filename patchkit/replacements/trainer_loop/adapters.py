"""Switch PEFT's adapters off for a reference pass, without its report on every layer."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from patchkit.replacements.models.walking import all_modules
from patchkit.replacements.overriding import overridden


class _Status:
    """PEFT's status of a model. It takes longer to make than the pass, and all that is read of it is `enabled`."""

    def __init__(self, model: Any) -> None:
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils.other import AuxiliaryTrainingWrapper

        self._make = functools.cache(lambda: type(model).get_model_status(model))
        modules = all_modules(model)
        kinds = {
            kind for kind in set(map(type, modules)) if issubclass(kind, BaseTunerLayer | AuxiliaryTrainingWrapper)
        }
        if {module.disable_adapters for module in modules if type(module) in kinds} == {False}:
            self.enabled = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._make(), name)


@contextlib.contextmanager
def without_adapters(model: Any) -> Iterator[None]:
    """`model.disable_adapter()`."""
    with contextlib.ExitStack() as stack:
        with overridden(model, "get_model_status", functools.partial(_Status, model)):
            stack.enter_context(model.disable_adapter())
        yield
