"""The preference and distillation losses as modules: options go to the constructor, and tensors to `forward`."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from patchkit.kernels.losses import preference
from patchkit.kernels.losses.configured import Configured
from patchkit.kernels.losses.distillation import DistillationOutput, linear_distillation_loss
from patchkit.kernels.losses.preference import KTOOutput, PreferenceOutput

Output = TypeVar("Output")


class _LinearLoss(Configured, Generic[Output]):
    _function: Callable[..., Output]

    def __init__(self, **options: Any) -> None:
        super().__init__(self._function, options)

    def forward(self, *args: Any, **options: Any) -> Output:
        return self._function(*args, **self.keywords(options))


class LinearDPOLoss(_LinearLoss[PreferenceOutput]):
    """`linear_dpo_loss`, with these options unless a call gives others."""

    _function = staticmethod(preference.linear_dpo_loss)


class LinearCPOLoss(_LinearLoss[PreferenceOutput]):
    """`linear_cpo_loss`, with these options unless a call gives others."""

    _function = staticmethod(preference.linear_cpo_loss)


class LinearSimPOLoss(_LinearLoss[PreferenceOutput]):
    """`linear_simpo_loss`, with these options unless a call gives others."""

    _function = staticmethod(preference.linear_simpo_loss)


class LinearORPOLoss(_LinearLoss[PreferenceOutput]):
    """`linear_orpo_loss`, with these options unless a call gives others."""

    _function = staticmethod(preference.linear_orpo_loss)


class LinearKTOLoss(_LinearLoss[KTOOutput]):
    """`linear_kto_loss`, with these options unless a call gives others."""

    _function = staticmethod(preference.linear_kto_loss)


class LinearDistillationLoss(_LinearLoss[DistillationOutput]):
    """`linear_distillation_loss`, with these options unless a call gives others."""

    _function = staticmethod(linear_distillation_loss)
