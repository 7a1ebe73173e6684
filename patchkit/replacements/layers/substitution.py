"""Put the lean layer in the place of a model's dense decoder layers, for one packed pass."""

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from patchkit.kernels.backend import FLOAT_DTYPES, autocast_dtype
from patchkit.kernels.layers.lean import Layer
from patchkit.patcher.errors import PatchkitError
from patchkit.replacements.layers.operations import has_global_hooks
from patchkit.replacements.layers.reading import check_plain, read_linear, survey
from patchkit.replacements.layers.tracing import Form, NotDense, trace
from patchkit.replacements.overriding import overridden
from patchkit.replacements.planning.decoder import Decoder, LayerCall
from patchkit.replacements.planning.redirection import Mask

# TRL sets these anew around each round of sampling. They do not change what a layer computes.
_CHECKPOINTING = ("gradient_checkpointing", "_gradient_checkpointing_func")
# Some transformers releases checkpoint a layer as it is called, and others in its forward.
_CALL_CHECKPOINTS = "__call__" in vars(GradientCheckpointingLayer)
# For each layer: everything that its trace rested on, and the form or the reason why there is none.
_TRACES: weakref.WeakKeyDictionary[nn.Module, tuple[list[Any], Form | str]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Lean:
    layer: Layer
    options: dict[str, Any]  # what the layer passes to its attention, with the default `scaling` added
    head_size: int
    recompute: bool


Run = Callable[[Lean, Tensor, Mask, Sequence[Tensor]], Tensor]  # the last are the rotary angles


class LeanLayers:
    """Those of a decoder's layers that can be lean as they now stand, and why the others cannot."""

    def __init__(self, decoder: Decoder, device: torch.device, autocasts: bool, sharded: bool) -> None:
        self._decoder, self._device, self._autocasts, self._sharded = decoder, device, autocasts, sharded
        self._wrapped = any("checkpoint_fn" in vars(module) for module in decoder.switches.layers) or has_global_hooks()
        # Noted now, because a pass wraps them.
        self._checkpoints = {m: vars(m).get("_gradient_checkpointing_func") for m in decoder.layer_calls}
        self._read: dict[nn.Module, Lean | None] = {}
        self.reasons: dict[str, None] = {}
        self.ran = False

    def _lean(self, module: nn.Module) -> Lean | None:
        if module not in self._read:
            try:
                if self._wrapped:
                    raise NotDense("it is under a checkpoint wrapper or a global hook")
                lean = _lean(module, self._checkpoints[module], self._decoder, self._device)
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
            substitution = _Substitution(((m, self._lean(m)) for m in calls if m not in late), stack, run)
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
    ran: bool = False

    def advance(self) -> None:
        """Take over the next layer that can be lean."""
        for module, lean in self.layers:
            if lean is not None:
                _take_over(self.stack, module, functools.partial(self._forward, lean))
                return

    def when_gathered(self, module: Any, read: Callable[[nn.Module], Lean | None]) -> None:
        """Take over a layer that can be read only once it has been called, when FSDP has gathered its weights."""
        taken = self.stack.enter_context(contextlib.ExitStack())

        def forward(x: Tensor, /, **kwargs: Any) -> Any:
            taken.close()
            if lean := read(module):
                return self._forward(lean, x, **kwargs)
            stock = functools.partial(module.forward, **kwargs)
            is_checkpointed = _CALL_CHECKPOINTS and module.gradient_checkpointing and module.training
            return module._gradient_checkpointing_func(stock, x) if is_checkpointed else stock(x)

        _take_over(taken, module, forward)

    def _forward(self, lean: Lean, x: Tensor, /, **kwargs: Any) -> Tensor:
        if any(angles.requires_grad for angles in kwargs["position_embeddings"]):
            raise PatchkitError("this model trains its rotary angles. Call patch_all(skip='layers').")
        lean.layer.dtype = autocast_dtype(x.device.type) or lean.layer.groups[0][0].weight.dtype
        out, self.ran = self.run(lean, x, kwargs["attention_mask"], kwargs["position_embeddings"]), True
        self.advance()
        return out


def _take_over(stack: contextlib.ExitStack, module: nn.Module, forward: Callable[..., Any]) -> None:
    stack.enter_context(overridden(module, "gradient_checkpointing", False))
    stack.enter_context(overridden(module, "forward", forward))


def _lean(module: nn.Module, checkpoint: object, decoder: Decoder, device: torch.device) -> Lean:
    state, call = vars(module), decoder.layer_calls[module]
    if call is None:
        raise NotDense("it takes more, or less, than hidden states, a mask and rotary angles")
    if "forward" in state or state.get("_compiled_call_impl"):
        raise NotDense("something has replaced or compiled its forward")
    if recompute := bool(module.gradient_checkpointing and module.training):
        plain = getattr(checkpoint, "func", None) is torch.utils.checkpoint.checkpoint
        if not plain or "context_fn" in getattr(checkpoint, "keywords", {}):
            raise NotDense("its checkpointing offloads or selects activations")
    check_plain(module, decoder.attached)
    form = _form(module, call, decoder)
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


def _has_wider_adapters(layer: Layer) -> bool:
    return any(linear.adapter and linear.adapter.a.dtype != layer.dtype for group in layer.groups for linear in group)


def _form(module: nn.Module, call: LayerCall, decoder: Decoder) -> Form:
    """Traces again if any module inside has been swapped, or has a new attribute, parameter or forward."""
    projections: list[nn.Module] = []
    others: list[nn.Module] = []
    survey(module, projections, others)
    basis: list[Any] = [call, *projections, *(v for name, v in vars(module).items() if name not in _CHECKPOINTING)]
    for other in others:
        basis += (other, type(other).forward.__code__, *vars(other).values(), *other._parameters.values())
    known, form = _TRACES.get(module, ([], ""))
    if len(known) != len(basis) or not all(map(operator.is_, known, basis)):
        try:
            form = trace(module, call, projections, decoder.switches)
        except NotDense as reason:
            form = str(reason)
        _TRACES[module] = basis, form
    if isinstance(form, str):
        raise NotDense(form)
    return form
