"""Look inside the wrappers that PEFT puts around a head, as its adapters are now switched."""

from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor, nn

from patchkit.engine.model.fsdp import is_sharded

_SAVED, _AROUND_TOKENS = "peft.utils.other.ModulesToSaveWrapper", "peft.utils.other.TrainableTokensWrapper"
_LORA, _TOKENS = "peft.tuners.lora.layer.Linear", "peft.tuners.trainable_tokens.layer.TrainableTokensLayer"


class HeadLora(NamedTuple):
    """Adds scale * dropout(x) @ a.T @ b.T"""

    a: Tensor
    b: Tensor
    scale: float
    dropout: float


class Tokens(NamedTuple):
    """These `vectors` stand in the place of those rows of the weight."""

    ids: list[int]
    vectors: Tensor


class HeadParts(NamedTuple):
    linear: nn.Linear  # or, unless the model's description has accepted it, any module that is not understood
    adapters: tuple[HeadLora, ...] = ()
    tokens: Tokens | None = None

    @property
    def tensors(self) -> list[Tensor]:
        """All that a call reads."""
        trained = [self.tokens.vectors] if self.tokens else [x for each in self.adapters for x in (each.a, each.b)]
        return [*self.linear.parameters(), *trained]


def kind_of(module: object) -> str:
    """Its class's full name, from before FSDP gave it a subclass."""
    kind = type(module).__bases__[-1] if is_sharded(module) else type(module)
    return f"{kind.__module__}.{kind.__name__}"


def parts_of(head: Any) -> HeadParts:
    """Whether a wrapper is understood does not depend on its being disabled, so a reference takes the policy's path."""
    kind = kind_of(head)
    if kind == _SAVED:
        names = [] if head.disable_adapters else head.active_adapters
        is_saved = names and all(name in head.modules_to_save for name in names)
        return parts_of(head.modules_to_save[names[0]] if is_saved else head.original_module)
    if kind == _AROUND_TOKENS:
        return parts_of(head.token_adapter)
    if kind == _LORA and (adapters := _adapters_of(head)) is not None:
        return HeadParts(head.base_layer, () if head.disable_adapters else adapters)
    if kind == _TOKENS and not head.merged:
        names = [name for name in head.active_adapters if name in head.trainable_tokens_delta]
        found = [Tokens(list(head.token_indices[name]), head.trainable_tokens_delta[name]) for name in names]
        if len(found) <= 1 and all(0 < len(each.ids) == len(set(each.ids)) for each in found):
            return HeadParts(head.base_layer, tokens=None if head.disable_adapters or not found else found[0])
    return HeadParts(head)


def _adapters_of(layer: Any) -> tuple[HeadLora, ...] | None:
    """None unless the active ones are all plain LoRA."""
    if layer.merged:
        return None
    adapters = []
    for name in (name for name in layer.active_adapters if name in layer.lora_A):
        a, b, dropout, scale = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name], layer.scaling[name]
        is_plain = type(a) is type(b) is nn.Linear and a.bias is b.bias is None and isinstance(scale, Real)
        if not is_plain or name in layer.lora_variant or type(dropout) not in (nn.Dropout, nn.Identity):
            return None
        rate = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
        adapters.append(HeadLora(a.weight, b.weight, float(scale), rate))
    return tuple(adapters)


def shows_its_adapters(head: nn.Module) -> bool:
    """Whether its attributes `weight` and `bias` are all that a call applies. A trainer's own head reads only those."""
    parts = parts_of(head)
    return not parts.adapters and (not parts.tokens or (kind_of(head) == _AROUND_TOKENS and hasattr(head, "bias")))


def token_layers(modules: list[nn.Module]) -> list[Any]:
    """Each call of one uploads its ids, and copies its whole weight to put the trained tokens in."""
    return [module for module in modules if type(module).__name__ == "TrainableTokensLayer"]
