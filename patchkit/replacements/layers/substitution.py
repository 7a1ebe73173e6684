"""Put the lean layer in the place of a model's dense decoder layers, for one packed pass."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from patchkit.engine.overrides import Function, wrapped
from patchkit.engine.walk import walk
from patchkit.kernels.backend import FLOAT_DTYPES, autocast_dtype
from patchkit.kernels.layers.lean import Layer
from patchkit.replacements.layers.reading import read_linear, survey
from patchkit.replacements.layers.tracing import Form, NotDense, trace
from patchkit.replacements.models.eligibility import Body
from patchkit.replacements.models.sharding import is_sharded
from patchkit.replacements.planning.decoder import Decoder, LayerCall
from patchkit.replacements.planning.redirection import Mask

# Some transformers releases checkpoint a layer as it is called, and others in its forward.
_CALL_CHECKPOINTS = "__call__" in vars(GradientCheckpointingLayer)


@dataclass(frozen=True)
class Lean:
    layer: Layer
    options: dict[str, Any]  # what the layer passes to its attention, with the default `scaling` added
    head_size: int
    recompute: bool


Run = Callable[[Lean, Tensor, Mask, Sequence[Tensor]], Tensor]  # the last are the rotary angles


class LeanLayers:
    """Those of a decoder's layers that can be lean as they now stand, and why the others cannot."""

    def __init__(self, parts: Body, decoder: Decoder, device: torch.device, autocasts: bool) -> None:
        self._parts, self._decoder, self._device, self._autocasts = parts, decoder, device, autocasts
        self._sharded = is_sharded(parts.root)
        self._wrapped = any("checkpoint_fn" in vars(module) for module in decoder.switches.layers)
        # Noted now, because a pass wraps them.
        self._checkpoints = {m: vars(m).get("_gradient_checkpointing_func") for m in decoder.layer_calls}
        self._read: dict[nn.Module, Lean | None] = {}
        self.reasons: dict[str, None] = {}
        self.ran = False

    def _lean(self, module: nn.Module) -> Lean | None:
        if module not in self._read:
            try:
                if self._wrapped:
                    raise NotDense("it is under a checkpoint wrapper")
                lean = _lean(module, self._checkpoints[module], self._parts, self._decoder, self._device)
                if lean.layer.dtype == torch.float16 and not self._autocasts and _has_wider_adapters(lean.layer):
                    raise NotDense("without autocast and a loss scale, its adapters' gradients need float32")
                self._read[module] = lean
            except NotDense as reason:
                self._read[module] = self.reasons[f"{type(module).__name__} is not lean: {reason}"] = None
        return self._read[module]

    def read_ahead(self) -> None:
        """Use the time for which the host would otherwise wait for the device."""
        for module in self._decoder.layer_calls if self._device.type == "cuda" and not self._sharded else ():
            if torch.cuda.current_stream(self._device).query():
                return
            if lean := self._lean(module):
                _ = lean.layer.kind

    @contextlib.contextmanager
    def substituted(self, run: Run) -> Iterator[None]:
        """A layer that is still unread is read once the one before is launched, so that the GPU has work."""
        with contextlib.ExitStack() as stack:
            calls = self._decoder.layer_calls
            late = {m for m, call in calls.items() if self._sharded and call is not None and not self._wrapped}
            substitution = _Substitution(((m, self._lean(m)) for m in calls if m not in late), stack, run, self.reasons)
            substitution.advance()
            for module in late:
                substitution.when_gathered(module, self._lean)
            yield
            self.ran |= substitution.ran


@dataclass
class _Substitution:
    layers: Iterator[tuple[nn.Module, Lean | None]]
    stack: contextlib.ExitStack
    run: Run
    reasons: dict[str, None]
    ran: bool = False

    def advance(self) -> None:
        """Take over the next layer that can be lean."""
        for module, lean in self.layers:
            if lean is not None:
                self._take_over(module, lambda lean=lean: lean)  # type: ignore[misc]
                return

    def when_gathered(self, module: nn.Module, read: Callable[[nn.Module], Lean | None]) -> None:
        """Take over a layer that can be read only once it has been called, when FSDP has gathered its weights."""
        self._take_over(module, functools.partial(read, module))

    def _take_over(self, module: Any, read: Callable[[], Lean | None]) -> None:
        skipped: list[Function] = []  # the checkpoint that this call of the layer would have been under

        def unchecked(checkpoint: Function, call: Function, /, *args: Any) -> Any:
            skipped[:] = [checkpoint]
            return call(*args)

        def forward(stock: Function, x: Tensor, /, **kwargs: Any) -> Any:
            lean, checkpoint = read(), skipped.pop() if skipped else None
            if lean and not any(angles.requires_grad for angles in kwargs["position_embeddings"]):
                return self._forward(lean, x, **kwargs)
            if lean:
                self.reasons[f"{type(module).__name__} is not lean: its rotary angles are trained"] = None
            return checkpoint(functools.partial(stock, **kwargs), x) if checkpoint else stock(x, **kwargs)

        self.stack.enter_context(wrapped(module, "forward", forward))
        if _CALL_CHECKPOINTS and module.gradient_checkpointing:
            self.stack.enter_context(wrapped(module, "_gradient_checkpointing_func", unchecked))

    def _forward(self, lean: Lean, x: Tensor, /, **kwargs: Any) -> Tensor:
        lean.layer.dtype = autocast_dtype(x.device.type) or lean.layer.groups[0][0].weight.dtype
        out, self.ran = self.run(lean, x, kwargs["attention_mask"], kwargs["position_embeddings"]), True
        self.advance()
        return out


def _lean(module: nn.Module, checkpoint: object, parts: Body, decoder: Decoder, device: torch.device) -> Lean:
    if (call := decoder.layer_calls[module]) is None:
        raise NotDense("it takes more, or less, than hidden states, a mask and rotary angles")
    if reason := parts.description.once((_unknown_code, module), lambda: _unknown_code(module, parts), sees_hooks=True):
        raise NotDense(reason)
    if recompute := bool(module.gradient_checkpointing and module.training):
        plain = getattr(checkpoint, "func", None) is torch.utils.checkpoint.checkpoint
        if not plain or "context_fn" in getattr(checkpoint, "keywords", {}):
            raise NotDense("its checkpointing offloads or selects activations")
    form = parts.description.once((_Traces, module), lambda: _Traces(module, call, decoder)).form()
    if form.options.get("dropout"):
        raise NotDense("it has attention dropout")
    weights = [norm.weight for norm in form.shape.norms]
    if not all(
        weight.dtype in FLOAT_DTYPES and weight.device == device and weight.is_contiguous() for weight in weights
    ):
        raise NotDense("a norm's weight is offloaded or quantised")
    linears = [[read_linear(projection, device) for projection in group] for group in form.projections]
    scale = form.options.get("scaling")
    options = form.options | {"scaling": form.head_size**-0.5 if scale is None else scale}
    return Lean(Layer(form.shape, linears, linears[0][0].weight.dtype), options, form.head_size, recompute)


def _unknown_code(layer: nn.Module, parts: Body) -> str | None:
    """What the lean layer would bypass. The hooks of the layer itself stay outside it."""
    entries = parts.description.survey.entries
    if entries[layer].is_altered:
        return "something has replaced or compiled its forward"
    inside = (module for module in walk(layer)[1:] if entries[module].is_altered or entries[module].has_hooks)
    return next((f"its {type(m).__name__} has hooks, or code that is not its library's" for m in inside), None)


def _has_wider_adapters(layer: Layer) -> bool:
    return any(linear.adapter and linear.adapter.a.dtype != layer.dtype for group in layer.groups for linear in group)


class _Traces:
    """One layer's form. The description covers its modules and settings, and this their parameters and modes."""

    def __init__(self, layer: nn.Module, call: LayerCall, decoder: Decoder) -> None:
        self._projections: list[nn.Module] = []
        self._others = [layer]
        survey(layer, self._projections, self._others)
        self._trace = functools.partial(trace, layer, call, self._projections, decoder.switches)
        self._basis: list[Any] = []
        self._form: Form | str = ""

    def form(self) -> Form:
        """Raises NotDense."""
        basis = [each for other in self._others for each in (other.training, *other._parameters.values())]
        if len(basis) != len(self._basis) or not all(map(operator.is_, basis, self._basis)):
            try:
                self._form = self._trace()
            except NotDense as reason:
                self._form = str(reason)
            self._basis = basis
        if isinstance(self._form, str):
            raise NotDense(self._form)
        return self._form
