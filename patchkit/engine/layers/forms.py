"""Which parts a model's layers and their modules are made of. Each is traced once, on a twin."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from patchkit.engine import context
from patchkit.engine.layers.calls import Call, call_of
from patchkit.engine.layers.channel_mixers import ChannelMixer
from patchkit.engine.layers.channel_mixers.routed import routed_form
from patchkit.engine.layers.experts import ExpertsOf, experts_in, is_experts
from patchkit.engine.layers.glue import LayerOf, NormOf
from patchkit.engine.layers.mixer import MixerForm
from patchkit.engine.layers.parts import Recipe, Unfused, kinds_of
from patchkit.engine.layers.projection import is_linear
from patchkit.engine.layers.side_gate import SideGate
from patchkit.engine.layers.token_mixers import TokenMixer
from patchkit.engine.layers.trace import Mismatch, Shared, Trace
from patchkit.engine.model.probe import attempt
from patchkit.engine.model.twin import twins_of
from patchkit.engine.provenance.description import Description
from patchkit.engine.reasons import Reason, Why
from patchkit.engine.walk import walk

T = TypeVar("T")


class Forms:
    """Each method raises Unfused. What it finds is kept in the model's description."""

    def __init__(self, description: Description) -> None:
        self._once, self._entries = description.once, description.survey.entries
        self._plain = description.once(Forms, set[nn.Module], sees_hooks=True)

    def mixers_in(self, layer: nn.Module) -> list[nn.Module]:
        """Its children that have projections or experts inside them."""
        others = (child for child in layer.children() if not (is_linear(child) or is_experts(child)))
        found = (child for child in others if self._linears(child) or experts_in(child))
        return self._once((Forms.mixers_in, layer), lambda: list(found))

    def experts_in(self, module: nn.Module) -> list[nn.Module]:
        return self._once((experts_in, module), lambda: experts_in(module))

    def experts(self, module: nn.Module) -> ExpertsOf:
        self.require_plain(module)
        return self._found((module, ExpertsOf, module.training), module, lambda: ExpertsOf.recognise(module))

    def _linears(self, module: nn.Module) -> list[nn.Module]:
        return [module] if is_linear(module) else [x for child in module.children() for x in self._linears(child)]

    def _others(self, module: nn.Module) -> list[nn.Module]:
        """It, and the modules in it that are no part of a projection."""
        return self._once((Forms._others, module), lambda: walk(module, but=set(self._linears(module))))

    def require_plain(self, module: nn.Module) -> None:
        """Of a projection, with all that is in it."""
        if module not in self._plain:
            self._require_plain(module, walk(module))

    def _require_plain(self, module: nn.Module, inside: list[nn.Module], keeps_hooks: bool = False) -> None:
        for each in inside:
            entry = self._entries[each]
            if entry.is_altered or (entry.has_hooks and not (keeps_hooks and each is module)):
                raise Unfused(Why.UNFUSED_CODE(module=type(each).__name__))
        self._plain.add(module)

    def layer(self, module: nn.Module, call: Call | None, shared: Shared | None = None) -> LayerOf:
        """`shared` is what earlier layers have left, of which only the shapes count."""
        return self._form(module, call, partial(self._layer, shared))

    def mixer(self, module: nn.Module, call: Call | None, shared: Shared | None = None) -> MixerForm:
        return self._form(module, call, partial(self._mixer, shared))

    def _form(self, module: nn.Module, call: Call | None, find: Callable[[nn.Module, Call], T]) -> T:
        """A fused form replaces the module's forward alone, so its own hooks still run."""

        def found() -> T:
            if call is None:
                raise Mismatch("it takes more than hidden states, a mask and rotary angles")
            if any(type(each).__module__.startswith("peft.") for each in others):  # which a reference pass switches
                raise Mismatch("PEFT wraps more of it than its linear layers, as modules_to_save does")
            return find(module, call)

        others = self._others(module)
        if module not in self._plain:
            self._require_plain(module, others, keeps_hooks=True)
        return self._found((module, call, *[each.training for each in others]), module, found)

    def _found(self, key: Hashable, module: nn.Module, find: Callable[[], T]) -> T:
        def found() -> T | Reason:
            try:
                return find()
            except Mismatch as mismatch:
                return Why.UNFUSED_FORM(module=type(module).__name__, detail=mismatch)
            except Unfused as inner:
                return inner.reason

        if isinstance(form := self._once(key, found), Reason):
            raise Unfused(form)
        return form

    def _mixer(self, shared: Shared | None, module: nn.Module, call: Call) -> MixerForm:
        if call.side:
            raise Mismatch("it takes a second input")
        if self.experts_in(module):
            plain = Call(((0, "x"),), call.width, 0, 0)
            return routed_form(module, partial(self._trace, module, call, shared), partial(self.mixer, call=plain))
        traced = cache(lambda: self._trace(module, call, shared, {}))
        mismatches = []
        for kind in *kinds_of(TokenMixer), *kinds_of(ChannelMixer):
            try:
                if form := kind.recognise(module, traced):
                    return form
            except Mismatch as mismatch:
                mismatches.append(str(mismatch))
        raise Mismatch(
            mismatches[0] if mismatches else "it is no kind of attention, recurrent layer or MLP that patchkit knows"
        )

    def _layer(self, shared: Shared | None, layer: nn.Module, call: Call) -> LayerOf:
        def mix(module: nn.Module, trace: Trace, /, *args: Any, **kwargs: Any) -> Any:
            with trace.paused():
                own, (x, mask, angles, _, passed) = call_of(args, kwargs)
                form = self.mixer(module, own, passed)
            if passed is not None and passed is not trace.shared:
                raise Mismatch("it changes the keys and values that pass between layers")
            if mask not in (None, trace.mask) or any(a is not b for a, b in zip(angles, trace.angles, strict=False)):
                raise Mismatch("it changes its mask or its rotary angles")
            return form.as_returned(trace.note("mixer", (x,), form, x.shape))

        trace = self._trace(layer, call, shared, {module: partial(mix, module) for module in self.mixers_in(layer)})
        blocks: list[tuple[NormOf | None, Sequence[Recipe], float]] = []
        stream, factor, forms = trace.output, None, list[MixerForm]()
        if trace.source(stream).kind == "factor":
            node = trace.made_by("factor", stream)
            (stream,), factor = node.inputs, node.detail
        while trace.source(stream).kind != "input" or not torch.equal(stream, trace.input):
            stream, branch, gain = _residual(trace, stream)
            branch, after = trace.optional_norm(branch)
            if call.side and trace.source(branch).kind == "linear":
                form, given = SideGate.behind(trace, branch)
            else:
                node = trace.made_by("mixer", branch)
                form, (given,) = node.detail, node.inputs
            given, before = trace.optional_norm(given)
            if not torch.equal(given, stream) or any(norm and norm.width != call.width for norm in (before, after)):
                raise Mismatch("its attention or MLP does not read the residual stream, or one norm of it")
            blocks.insert(0, (before, [*form.recipes, *([after] if after else [])], gain))
            forms.append(form)
        token_mixers = [form for form in forms if issubclass(form.kind, TokenMixer)]
        if trace.lent or sum(form.kind is SideGate for form in forms) > 1:
            raise Mismatch("it leaves values of its own for later layers, or reads its second input twice")
        if trace.returns or len(token_mixers) != 1:
            raise Mismatch(
                "it returns more than its hidden states, or has not exactly one attention or recurrent module"
            )
        return LayerOf(blocks, factor, token_mixers[0].only_reads)

    def _trace(
        self, module: nn.Module, call: Call, shared: Shared | None, mixers: Mapping[nn.Module, Callable[..., Any]]
    ) -> Trace:
        """No projection runs. In place of each of the `mixers` its function does, which first takes the trace."""
        trace, linears = Trace(call.width, call.rotated, self._others(module), call.side, shared), self._linears(module)
        stubs = {each: nn.Module() for each in (*linears, *mixers)}
        for each, stub in stubs.items():
            stub.forward = partial(mixers[each], trace) if each in mixers else partial(trace.linear, each)
        args, kwargs = call.arguments(trace.input, trace.mask, trace.angles, trace.side, trace.shared)
        with twins_of(module, stubs, training=True) as twins, context.using(trace=trace), torch.no_grad(), trace:
            trace.know_buffers(twins)
            result = attempt(lambda: twins[module].forward(*args, **kwargs))
        if isinstance(result, Exception):
            raise Mismatch(f"it fails on patchkit's test input: {result}")
        trace.output, *rest = result if isinstance(result, tuple) else (result,)
        trace.returns = len(result) if isinstance(result, tuple) else 0
        rest = [each for each in rest if not (isinstance(each, Tensor) and trace.source(each).kind == "router")]
        if not isinstance(trace.output, Tensor) or any(each is not None for each in rest):
            raise Mismatch("it returns more than its hidden states")
        return trace


def _residual(trace: Trace, total: Tensor) -> tuple[Tensor, Tensor, float]:
    """For `stream + gain * branch`, those three."""
    terms = trace.made_by("add", total).inputs
    if len(terms) != 2:
        raise Mismatch("it adds a constant")
    stream, branch = terms[::-1] if trace.source(terms[1]).kind in ("add", "input") else terms
    if trace.source(branch).kind == "mul" and (node := trace.made_by("mul", branch)).detail:
        return stream, node.inputs[0], float(node.detail[0])
    return stream, branch, 1.0
