"""Randomness in a model's training forward. Dropout may draw other numbers than stock's; nothing else may."""

from contextlib import AbstractContextManager

import torch
from torch import nn

from patchkit.engine.description import all_modules
from patchkit.replacements.models.eligibility import Body
from patchkit.replacements.models.probing import once_per_model, ordinary_ids, states_of, twin_of
from patchkit.replacements.outcomes import Decline
from patchkit.replacements.planning.adapters import unknown_adapter

_QUIET = frozenset({nn.Linear, nn.Identity, nn.ModuleDict, nn.ParameterDict})  # most of a LoRA model's modules


def has_dropout(model: nn.Module) -> bool:
    return model.training and any(_drops(module) for module in all_modules(model) if type(module) not in _QUIET)


def _drops(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return module.training and module.p > 0
    rates = (v for name, v in vars(module).items() if type(v) is float and ("drop" in name or "jitter" in name))
    return module.training and any(rates)


def pins_rows(parts: Body) -> Decline | None:
    """Why every row must run, padded and where it is. Mostly it is noise that follows a token's place in the batch."""
    model = parts.language_model
    if decline := parts.watched or unknown_adapter(parts) or (_counts_rows(parts) if model.training else None):
        return decline
    if model.training and _trains_separate_experts(parts):
        return Decline("which experts get a gradient, and so a weight decay, depends on the padding", expected=True)
    if model.training and _is_random(parts):
        return Decline(f"{type(model).__name__} draws random numbers for each token in training", expected=True)
    return None


@once_per_model
def _counts_rows(parts: Body) -> Decline | None:
    """The settings of known modules under which a token's result, or a gradient, depends on the others in the batch."""
    for state in map(vars, parts.description.modules):
        if state.get("neftune_noise_alpha"):
            return Decline("NEFTune's noise depends on the padded batch", expected=True)
        if state.get("layerdrop"):
            return Decline("LayerDrop leaves out the same layers for a whole batch", expected=True)
        if "n_power_iterations" in state:
            return Decline("spectral normalisation takes a step in every pass", expected=True)
        if "padding_idx" in state and any(map(state.get, ("sparse", "scale_grad_by_freq", "max_norm"))):
            return Decline("an embedding's gradient or weights depend on which ids the batch has", expected=True)
    return None


@once_per_model
def _separate_experts(parts: Body) -> list[nn.Module]:
    lists = (module._modules.get("experts") for module in parts.description.modules)
    return [each for each in lists if isinstance(each, nn.ModuleList)]


def _trains_separate_experts(parts: Body) -> bool:
    """As in transformers 4, where an expert that no token reaches has a gradient of None."""
    return any(p.requires_grad for each in _separate_experts(parts) for p in each.parameters())


def separate_random_state(device: torch.device) -> AbstractContextManager[None]:
    return (
        torch.random.fork_rng([]) if device.type == "cpu" else torch.random.fork_rng([device], device_type=device.type)
    )


@once_per_model
def _is_random(parts: Body) -> bool:
    """With dropout on there is no telling, and no same random state to keep."""
    if has_dropout(parts.root):
        return False
    device = parts.device

    def state() -> torch.Tensor:
        return torch.get_device_module(device).get_rng_state(device) if device.type != "cpu" else torch.get_rng_state()

    def run(width: int) -> torch.Tensor:
        return states_of(twin, {"input_ids": ordinary_ids(parts, 1, width), "use_cache": False})

    with twin_of(parts, training=True) as (twin, _), torch.no_grad():
        with separate_random_state(device):
            before, first, after = state(), run(32), state()
            if torch.equal(before, after):
                return False
            if not torch.equal(first, run(32)):
                return True
        with separate_random_state(device):  # the draws change nothing, but tokens may count
            run(8)
            return not torch.equal(after, state())
