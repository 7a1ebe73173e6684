"""Watch a model's forward on made-up input, and leave the model as it was."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from patchkit.replacements.models.eligibility import Body, Parts
from patchkit.replacements.models.sharding import without_collectives
from patchkit.replacements.overriding import overridden

# Powers of two, which bfloat16 too holds exactly: small enough for any cap to be linear, large enough to saturate it.
SMALL, HUGE = 2.0**-14, 2.0**40
_MODES = ("training", "gradient_checkpointing")
_LARGEST_STATISTIC = 2**16  # a larger buffer is a table or a quantised weight

P = ParamSpec("P")
T = TypeVar("T")
B = TypeVar("B", bound=Body)


def ramp_logits(head: nn.Linear) -> Tensor:
    """What the rest of the forward gets in place of logits: [1, 3, vocabulary], a small value, a huge one, a ramp."""
    ramp = torch.empty(1, 3, head.out_features, dtype=torch.float32, device=head.weight.device)
    ramp[0, 0], ramp[0, 1] = SMALL, HUGE
    torch.linspace(-200, 200, head.out_features, out=ramp[0, 2])
    return ramp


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
        return ramp_logits(head)

    watching: contextlib.AbstractContextManager[Any]
    if isinstance(parts, Parts):
        watching = overridden(parts.head, "forward", functools.partial(keep, parts.head))
    else:
        watching = parts.language_model.base_model.register_forward_hook(lambda _m, _a, out: states.append(out[0]))
    with leaving_no_trace(parts.root, evaluating), watching:
        parts.root(**inputs)
    return states[0]
