"""The PEFT adapters that treat each token alone, by allow-list.

Watching a model cannot tell. It may be watched while its adapters are disabled for a reference pass, and some adapters
average over the batch for their backward pass only.
"""

from typing import Any

from torch import nn

from patchkit.engine.model.describe import Model
from patchkit.engine.model.probe import once_per_model
from patchkit.engine.reasons import Reason, Why

_KINDS = """
    ADALORA BEFT BOFT C3A DEFT DELORA FOURIERFT FROD GLORA GRALORA HIRA HRA IA3 LN_TUNING LOHA LOKR LORA MISS OFT OSF
    PACA PEANUT PSOFT RANDLORA ROAD SHIRA SUPERTUNING TINYLORA TRAINABLE_TOKENS UNILORA VBLORA VERA WAVEFT
"""
KINDS = frozenset(_KINDS.split())
_LORA_VARIANTS = {"DoraLinearVariant", "DoraEmbeddingVariant", "BdLoraLinearVariant", "KasaLinearVariant"}
_LORA_VARIANTS |= {"MiCALinearVariant", "MiCAEmbeddingVariant"}


def unknown_adapter(model: Model) -> Reason | None:
    configs = getattr(model.inner, "peft_config", None) or getattr(model.root, "peft_config", None)
    if not configs:
        return None
    kinds = {getattr(config.peft_type, "value", config.peft_type) for config in configs.values()}
    if unknown := sorted(kinds - KINDS | _variants(model) - _LORA_VARIANTS):
        return Why.ADAPTER_KIND(kinds=", ".join(unknown))
    return None


def adapter_switches(model: Model) -> tuple[tuple[object, ...], ...]:
    """Which adapters are on in each of PEFT's layers. A trainer switches them between calls."""
    tuners: list[Any] = model.description.once(
        adapter_switches, lambda: [*filter(_is_tuner, model.description.modules)]
    )
    return tuple([(*m.active_adapters, m.disable_adapters, getattr(m, "merged", False)) for m in tuners])


def _is_tuner(module: nn.Module) -> bool:
    kind = type(module)
    return hasattr(kind, "active_adapters") and isinstance(getattr(kind, "disable_adapters", None), property)


@once_per_model
def _variants(model: Model) -> set[str]:
    """PEFT's own. One of the user's is foreign code, like any other."""
    kinds = {type(v) for m in model.description.modules for v in vars(m).get("lora_variant", {}).values()}
    return {kind.__name__ for kind in kinds if kind.__module__.startswith("peft.")}
