"""The losses as modules. Each takes its function's options, keeps them as attributes, and is called like it."""

from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from patchkit.kernels.head.api import TokenScores
from patchkit.kernels.losses import preference
from patchkit.kernels.losses.cross_entropy import cross_entropy, linear_cross_entropy
from patchkit.kernels.losses.distillation import DistillationOutput, linear_distillation_loss
from patchkit.kernels.losses.grpo import GRPOOutput, grpo_loss, linear_grpo_loss
from patchkit.kernels.losses.logits import selective_log_softmax
from patchkit.kernels.losses.options import check_names

Output = TypeVar("Output")


class _Loss(Generic[Output], nn.Module):  # after DeepSpeed's zero.Init, Module hides later bases' __init_subclass__
    """Tensors among the options are buffers, which follow the module's device but stay out of its state dict."""

    _function: Any

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if cls.__doc__ is None and "_function" in vars(cls):
            cls.__doc__ = f"`{cls._function.__name__}`, with these options unless a call gives others."

    def __init__(self, **options: Any) -> None:
        super().__init__()
        check_names(options, self._function.option_names)
        for name, value in options.items():
            if isinstance(value, Tensor):
                self.register_buffer(name, value, persistent=False)
            else:
                setattr(self, name, value)

    def _options(self) -> dict[str, Any]:
        held = vars(self) | self._buffers | self._parameters
        return {name: held[name] for name in self._function.option_names if name in held}

    def forward(self, *args: Any, **keywords: Any) -> Output:
        return self._function(*args, **self._options() | keywords)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={x!r}" for name, x in self._options().items() if not isinstance(x, Tensor))


class SelectiveLogSoftmax(_Loss[TokenScores]):
    _function = staticmethod(selective_log_softmax)


class CrossEntropyLoss(_Loss[Tensor]):
    _function = staticmethod(cross_entropy)


class LinearCrossEntropyLoss(_Loss[Tensor]):
    _function = staticmethod(linear_cross_entropy)


class GRPOLoss(_Loss[GRPOOutput]):
    _function = staticmethod(grpo_loss)


class LinearGRPOLoss(_Loss[GRPOOutput]):
    _function = staticmethod(linear_grpo_loss)


class LinearDPOLoss(_Loss[preference.PreferenceOutput]):
    _function = staticmethod(preference.linear_dpo_loss)


class LinearCPOLoss(_Loss[preference.PreferenceOutput]):
    _function = staticmethod(preference.linear_cpo_loss)


class LinearSimPOLoss(_Loss[preference.PreferenceOutput]):
    _function = staticmethod(preference.linear_simpo_loss)


class LinearORPOLoss(_Loss[preference.PreferenceOutput]):
    _function = staticmethod(preference.linear_orpo_loss)


class LinearKTOLoss(_Loss[preference.KTOOutput]):
    _function = staticmethod(preference.linear_kto_loss)


class LinearDistillationLoss(_Loss[DistillationOutput]):
    _function = staticmethod(linear_distillation_loss)
