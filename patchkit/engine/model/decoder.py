"""Whether a model gives packed tokens the results that it gives padded ones.

Its config must name only known kinds of layer and back end. Then it is watched, once, on two short rows, with an
attention that looks at no other token, and without its recurrent modules. A NaN in one token must stay there, and the
rows must come out the same side by side as end to end. That is how the form of known code is learnt. It is no proof for
foreign code, which never gets this far unless the user has vouched for it.
"""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from patchkit.engine.attention import Mask, Switches
from patchkit.engine.model.describe import Model
from patchkit.engine.model.probe import attempt, once_per_model, ordinary_ids, pass_through, states_of, twin_of
from patchkit.engine.model.rows import unknown_adapter
from patchkit.engine.reasons import Reason, Why
from patchkit.engine.recurrence import is_recurrent, leaves_a_state_after_padding
from patchkit.engine.walk import walk
from patchkit.kernels.attention import Layout, packed_attention

_LAYER_KINDS = {"full_attention", "sliding_attention"}
_RECURRENT_KINDS = {"conv", "linear_attention", "mamba", "hybrid"}
_UNMIXED_KINDS = {"mlp", "moe"}
_BACKENDS = {"eager", "sdpa", "flex_attention"}
# What an attention module may pass on. The first five are honoured; stock's attention ignores the rest, or has used it
# to find sequences.
_OPTIONS = {"scaling", "dropout", "softcap", "sliding_window", "s_aux"}
_OPTIONS |= {"position_ids", "cache_position", "use_cache", "output_router_logits", "return_dict", "deterministic"}
_ROWS, _WIDTH, _PADDING, _POISONED = 2, 8, 3, 4


@dataclass(frozen=True)
class Decoder:
    flash_backend: bool  # stock takes padding out itself, and so treats masked positions in its own way
    applies_softcap: bool
    counted_positions: bool  # by default the model numbers attended tokens, not columns
    length_dependent: bool  # RoPE's scaling depends on the batch's last position
    separates_packed: bool  # stock starts a new sequence where the positions jump
    windows: tuple[int | None, ...]  # for each call of attention
    head_sizes: frozenset[int] = frozenset()
    recurrent: int = 0  # how many of its token mixers are
    feels_padding: bool = False  # one of those may have a state before its row's first token

    @property
    def narrowest_window(self) -> int | None:
        return min(filter(None, self.windows), default=None)


def decoder_of(model: Model) -> Decoder | Reason:
    found = model.watched or unknown_adapter(model) or _decoder_of(model)
    if isinstance(found, Decoder) and found.recurrent and model.has_foreign_code and _is_hooked_inside(model):
        return replace(found, feels_padding=True)
    return found


def _is_hooked_inside(model: Model) -> bool:
    """Code that treats each token alone may still add something to the zeros that a recurrent module gives padding."""
    entries = model.description.survey.entries
    return any(entries[inner].foreign for each in filter(is_recurrent, entries) for inner in walk(each)[1:])


def keeps_rows_apart(model: Model) -> bool:
    """Whether a padded row is known to give the same results whichever rows it runs beside.

    In transformers 4, a recurrent layer does not: it ignores the mask of a row that runs alone.
    """
    return isinstance(decoder_of(model), Decoder)


@once_per_model
def _decoder_of(model: Model) -> Decoder | Reason:
    config, backend = model.config, model.config._attn_implementation
    kinds, recurrent = getattr(config, "layer_types", None) or (), [*filter(is_recurrent, model.description.modules)]
    is_covered = recurrent and len(recurrent) >= sum(kind in _RECURRENT_KINDS for kind in kinds)
    if unknown := set(kinds) - _LAYER_KINDS - (_RECURRENT_KINDS | _UNMIXED_KINDS if is_covered else set()):
        return Why.LAYER_TYPES(model=model.name, types=", ".join(sorted(map(str, unknown))))
    if backend not in _BACKENDS and ("flash" not in backend or "paged" in backend):
        return Why.ATTENTION_BACKEND(backend=backend)
    if getattr(config, "attn_temperature_tuning", False):  # by the place in the row, too far along for a short one
        return Why.MIXES_TOKENS(model=model.name)
    with twin_of(model) as (twin, twins):
        found = attempt(lambda: _watch(model, twin, Switches.of(twins[model.scope.decoder], None), backend))
    return Why.PROBE_FAILED(model=model.name, what="attention", error=found) if isinstance(found, Exception) else found


def ignores_zeros_for(model: Model, name: str) -> bool:
    """Whether zeros for that input of a packable model are as none. In PaliGemma they mark what is not causal."""

    def compare(twin: Model, switches: Switches) -> bool:
        ids = ordinary_ids(model, _ROWS, _WIDTH)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        plain, marked = (Watcher(twin, switches, False, **inputs, **more) for more in ({}, {name: ids * 0}))
        return not marked.unknown_attention(model.name, False) and all(map(torch.equal, plain.seen, marked.seen))

    def watch() -> bool:
        with twin_of(model) as (twin, twins):
            return attempt(lambda: compare(twin, Switches.of(twins[model.scope.decoder], None))) is True

    return model.description.once((ignores_zeros_for, name), watch)


class Watcher:
    """Runs the model with each token attending to itself alone, and notes what attention was asked to do."""

    def __init__(self, twin: Model, switches: Switches, poison: bool, **inputs: Tensor) -> None:
        self.calls: list[tuple[Mask, nn.Module, dict[str, Any]]] = []
        self.shapes: list[tuple[int, int, int, int]] = []
        self.seen: list[Tensor] = []  # queries and keys, and last the final hidden states, each [tokens, ...]
        embeddings = twin.inner.get_input_embeddings()
        with contextlib.ExitStack() as stack, torch.no_grad():
            stack.enter_context(switches.redirected(self._attend, pass_through))
            if poison:
                stack.enter_context(embeddings.register_forward_hook(self._poison))
            self.seen.append(states_of(twin, inputs | {"use_cache": False}).flatten(0, 1))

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

    def unknown_attention(self, name: str, flash_backend: bool, has_images: bool = False) -> Reason | None:
        for mask, module, options in self.calls:
            if unknown := mask.unknown_terms or ["two-way blocks"] * (not has_images and mask.has_blocks()):
                return Why.ATTENTION_MASK(model=name, terms=", ".join(unknown))
            if unknown := sorted(options.keys() - _OPTIONS):
                return Why.ATTENTION_OPTIONS(
                    model=name, options=f"an option that patchkit does not know ({', '.join(unknown)})"
                )
            if not getattr(module, "is_causal", True):
                return Why.NOT_CAUSAL(model=name)
            if flash_backend and options.get("sliding_window") != mask.window:
                return Why.ATTENTION_WINDOWS(model=name)
        return None if self.calls else Why.ATTENTION_INTERFACE(model=name)

    def keeps_the_poison_in_place(self, attended: Tensor) -> bool:
        poisoned = self.seen[-1].isnan().any(-1) & attended
        return poisoned.nonzero().flatten().tolist() == [_POISONED]

    def agrees_with(self, other: "Watcher", attended: Tensor) -> bool:
        tolerance = 1e-4 if all(seen.dtype == torch.float32 for seen in self.seen) else 2e-2
        for ours, theirs in zip(self.seen, other.seen, strict=True):
            ours, theirs = (seen[attended].float().nan_to_num() for seen in (ours, theirs))
            if not (ours - theirs).norm() <= tolerance * theirs.norm():
                return False
        return True


def _watch(model: Model, twin: Model, switches: Switches, backend: str) -> Decoder | Reason:
    decoder, device = model.scope.decoder, model.device
    poison = not any(entry.in_class for entry in model.description.survey.entries.values())  # it may keep statistics
    ids = ordinary_ids(model, _ROWS, _WIDTH)
    mask = torch.ones_like(ids)
    mask[1, :_PADDING] = 0
    padded = Watcher(twin, switches, poison, input_ids=ids, attention_mask=mask)
    if reason := padded.unknown_attention(model.name, backend not in _BACKENDS):
        return reason

    def end_to_end(positions: Tensor, **inputs: Tensor) -> Watcher:
        return Watcher(twin, switches, poison, input_ids=ids.view(1, -1), position_ids=positions.view(1, -1), **inputs)

    columns, ones = torch.arange(_WIDTH, device=device).repeat(_ROWS), torch.ones_like(ids).view(1, -1)
    flat = end_to_end(columns, attention_mask=ones)
    real = mask.flatten() != 0
    if poison and not (padded.keeps_the_poison_in_place(real) and flat.keeps_the_poison_in_place(ones[0] != 0)):
        return Why.MIXES_TOKENS(model=model.name)
    counted = not flat.agrees_with(padded, real)
    if counted and not end_to_end((mask.cumsum(1) - 1).clamp(min=0), attention_mask=ones).agrees_with(padded, real):
        return Why.MIXES_TOKENS(model=model.name)

    if any("s_aux" in options for *_, options in padded.calls) and not _may_apply_sinks(backend, device):
        return Why.ATTENTION_OPTIONS(model=model.name, options=f"sinks, which {backend} attention may ignore")
    softcaps = {True} if backend not in ("eager", "sdpa") else _softcap_readings(padded, backend, device)
    if not softcaps:
        return Why.NOT_SOFTMAX(model=model.name, backend=backend)
    rope_types = " ".join(str(vars(module).get("rope_type")) for module in decoder.modules())
    return Decoder(
        flash_backend=backend not in _BACKENDS,
        applies_softcap=True in softcaps,
        counted_positions=counted,
        length_dependent="dynamic" in rope_types or "longrope" in rope_types,
        separates_packed=all("packed_sequence_mask_function" in m.terms for m, *_ in end_to_end(columns).calls),
        windows=tuple(mask.window for mask, *_ in padded.calls),
        head_sizes=frozenset(shape[2] for shape in padded.shapes),
        recurrent=len(switches.recurrent),
        feels_padding=any(map(leaves_a_state_after_padding, switches.recurrent)),
    )


def _may_apply_sinks(backend: str, device: torch.device) -> bool:
    """Eager attention is then put to the test. SDPA drops them, and a flash kernel may drop them or their gradient.

    Flex attention is too slow to compile for a test. From transformers 4.57 it rescales its output, but not on a CPU.
    """
    if backend != "flex_attention":
        return backend == "eager"
    return device.type != "cpu" and "logsumexp" in inspect.unwrap(ALL_ATTENTION_FUNCTIONS[backend]).__code__.co_names


def _softcap_readings(watcher: Watcher, backend: str, device: torch.device) -> set[bool]:
    """Which of applying a softcap and dropping it reproduce stock's attention, for one query, in every layer.

    Any sinks must count under either.
    """
    readings, generator = {True, False}, torch.Generator().manual_seed(0)
    tokens = torch.arange(_WIDTH).numpy()
    layout = Layout([1], [tokens], tokens[::-1].copy(), device)  # the query is the first token, and the last column
    for (_, module, options), (heads, key_heads, size, value_size) in zip(watcher.calls, watcher.shapes, strict=True):
        shapes = (1, heads, size), (_WIDTH, key_heads, size), (_WIDTH, key_heads, value_size)
        q, k, v = (torch.randn(shape, generator=generator).to(device) for shape in shapes)
        asked: dict[str, Any] = {name: options[name] for name in ("scaling", "softcap") if name in options}
        q = q * asked.get("softcap", 1) / (asked.get("scaling", size**-0.5) * size**0.5)  # scores that a cap bends
        if "s_aux" in options:  # about as heavy as all the keys, whatever the model's own weigh
            asked["s_aux"] = torch.randn(heads, generator=generator).to(device) + max(asked.get("softcap", 0), 2)
        with torch.autocast(device.type, enabled=False):
            with _holding(module, options.get("s_aux"), asked.get("s_aux")):
                theirs = _stock_attention(module, backend, (x.transpose(0, 1)[None] for x in (q, k, v)), asked)
            for applies in list(readings):
                softcap = asked.get("softcap") if applies else None
                ours, _ = packed_attention(
                    q, k, v, layout, scale=asked.get("scaling"), softcap=softcap, sinks=asked.get("s_aux")
                )
                if not (ours - theirs).norm() <= 2e-2 * ours.norm():  # loose enough for TF32
                    readings.remove(applies)
    return readings


@contextlib.contextmanager
def _holding(twin: nn.Module, parameter: Tensor | None, other: Any) -> Iterator[None]:
    """Eager attention reads the sinks from its module, and not from its options."""
    own = twin._parameters
    twin._parameters = {name: other if each is parameter else each for name, each in own.items()}
    try:
        yield
    finally:
        twin._parameters = own


def _stock_attention(module: nn.Module, backend: str, tensors: Iterable[Tensor], options: dict[str, Any]) -> Tensor:
    source = inspect.unwrap(type(module).forward).__globals__
    function = source["eager_attention_forward"] if backend == "eager" else ALL_ATTENTION_FUNCTIONS[backend]
    return function(module, *tensors, None, dropout=0.0, **options)[0].flatten(0, 1)
