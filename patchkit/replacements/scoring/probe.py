"""Learn what a model's forward does to the output of its head, by watching it once.

Config fields are no guide: models name the same transform in five ways, and some never apply the one that they name.
So the head is made to return a ramp of known values, and a scale and a cap are read from the logits that come out.
"""

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from patchkit.replacements.overriding import overridden
from patchkit.replacements.scoring.eligibility import Body, Decline, Parts
from patchkit.replacements.scoring.interception import intercepted
from patchkit.replacements.scoring.sharding import without_collectives

# Powers of two, which bfloat16 too holds exactly: small enough for any cap to be linear, large enough to saturate it.
_SMALL, _HUGE = 2.0**-14, 2.0**40
_TOLERANCE = 1e-5
_MODES = ("training", "gradient_checkpointing")
_LARGEST_STATISTIC = 2**16  # a larger buffer is a table or a quantised weight

P = ParamSpec("P")
T = TypeVar("T")
B = TypeVar("B", bound=Body)


@dataclass(frozen=True)
class Tail:
    """logits = softcap * tanh(logit_scale * head(x) / softcap), or without the cap."""

    logit_scale: float
    softcap: float | None
    reads_backbone: bool  # x is the backbone's last hidden state, untouched

    def same_transform(self, logit_scale: float, softcap: float | None) -> bool:
        pairs = (self.logit_scale, logit_scale), (self.softcap or math.inf, softcap or math.inf)
        return all(math.isclose(ours, theirs, rel_tol=_TOLERANCE) for ours, theirs in pairs)


def stand_in_logits(head: nn.Linear) -> Tensor:
    """What the rest of the forward gets in place of logits: [1, 3, vocabulary], a small value, a huge one, a ramp."""
    ramp = torch.empty(1, 3, head.out_features, dtype=torch.float32, device=head.weight.device)
    ramp[0, 0], ramp[0, 1] = _SMALL, _HUGE
    torch.linspace(-200, 200, head.out_features, out=ramp[0, 2])
    return ramp


class _Watcher:
    def __init__(self, head: nn.Linear) -> None:
        self.head = head
        self.head_inputs: list[Tensor] = []
        self.backbone_output: Any = None
        self.logits: Any = None

    def on_backbone(self, _module: nn.Module, _args: Any, output: Any) -> None:
        self.backbone_output = getattr(output, "last_hidden_state", self.backbone_output)

    def on_head(self, hidden: Tensor) -> Tensor:
        self.head_inputs.append(hidden)
        torch.set_grad_enabled(True)  # until `on_output`, so that a trained parameter in the tail shows
        return stand_in_logits(self.head)

    def on_output(self, output: Any) -> None:
        torch.set_grad_enabled(False)
        self.logits = getattr(output, "logits", None)


def once_per_model(probe: Callable[Concatenate[B, P], T]) -> Callable[Concatenate[B, P], T]:
    """Probe a model when it is first seen, and again if one of its settings, or a keyword argument, has changed."""
    known: weakref.WeakKeyDictionary[nn.Module, tuple[object, T]] = weakref.WeakKeyDictionary()

    def cached(parts: B, /, *args: P.args, **kwargs: P.kwargs) -> T:
        holders = parts.language_model, parts.language_model.config.get_text_config()
        settings = [{k: v for k, v in vars(holder).items() if type(v) in (int, float, str)} for holder in holders]
        if parts.root not in known or known[parts.root][0] != (settings, kwargs):
            known[parts.root] = (settings, kwargs), probe(parts, *args, **kwargs)
        return known[parts.root][1]

    return cached


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module, evaluating: bool = True) -> Iterator[None]:
    """Undo what a forward does to a model: dynamic RoPE rescales itself, and a quantiser's observer keeps a range.

    In evaluation mode it also draws no random numbers. No other rank waits for it.
    """
    kept: list[tuple[dict[str, Any], dict[str, Any]]] = []
    for module in model.modules():
        state = vars(module)
        numbers = {k: v for k, v in state.items() if type(v) in (int, float, Tensor) or k in _MODES}
        kept += (state, numbers), (module._buffers, dict(module._buffers))
        module.training &= not evaluating
        if state.get("gradient_checkpointing") is True:  # PEFT would leave hooks for a backward pass to remove
            state["gradient_checkpointing"] = False
    values = [(b, b.clone()) for b in model.buffers() if b.numel() <= _LARGEST_STATISTIC and not b.is_meta]
    try:
        with without_collectives(model):
            yield
    finally:
        for holder, entries in kept:
            holder.update(entries)
        for buffer, value in values:
            if buffer.shape == value.shape:
                buffer.data.copy_(value)
            else:  # an observer sizes its statistics when it first runs
                buffer.data = value
        # In torch 2.10 and older, an enclosing autocast would go on to train with gradient-free weight copies.
        torch.clear_autocast_cache()


def ordinary_ids(parts: Body, rows: int, width: int) -> Tensor:
    """From a quarter of the way into the vocabulary, because special tokens lie at its ends."""
    vocabulary, places = parts.vocabulary, torch.arange(rows * width, device=parts.device)
    return (vocabulary // 4 + places.view(rows, width)) % vocabulary


def states_of(parts: Body, inputs: dict[str, Any], evaluating: bool = True) -> Tensor:
    """What the head would get, from a forward that other ranks do not wait for."""
    states = []

    def keep(head: nn.Linear, hidden: Tensor) -> Tensor:
        states.append(hidden)
        return stand_in_logits(head)

    watching: contextlib.AbstractContextManager[Any]
    if isinstance(parts, Parts):
        watching = overridden(parts.head, "forward", functools.partial(keep, parts.head))
    else:
        watching = parts.language_model.base_model.register_forward_hook(lambda _m, _a, out: states.append(out[0]))
    with leaving_no_trace(parts.root, evaluating), watching:
        parts.root(**inputs)
    return states[0]


@once_per_model
def tail_of(parts: Parts, inputs: dict[str, Any], shape: torch.Size) -> Tail | Decline:
    """Run one forward on `inputs`, which have that `shape`. It goes round DDP, since one rank may probe alone."""
    watcher, name = _Watcher(parts.head), type(parts.language_model).__name__
    backbone = parts.language_model.base_model
    decoder = parts.language_model.get_decoder()  # OPT calls this, and not the backbone around it
    try:
        with (
            leaving_no_trace(parts.root),
            torch.no_grad(),
            intercepted(parts, watcher.on_head, watcher.on_output),
            backbone.register_forward_hook(watcher.on_backbone),
            decoder.register_forward_hook(watcher.on_backbone),
        ):
            parts.root(**inputs)
    except (RuntimeError, IndexError, ValueError) as error:
        if not watcher.head_inputs or isinstance(error, torch.OutOfMemoryError):
            raise  # not the stand-in's doing
        return Decline(f"{name}'s forward needs whole logits: {error}")

    if [hidden.shape[:-1] for hidden in watcher.head_inputs] != [shape]:
        return Decline(f"{name}'s forward does not call its head once, on every position")
    if (transform := _fit(stand_in_logits(parts.head), watcher.logits)) is None:
        return Decline(f"{name}'s forward does more to its logits than a constant scale and a tanh cap")
    hidden, states = watcher.head_inputs[0], watcher.backbone_output
    return Tail(*transform, states is not None and torch.equal(hidden, states.to(hidden.dtype)))


def _fit(given: Tensor, logits: object) -> tuple[float, float | None] | None:
    """The scale and cap that turn `given` into `logits`, if any do."""
    if not isinstance(logits, Tensor) or logits.shape != given.shape or logits.requires_grad:
        return None
    given = given.to(logits.device)
    small, huge = logits[0, :2, 0].tolist()
    scale = small / _SMALL
    cap = abs(huge) if abs(huge) < abs(scale) * _HUGE / 2 else None
    expected = given * scale if cap is None else cap * torch.tanh(given * scale / cap)
    return (scale, cap) if torch.allclose(logits, expected.to(logits.dtype), rtol=_TOLERANCE, atol=0) else None
