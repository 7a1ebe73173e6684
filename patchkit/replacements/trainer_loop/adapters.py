"""Switch PEFT's adapters off for a reference pass, without its report on every layer."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from patchkit.engine.description import all_modules
from patchkit.engine.origins import is_foreign
from patchkit.engine.overrides import overridden
from patchkit.replacements.models.eligibility import is_too_old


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
    status = getattr(model, "get_model_status", None)
    is_pefts = status and not is_foreign(status) and not is_too_old(sys.modules["peft"].__version__)
    quick = overridden(model, "get_model_status", functools.partial(_Status, model))
    with contextlib.ExitStack() as stack:
        with quick if is_pefts else contextlib.nullcontext():
            stack.enter_context(model.disable_adapter())
        yield
