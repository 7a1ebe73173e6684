"""Watch a model's forward on made-up input. A probe runs a twin of the model, and no code that is not known."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from patchkit.engine.model.describe import LanguageModel, Model
from patchkit.engine.model.head_parts import parts_of
from patchkit.engine.model.made_up import make_up_weights
from patchkit.engine.model.twin import twins_of
from patchkit.engine.model.zero import whole_shape
from patchkit.engine.recurrence import is_recurrent, redirect

# Powers of two, which bfloat16 too holds exactly: small enough for any cap to be linear, large enough to saturate it.
SMALL, HUGE = 2.0**-14, 2.0**40
WAITING = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})  # an operation so tagged waits

T = TypeVar("T")
M = TypeVar("M", bound=Model)


def attempt(probe: Callable[[], T]) -> T | Exception:
    """The one place where an error picks a path. Known code that fails on made-up input has a form that we do not know.

    Such code says so only by misusing what it was given: a mask that is no tensor, a stub, logits of three tokens.
    """
    try:
        return probe()
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        return error


def ramp_logits(head: nn.Module) -> Tensor:
    """What the rest of the forward gets in place of logits: [1, 3, vocabulary], a small value, a huge one, a ramp."""
    weight = parts_of(head).linear.weight
    ramp = torch.empty(1, 3, whole_shape(weight)[0], dtype=torch.float32, device=weight.device)
    ramp[0, 0], ramp[0, 1] = SMALL, HUGE
    torch.linspace(-200, 200, ramp.shape[2], out=ramp[0, 2])
    return ramp


def pass_through(_module: nn.Module, _forward: object, x: Tensor) -> Tensor:
    return x


def once_per_model(probe: Callable[[M], T]) -> Callable[[M], T]:
    """Keep the result in the model's description, and so probe again when its code or settings have changed."""
    return lambda model: model.description.once(probe, functools.partial(probe, model))


@contextlib.contextmanager
def twin_of(
    model: M, stubs: Mapping[nn.Module, nn.Module] | None = None, training: bool = False
) -> Iterator[tuple[M, dict[nn.Module, Any]]]:
    """The twin, and each module's twin. It goes round DDP, FSDP and ZeRO, since one rank may probe alone."""
    with twins_of(model.root, stubs or {}, training) as twins:
        make_up_weights(model.root, [twin for module, twin in twins.items() if module not in (stubs or ())])
        for each in filter(is_recurrent, twins.values()):  # no probe is about these, and their kernels tune for minutes
            vars(each)["forward"] = functools.partial(redirect, pass_through, each, print)
        own = {name: twins[module] for name, module in vars(model).items() if isinstance(module, nn.Module)}
        try:
            yield replace(model, **own), twins
        finally:
            # In torch 2.10 and older, an enclosing autocast would go on to train with gradient-free weight copies.
            torch.clear_autocast_cache()


def ordinary_ids(model: Model, rows: int, width: int) -> Tensor:
    """From a quarter of the way into the vocabulary, because special tokens lie at its ends."""
    vocabulary, places = model.vocabulary, torch.arange(rows * width, device=model.device)
    return (vocabulary // 4 + places.view(rows, width)) % vocabulary


def states_of(twin: Model, inputs: dict[str, Any]) -> Tensor:
    """What its head would get."""
    states = []

    def keep(head: nn.Module, hidden: Tensor) -> Tensor:
        states.append(hidden)
        return ramp_logits(head)

    with contextlib.ExitStack() as stack:
        if isinstance(twin, LanguageModel):
            vars(twin.head)["forward"] = functools.partial(keep, twin.head)
        else:
            backbone = twin.inner.base_model
            stack.enter_context(backbone.register_forward_hook(lambda _m, _a, out: states.append(out[0])))
        twin.root(**inputs)
    return states[0]


class _Outputs(dict[str, Any]):
    """A backbone's outputs, in which any field that it lacks is None."""

    __getattr__ = dict.get

    def __getitem__(self, key: Any) -> Any:
        return self.get(key) if isinstance(key, str) else tuple(self.values())[key]


class Stub(nn.Module):
    """It has the backbone's settings, but of its modules only a stub for the decoder, which OPT calls directly."""

    def __init__(self, body: nn.Module, model: LanguageModel, shape: tuple[int, ...]) -> None:
        super().__init__()
        vars(self).update(_body=body, _model=model, _shape=shape)
        self.given: list[Tensor] | None = None  # the tensors of its last call
        for name, child in body.named_children():
            if child is model.scope.decoder:
                self.add_module(name, Stub(child, model, shape))

    def __getattr__(self, name: str) -> Any:
        own = {name: value for name, value in vars(vars(self)["_body"]).items() if not callable(value)}
        return own[name] if name in own and name not in self._modules else super().__getattr__(name)

    def forward(self, *args: Any, **kwargs: Any) -> _Outputs:
        self.given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        model = self._model

        def made_up(*shape: int) -> Tensor:
            values = torch.arange(torch.Size(shape).numel(), device=model.device) % 7 + 1
            return values.view(shape).to(model.head_weight.dtype)

        outputs = _Outputs(last_hidden_state=made_up(*self._shape, whole_shape(model.head_weight)[1]))
        if kwargs.get("output_router_logits") and (experts := getattr(model.inner, "num_experts", 0)):
            outputs["router_logits"] = (made_up(torch.Size(self._shape).numel(), experts),)
        return outputs


def stubs_for(model: LanguageModel, shape: tuple[int, ...]) -> dict[nn.Module, Stub]:
    """To run in place of a backbone that holds foreign code, on a batch of that shape, to learn what follows it."""
    return {body: Stub(body, model, shape) for body in model.scope.bodies} if model.has_foreign_code else {}
