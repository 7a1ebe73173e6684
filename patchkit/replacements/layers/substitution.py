"""Put the lean layer in the place of a model's dense decoder layers, for one packed pass."""

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from patchkit.kernels.attention.by_hand import Attention
from patchkit.kernels.backend import FLOAT_DTYPES, autocast_dtype
from patchkit.kernels.layers.lean import Layer, Shape
from patchkit.kernels.layers.linears import Linear, Linears
from patchkit.patcher.errors import PatchkitError
from patchkit.replacements.layers.operations import has_global_hooks
from patchkit.replacements.layers.reading import read_linear, survey
from patchkit.replacements.layers.tracing import Form, NotDense, trace
from patchkit.replacements.planning.decoder import Decoder, LayerCall
from patchkit.replacements.planning.redirection import Mask
from patchkit.replacements.scoring.eligibility import Decline
from patchkit.replacements.scoring.interception import overridden

# Given a layer's mask and what it passes to its attention, with the default `scaling` and `head_size` added.
AttentionFor = Callable[[Mask, dict[str, Any]], Attention]

# For each layer: everything that its trace rested on, and the form or the reason why there is none.
_TRACES: weakref.WeakKeyDictionary[nn.Module, tuple[list[Any], Form | str]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _Lean:
    shape: Shape
    linears: list[list[Linear]]
    options: dict[str, Any]
    recompute: bool

    def forward(self, attention_for: AttentionFor, x: Tensor, /, **kwargs: Any) -> Tensor:
        if any(angles.requires_grad for angles in kwargs["position_embeddings"]):
            raise PatchkitError("this model trains its rotary angles. Call patch_all(skip='layers').")
        attention = attention_for(kwargs["attention_mask"], self.options)
        dtype = autocast_dtype(x.device.type) or self.linears[0][0].weight.dtype
        layer = Layer(self.shape, *(Linears(index, group, dtype) for index, group in enumerate(self.linears)))
        return layer(x, kwargs["position_embeddings"], attention, self.recompute)


class LeanLayers:
    """Those of a decoder's layers that can be lean as they now stand, and why the others cannot."""

    def __init__(self, decoder: Decoder, device: torch.device) -> None:
        self._layers: dict[nn.Module, _Lean] = {}
        reasons: dict[str, None] = {}
        wrapped = any("checkpoint_fn" in vars(module) for module in decoder.switches.layers)
        for module, call in decoder.layer_calls.items():
            try:
                if wrapped or has_global_hooks():
                    raise NotDense("it is under a checkpoint wrapper or a global hook")
                self._layers[module] = _lean(module, call, decoder, device)
            except NotDense as reason:
                reasons[f"{type(module).__name__} is not lean: {reason}"] = None
        self.outcomes: list[Decline | str] = [Decline(reason, by_request=True) for reason in reasons]
        self.outcomes += ["lean layer"] * bool(self._layers)

    @contextlib.contextmanager
    def substituted(self, attention_for: AttentionFor) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module, lean in self._layers.items():
                stack.enter_context(overridden(module, "gradient_checkpointing", False))
                stack.enter_context(overridden(module, "forward", functools.partial(lean.forward, attention_for)))
            yield


def _lean(module: nn.Module, call: LayerCall | None, decoder: Decoder, device: torch.device) -> _Lean:
    state = vars(module)
    if call is None:
        raise NotDense("it takes more, or less, than hidden states, a mask and rotary angles")
    if "forward" in state or state.get("_compiled_call_impl"):
        raise NotDense("something has replaced or compiled its forward")
    if recompute := bool(module.gradient_checkpointing and module.training):
        checkpoint = state.get("_gradient_checkpointing_func")
        plain = getattr(checkpoint, "func", None) is torch.utils.checkpoint.checkpoint
        if not plain or "context_fn" in getattr(checkpoint, "keywords", {}):
            raise NotDense("its checkpointing offloads or selects activations")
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
    options = form.options | {"scaling": form.head_size**-0.5 if scale is None else scale, "head_size": form.head_size}
    return _Lean(form.shape, linears, options, recompute)


def _form(module: nn.Module, call: LayerCall, decoder: Decoder) -> Form:
    """Traces again if any module inside has been swapped, or has a new attribute, parameter or forward."""
    projections: list[nn.Module] = []
    others: list[nn.Module] = []
    survey(module, projections, others)
    basis: list[Any] = [call, *projections, *vars(module).values()]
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
