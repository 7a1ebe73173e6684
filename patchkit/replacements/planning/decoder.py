"""Whether a model gives packed tokens the results that it gives padded ones.

Its config must name only known kinds of layer and back end. Then it is watched, once, on two short rows, with a
stand-in for attention that looks at no other token. A NaN in one token must stay there, and the rows must come out the
same side by side as end to end. That is how the form of known code is learnt. It is no proof for foreign code, which
never gets this far unless the user has vouched for it.
"""

import contextlib
import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from patchkit.kernels.attention import Layout, packed_attention
from patchkit.replacements.models.eligibility import Body, under
from patchkit.replacements.models.probing import once_per_model, ordinary_ids, states_of, twin_of
from patchkit.replacements.outcomes import Decline
from patchkit.replacements.planning.adapters import unknown_adapter
from patchkit.replacements.planning.redirection import Mask, Switches

_LAYER_KINDS = {"full_attention", "sliding_attention"}
_RECURRENT_KINDS = {"conv", "linear_attention", "mamba", "hybrid"}
_BACKENDS = {"eager", "sdpa", "flex_attention"}
# What an attention module may pass on. The first four are honoured; stock's attention ignores the rest, or has used it
# to find sequences.
_OPTIONS = {"scaling", "dropout", "softcap", "sliding_window"}
_OPTIONS |= {"position_ids", "cache_position", "use_cache", "output_router_logits", "return_dict", "deterministic"}
_ROWS, _WIDTH, _PADDING, _POISONED = 2, 8, 3, 4


@dataclass(frozen=True)
class LayerCall:
    """The call of a layer that gets only hidden states, a mask, rotary angles, and keywords that say nothing more."""

    hidden_size: int
    rotated_size: int
    keywords: tuple[str, ...]

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "LayerCall | None":
        given = {name for name, value in kwargs.items() if value is not None and value is not False}
        angles = kwargs.get("position_embeddings")
        if len(args) != 1 or given - {"position_ids", "cache_position"} != {"attention_mask", "position_embeddings"}:
            return None
        if not isinstance(kwargs["attention_mask"], Mask) or not isinstance(angles, tuple) or len(angles) != 2:
            return None
        if any(getattr(part, "shape", ())[:-1] != args[0].shape[:-1] for part in angles):
            return None
        return cls(args[0].shape[-1], angles[0].shape[-1], tuple(kwargs))


@dataclass(frozen=True)
class Decoder:
    switches: Switches
    flash_backend: bool  # stock takes padding out itself, and so treats masked positions in its own way
    applies_softcap: bool
    counted_positions: bool
    length_dependent: bool  # RoPE's scaling depends on the batch's last position
    separates_packed: bool  # stock starts a new sequence where the positions jump
    narrowest_window: int | None
    layer_calls: dict[nn.Module, LayerCall | None]


def decoder_of(parts: Body, trainer: Any) -> Decoder | Decline:
    return under(trainer, parts).watched or unknown_adapter(parts) or _decoder_of(parts)


def keeps_rows_apart(parts: Body, trainer: Any) -> bool:
    """Whether a padded row is known to give the same results whichever rows it runs beside."""
    kinds = set(getattr(parts.language_model.config.get_text_config(), "layer_types", None) or ())
    is_hybrid = bool(kinds & _RECURRENT_KINDS) and kinds <= _LAYER_KINDS | _RECURRENT_KINDS
    return is_hybrid or isinstance(decoder_of(parts, trainer), Decoder)


@once_per_model
def _decoder_of(parts: Body) -> Decoder | Decline:
    model, name = parts.language_model, type(parts.language_model).__name__
    config = model.config.get_text_config()
    backend = config._attn_implementation
    if unknown := set(getattr(config, "layer_types", None) or ()) - _LAYER_KINDS:
        return Decline(f"{name} has layers of type {', '.join(sorted(map(str, unknown)))}")
    if backend not in _BACKENDS and ("flash" not in backend or "paged" in backend):
        return Decline(f"patchkit does not know the attention back end {backend!r}")
    if getattr(config, "attn_temperature_tuning", False):  # too far along for a short row to show
        return Decline(f"{name} scales its queries by their place in the row, and not by position_ids")
    try:
        with twin_of(parts) as (twin, twins):
            found = _watch(parts, twin, twins, backend)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        found = f"does not attend through transformers' attention interface alone ({error})"
    return Decline(f"{name} {found}") if isinstance(found, str) else found


class _Watcher:
    """Runs the model with each token attending to itself alone, and notes what attention was asked to do."""

    def __init__(self, twin: Body, switches: Switches, poison: bool, **inputs: Tensor) -> None:
        self.calls: list[tuple[Mask, nn.Module, dict[str, Any]]] = []
        self.shapes: list[tuple[int, int, int, int]] = []
        self.seen: list[Tensor] = []  # queries and keys, and last the final hidden states, each [tokens, ...]
        embeddings = twin.language_model.get_input_embeddings()
        self.layer_calls: dict[nn.Module, LayerCall | None] = {}
        with contextlib.ExitStack() as stack, torch.no_grad():
            stack.enter_context(switches.redirected(self._attend))
            if poison:
                stack.enter_context(embeddings.register_forward_hook(self._poison))
            for layer in switches.layers:
                if isinstance(layer, GradientCheckpointingLayer):
                    stack.enter_context(layer.register_forward_pre_hook(self._on_layer, with_kwargs=True))
            self.seen.append(states_of(twin, inputs | {"use_cache": False}).flatten(0, 1))

    def _on_layer(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.layer_calls[layer] = LayerCall.of(args, kwargs)

    @staticmethod
    def _poison(_module: nn.Module, _args: Any, embedded: Tensor) -> Tensor:
        poisoned = embedded.clone()
        poisoned[0, _POISONED] = torch.nan
        return poisoned

    def _attend(self, mask: Mask, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, given: dict[str, Any]) -> Tensor:
        options = {name: value for name, value in given.items() if value is not None and value is not False}
        options.pop("is_causal", None)
        self.calls.append((mask, module, options | ({"is_causal": False} if given.get("is_causal") is False else {})))
        self.shapes.append((q.shape[1], k.shape[1], q.shape[3], v.shape[3]))
        self.seen += [x.transpose(1, 2).flatten(0, 1) for x in (q, k)]
        return v.transpose(1, 2).repeat_interleave(q.shape[1] // k.shape[1], dim=2)

    def unknown_attention(self, flash_backend: bool) -> str | None:
        for mask, module, options in self.calls:
            if unknown := mask.unknown_terms:
                return f"masks its attention with {', '.join(unknown)}"
            if unknown := sorted(options.keys() - _OPTIONS):
                return f"passes {', '.join(unknown)} to its attention"
            if not getattr(module, "is_causal", True):
                return "has attention that is not causal"
            if flash_backend and options.get("sliding_window") != mask.window:
                return "gives its mask and its attention different windows"
        return None if self.calls else "does not attend through transformers' attention interface"

    def keeps_the_poison_in_place(self, attended: Tensor) -> bool:
        poisoned = self.seen[-1].isnan().any(-1) & attended
        return poisoned.nonzero().flatten().tolist() == [_POISONED]

    def agrees_with(self, other: "_Watcher", attended: Tensor) -> bool:
        tolerance = 1e-4 if all(seen.dtype == torch.float32 for seen in self.seen) else 2e-2
        for ours, theirs in zip(self.seen, other.seen, strict=True):
            ours, theirs = (seen[attended].float().nan_to_num() for seen in (ours, theirs))
            if not (ours - theirs).norm() <= tolerance * theirs.norm():
                return False
        return True


def _watch(parts: Body, twin: Body, twins: dict[nn.Module, Any], backend: str) -> Decoder | str:
    decoder, device = parts.scope.decoder, parts.device
    switches = Switches.of(twins[decoder])
    poison = not any(entry.in_class for entry in parts.description.survey.entries.values())  # it may keep statistics
    ids = ordinary_ids(parts, _ROWS, _WIDTH)
    mask = torch.ones_like(ids)
    mask[1, :_PADDING] = 0
    padded = _Watcher(twin, switches, poison, input_ids=ids, attention_mask=mask)
    if reason := padded.unknown_attention(backend not in _BACKENDS):
        return reason

    def end_to_end(positions: Tensor, **inputs: Tensor) -> _Watcher:
        return _Watcher(twin, switches, poison, input_ids=ids.view(1, -1), position_ids=positions.view(1, -1), **inputs)

    columns, ones = torch.arange(_WIDTH, device=device).repeat(_ROWS), torch.ones_like(ids).view(1, -1)
    flat = end_to_end(columns, attention_mask=ones)
    real = mask.flatten() != 0
    if poison and not (padded.keeps_the_poison_in_place(real) and flat.keeps_the_poison_in_place(ones[0] != 0)):
        return "has layers that mix tokens outside attention"
    counted = not flat.agrees_with(padded, real)
    if counted and not end_to_end((mask.cumsum(1) - 1).clamp(min=0), attention_mask=ones).agrees_with(padded, real):
        return "mixes tokens outside attention, or does not take their positions from position_ids"

    softcaps = {True} if backend not in ("eager", "sdpa") else _softcap_readings(padded, backend, device)
    if not softcaps:
        return f"has {backend} attention that is not a plain softmax"
    rope_types = " ".join(str(vars(module).get("rope_type")) for module in decoder.modules())
    return Decoder(
        Switches.of(decoder),
        flash_backend=backend not in _BACKENDS,
        applies_softcap=True in softcaps,
        counted_positions=counted,
        length_dependent="dynamic" in rope_types or "longrope" in rope_types,
        separates_packed=all("packed_sequence_mask_function" in m.terms for m, *_ in end_to_end(columns).calls),
        narrowest_window=min(filter(None, (mask.window for mask, *_ in padded.calls)), default=None),
        layer_calls=_in_order(flat.layer_calls, twins),
    )


def _in_order(
    calls: dict[nn.Module, LayerCall | None], twins: dict[nn.Module, Any]
) -> dict[nn.Module, LayerCall | None]:
    """By the model's own layers, as they were called."""
    originals = {twin: module for module, twin in twins.items()}
    return {originals[layer]: call for layer, call in calls.items()}


def _softcap_readings(watcher: _Watcher, backend: str, device: torch.device) -> set[bool]:
    """Which of applying a softcap and dropping it reproduce stock's attention, for one query, in every layer."""
    readings, generator = {True, False}, torch.Generator().manual_seed(0)
    tokens = torch.arange(_WIDTH).numpy()
    layout = Layout([1], [tokens], tokens[::-1].copy(), device)  # the query is the first token, and the last column
    for (_, module, options), (heads, key_heads, size, value_size) in zip(watcher.calls, watcher.shapes, strict=True):
        shapes = (1, heads, size), (_WIDTH, key_heads, size), (_WIDTH, key_heads, value_size)
        q, k, v = (torch.randn(shape, generator=generator).to(device) for shape in shapes)
        asked: dict[str, Any] = {name: options[name] for name in ("scaling", "softcap") if name in options}
        q = q * asked.get("softcap", 1) / (asked.get("scaling", size**-0.5) * size**0.5)  # scores that a cap bends
        with torch.autocast(device.type, enabled=False):
            theirs = _stock_attention(module, backend, (x.transpose(0, 1)[None] for x in (q, k, v)), asked)
            for applies in list(readings):
                softcap = asked.get("softcap") if applies else None
                ours, _ = packed_attention(q, k, v, layout, scale=asked.get("scaling"), softcap=softcap)
                if not (ours - theirs).norm() <= 2e-2 * ours.norm():  # loose enough for TF32
                    readings.remove(applies)
    return readings


def _stock_attention(module: nn.Module, backend: str, tensors: Iterable[Tensor], options: dict[str, Any]) -> Tensor:
    source = inspect.unwrap(type(module).forward).__globals__
    function = source["eager_attention_forward"] if backend == "eager" else ALL_ATTENTION_FUNCTIONS[backend]
    return function(module, *tensors, None, dropout=0.0, **options)[0].flatten(0, 1)
