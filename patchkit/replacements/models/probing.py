"""Watch a model's forward on made-up input. A probe runs a twin of the model, and no code that is not known."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from patchkit.engine.twin import twins_of
from patchkit.replacements.models.eligibility import Body, Parts
from patchkit.replacements.models.sharding import make_up_weights

# Powers of two, which bfloat16 too holds exactly: small enough for any cap to be linear, large enough to saturate it.
SMALL, HUGE = 2.0**-14, 2.0**40

T = TypeVar("T")
B = TypeVar("B", bound=Body)


def ramp_logits(head: nn.Linear) -> Tensor:
    """What the rest of the forward gets in place of logits: [1, 3, vocabulary], a small value, a huge one, a ramp."""
    ramp = torch.empty(1, 3, head.out_features, dtype=torch.float32, device=head.weight.device)
    ramp[0, 0], ramp[0, 1] = SMALL, HUGE
    torch.linspace(-200, 200, head.out_features, out=ramp[0, 2])
    return ramp


def once_per_model(probe: Callable[[B], T]) -> Callable[[B], T]:
    """Keep the result in the model's description, and so probe again when its code or settings have changed."""
    return lambda parts: parts.description.once(probe, functools.partial(probe, parts))


@contextlib.contextmanager
def twin_of(
    parts: B, stubs: Mapping[nn.Module, nn.Module] | None = None, training: bool = False
) -> Iterator[tuple[B, dict[nn.Module, Any]]]:
    """The twin's parts, and each module's twin. It goes round DDP and FSDP, since one rank may probe alone."""
    with twins_of(parts.root, stubs or {}, training) as twins:
        make_up_weights(parts.root, [twin for module, twin in twins.items() if module not in (stubs or ())])
        own = {name: twins[module] for name, module in vars(parts).items() if isinstance(module, nn.Module)}
        try:
            yield replace(parts, **own), twins
        finally:
            # In torch 2.10 and older, an enclosing autocast would go on to train with gradient-free weight copies.
            torch.clear_autocast_cache()


def ordinary_ids(parts: Body, rows: int, width: int) -> Tensor:
    """From a quarter of the way into the vocabulary, because special tokens lie at its ends."""
    vocabulary, places = parts.vocabulary, torch.arange(rows * width, device=parts.device)
    return (vocabulary // 4 + places.view(rows, width)) % vocabulary


def states_of(twin: Body, inputs: dict[str, Any]) -> Tensor:
    """What its head would get."""
    states = []

    def keep(head: nn.Linear, hidden: Tensor) -> Tensor:
        states.append(hidden)
        return ramp_logits(head)

    with contextlib.ExitStack() as stack:
        if isinstance(twin, Parts):
            vars(twin.head)["forward"] = functools.partial(keep, twin.head)
        else:
            backbone = twin.language_model.base_model
            stack.enter_context(backbone.register_forward_hook(lambda _m, _a, out: states.append(out[0])))
        twin.root(**inputs)
    return states[0]
