"""Put fused parts in the place of a model's decoder layers, for one packed pass.

A layer whose parts all have a fused form runs as one function, with its own recomputation. Any other runs its own
forward, under its own checkpoint, and there each mixer runs those of its parts that have one. A module is read when it
is called: then FSDP has gathered its weights, and the GPU has the layer before to work on.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from patchkit.engine.context import Function, unwrapped, wrapped
from patchkit.engine.layers.forms import Given, call_of
from patchkit.engine.layers.mixer import MixerForm
from patchkit.engine.layers.parts import Recipe, Unfused
from patchkit.engine.layers.projection import Projection, ProjectionOf
from patchkit.engine.layers.readings import Readings
from patchkit.engine.layers.runner import Runner
from patchkit.engine.model.describe import Model
from patchkit.engine.provenance.origins import home_of
from patchkit.engine.reasons import Reason, Why
from patchkit.engine.request import Caller
from patchkit.engine.swaps import Swap
from patchkit.engine.tokens import PackedTokens

_CHECKPOINT = "_gradient_checkpointing_func"
# Some transformers releases checkpoint a layer as it is called, and others in its forward.
_CALL_CHECKPOINTS = "__call__" in vars(GradientCheckpointingLayer)

Run = Callable[[Tensor, Sequence[Tensor]], Tensor]  # takes the hidden states and the rotary angles


class Fusion:
    def __init__(self, model: Model, tokens: PackedTokens, caller: Caller, runner: Runner | None = None) -> None:
        self._readings, self._runner, self._record = Readings(model), runner or Runner(tokens), caller.record
        self._forms = self._readings.forms
        self._outcomes: dict[Reason | str, None] = {}
        self._put_off: dict[nn.Module, Function] = {}  # the checkpoint that a layer's call would have been under
        # Each is read once, so that a recomputation saves the tensors that the forward pass did.
        self._mixers: dict[Hashable, tuple[MixerForm, list[Run]] | None] = {}

    @contextlib.contextmanager
    def swapped_into(self, modules: list[nn.Module]) -> Iterator[None]:
        """`modules` are those that can be checkpointed."""
        layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
        if any("checkpoint_fn" in vars(module) for module in modules) or not all(map(_checkpoints_plainly, layers)):
            layers, self._outcomes[Why.CHECKPOINTING()] = [], None
        checkpoint = self._put_off_checkpoint if _CALL_CHECKPOINTS else self._checkpoint
        with contextlib.ExitStack() as stack:
            for layer in layers:
                stack.enter_context(wrapped(layer, "forward", partial(self._layer, layer), Swap.LAYER))
                if layer.gradient_checkpointing:
                    stack.enter_context(wrapped(layer, _CHECKPOINT, partial(checkpoint, layer), Swap.CHECKPOINT))
            yield
        self._runner.finish()
        for outcome in self._outcomes:
            is_replayed = outcome == "fused layer" and self._runner.has_replayed
            self._record("layers", f"{outcome}, as a CUDA graph" if is_replayed else outcome)

    def _read(self, key: Hashable, recipe: Callable[[], Recipe], given: Given, recompute: bool = False) -> Run:
        reading = self._readings.of(key, recipe, given)
        if any(each.requires_grad for each in given.angles) and not isinstance(reading.part, Projection):
            raise Unfused(Why.TRAINED_ANGLES())
        return partial(self._runner, reading, recompute)

    def _layer(self, layer: Any, stock: Function, /, *args: Any, **kwargs: Any) -> Any:
        (call, given), checkpoint = call_of(args, kwargs), self._put_off.pop(layer, None)
        try:
            recompute = layer.gradient_checkpointing and layer.training
            run = self._read((layer, call), lambda: self._forms.layer(layer, call), given, recompute)
            if recompute and _cuts_the_graph(layer, given.x):
                raise Unfused(Why.CHECKPOINTING())
        except Unfused as unfused:
            self._outcomes[unfused.reason] = None
        else:
            self._outcomes["fused layer"] = None
            offloads = recompute and not given.x.is_cpu and _offloads(unwrapped(layer, _CHECKPOINT))
            with torch.autograd.graph.save_on_cpu(True, given.x.device.type) if offloads else contextlib.nullcontext():
                return run(given.x, given.angles)
        if checkpoint:
            return self._checkpoint(layer, checkpoint, partial(stock, **kwargs), *args)
        with self._fused_mixers(layer):
            return stock(*args, **kwargs)

    def _put_off_checkpoint(self, layer: nn.Module, checkpoint: Function, call: Function, /, *args: Any) -> Any:
        self._put_off[layer] = checkpoint
        return call(*args)

    def _checkpoint(self, layer: nn.Module, checkpoint: Function, call: Function, /, *args: Any) -> Any:
        return checkpoint(self._fused_mixers(layer)(call), *args)

    @contextlib.contextmanager
    def _fused_mixers(self, layer: nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in self._forms.mixers_in(layer):
                stack.enter_context(wrapped(module, "forward", partial(self._mixer, module), Swap.MIXER))
            yield

    def _mixer(self, module: nn.Module, stock: Function, /, *args: Any, **kwargs: Any) -> Any:
        call, given = call_of(args, kwargs)
        if (key := (module, call, given.mask and given.mask.window)) not in self._mixers:
            try:
                form = self._forms.mixer(module, call)
                runs = [self._part(each, given, each is form.recipes[-1]) for each in form.recipes]
                self._mixers[key], self._outcomes[f"fused {form.kind.name}"] = (form, runs), None
            except Unfused as unfused:
                self._mixers[key] = self._outcomes[unfused.reason] = None
        if (fused := self._mixers[key]) is None:
            return stock(*args, **kwargs)
        x = given.x
        for run in fused[1]:
            x = run(x, given.angles)
        return fused[0].as_returned(x)

    def _part(self, recipe: Recipe, given: Given, is_last: bool) -> Run:
        try:
            return self._read(id(recipe), lambda: recipe, given)
        except Unfused as unfused:
            if not isinstance(recipe, ProjectionOf):
                raise
            self._outcomes[unfused.reason], modules = None, recipe.modules
        # The next part may overwrite its input, so that is a copy even of one output.
        return lambda x, _: modules[0](x) if is_last else torch.cat([module(x) for module in modules], -1)


def _cuts_the_graph(layer: nn.Module, x: Tensor) -> bool:
    """A reentrant checkpoint trains nothing unless its input requires a gradient."""
    is_reentrant = unwrapped(layer, _CHECKPOINT).keywords.get("use_reentrant") is not False
    return is_reentrant and torch.is_grad_enabled() and not x.requires_grad


def _checkpoints_plainly(layer: Any) -> bool:
    if not (layer.gradient_checkpointing and layer.training):
        return True
    function = unwrapped(layer, _CHECKPOINT)
    is_torchs = getattr(function, "func", None) is torch.utils.checkpoint.checkpoint
    return (is_torchs or _offloads(function)) and "context_fn" not in function.keywords


def _offloads(checkpoint: Function) -> bool:
    """Whether it is transformers' for `offload=True`, which is torch's with its input kept in pinned host memory."""
    inner = getattr(checkpoint, "func", None)
    if not isinstance(inner, FunctionType) or home_of(inner) != "transformers.modeling_utils":
        return False
    return inner.__code__.co_names == ("save_on_cpu", "checkpoint")
