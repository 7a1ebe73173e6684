"""Find out whether a decoder layer has the dense form, by running its own forward on three tokens of numbered values.

Each projection, recognised operation and attention call returns fresh numbers, so moving data about can be followed by
value, however the source spells it. Any other arithmetic ends the trace. Run-time switches are thereby seen as they are
set, and no model needs a description of its own.
"""

import bisect
import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from patchkit.engine.overrides import overridden
from patchkit.kernels.layers.api import WIDEST_NORM
from patchkit.kernels.layers.lean import Shape
from patchkit.kernels.layers.norm import Norm
from patchkit.replacements.layers.operations import TRACER
from patchkit.replacements.planning.decoder import LayerCall
from patchkit.replacements.planning.redirection import Mask, Switches

_TOKENS = 3
_MOVES = {"__get__", "__getitem__", "chunk", "contiguous", "dim", "flatten", "permute", "reshape", "size", "split"}
_MOVES |= {"transpose", "unflatten", "view"}


class NotDense(Exception):
    """Says how the layer differs."""


@dataclass(frozen=True)
class Form:
    shape: Shape
    projections: tuple[list[nn.Module], ...]  # q, k and v; o; gate and up; down
    options: dict[str, Any]  # what the layer passes to its attention
    head_size: int


@dataclass(frozen=True, eq=False)
class _Node:
    kind: str
    inputs: tuple[Tensor, ...]
    detail: Any
    output: Tensor


class _Tracer(TorchFunctionMode):
    def __init__(self, rotated_size: int) -> None:
        super().__init__()
        self.nodes: list[_Node] = []
        self._starts, self._busy = [0], False
        self.angles = (
            self.note("cos", (), None, (1, _TOKENS, rotated_size)),
            self.note("sin", (), None, (1, _TOKENS, rotated_size)),
        )

    def note(self, kind: str, inputs: tuple[Tensor, ...], detail: Any, shape: Sequence[int]) -> Tensor:
        self._busy, start = True, self._starts[-1]
        output = torch.arange(start, start + torch.Size(shape).numel(), dtype=torch.float64, device="cpu").view(*shape)
        self._starts.append(start + output.numel())
        self._busy = False
        self.nodes.append(_Node(kind, inputs, detail, output))
        return output

    def source(self, values: Tensor) -> _Node:
        return self.nodes[bisect.bisect_right(self._starts, int(values.flatten()[0])) - 1]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", str(func)), kwargs or {}
        tensors = tuple(arg for arg in args if isinstance(arg, Tensor))
        ours = all(tensor.dtype == torch.float64 and tensor.is_cpu for tensor in tensors)
        if self._busy or name == "__get__" or (ours and len(tensors) == 1 and name in _MOVES):
            return func(*args, **kwargs)
        if name == "dropout" and not (kwargs["p"] and kwargs["training"]):
            return args[0]
        if ours and not kwargs and len(args) == 2 and tensors and tensors[0].shape == tensors[-1].shape:
            if name.strip("_") == "add" and name != "add_" and len(tensors) == 2:
                return self.note("sum", tensors, None, tensors[0].shape)
            if name in ("mul", "__mul__", "__rmul__") and isinstance(args[1], int | float):
                return self.note("gain", tensors, float(args[1]), tensors[0].shape)
        raise NotDense(f"it calls {name.strip('_')} outside the operations that patchkit fuses")

    def linear(self, module: Any, x: Tensor) -> Tensor:
        return self.note("linear", (x,), module, (*x.shape[:-1], module.out_features))

    def norm(self, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        if type(weight) is not nn.Parameter or weight.shape != x.shape[-1:] or x.shape[-1] > WIDEST_NORM:
            raise NotDense("a norm's weight is sharded or computed, or does not span one row")
        return self.note("norm", (x,), Norm(weight, None, float(eps), offset), x.shape)

    def rope(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_at: int) -> tuple[Tensor, Tensor]:
        if cos is not self.angles[0] or sin is not self.angles[1] or heads_at != 1:
            raise NotDense("it changes its rotary angles")
        return self.note("rope", (q,), None, q.shape), self.note("rope", (k,), None, k.shape)

    def glu(self, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        return self.note("gated activation", (gate, up), activation, gate.shape)

    def attend(self, _mask: Mask, _module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: Any) -> Tensor:
        return self.note("attention", (q, k, v), options, (1, _TOKENS, q.shape[1], v.shape[3]))


def trace(layer: nn.Module, call: LayerCall, projections: list[nn.Module], switches: Switches) -> Form:
    """Raises NotDense."""
    tracer = _Tracer(call.rotated_size)
    x = tracer.note("input", (), None, (1, _TOKENS, call.hidden_size))
    arguments = dict.fromkeys(call.keywords) | {"attention_mask": Mask(tracer.attend, {})}
    with contextlib.ExitStack() as stack:
        stack.callback(TRACER.reset, TRACER.set(tracer))
        stack.enter_context(switches.redirected(tracer.attend))
        stack.enter_context(torch.no_grad())  # and so no checkpoint
        for module in projections:
            stack.enter_context(overridden(module, "forward", functools.partial(tracer.linear, module)))
        try:
            with tracer:
                out = type(layer).forward(layer, x, **arguments | {"position_embeddings": tracer.angles})
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise NotDense(f"it cannot be traced: {error}") from None
    if not isinstance(out, Tensor):
        raise NotDense("it returns more than its hidden states")
    return _Parser(tracer).form(x, out)


class _Parser:
    """Walks back from the output. Values are always [1, tokens, features], with each token's heads side by side."""

    def __init__(self, tracer: _Tracer) -> None:
        self._source = tracer.source

    def form(self, x: Tensor, out: Tensor) -> Form:
        h, mlp_gain, mlp_output, down, product = self._branch(out)
        gated = self._made_by("gated activation", product)
        gate_up, mlp_input = self._projections(gated.inputs, h)
        start, attention_gain, attention_output, o, mixed = self._branch(h)
        attention = self._made_by("attention", mixed)
        heads, sizes = [each.shape[1] for each in attention.inputs], {each.shape[3] for each in attention.inputs}
        q, k, v = attention.inputs
        if rotary := self._source(q).kind == "rope":
            (q,), (k,) = self._made_by("rope", q).inputs, self._made_by("rope", k).inputs
        size = sizes.pop()
        (q, q_norm), (k, k_norm) = (self._optional_norm(each.transpose(1, 2).flatten(2), size) for each in (q, k))
        qkv, attention_input = self._projections((q, k, v.transpose(1, 2).flatten(2)), x)
        if sizes or not torch.equal(start, x) or gated.inputs[0].shape != gated.inputs[1].shape:
            raise NotDense("its heads or its residual stream are not those of a dense layer")
        attending = attention_input, q_norm, k_norm, rotary, attention_output, attention_gain
        shape = Shape((heads[0], heads[1], heads[2]), *attending, mlp_input, gated.detail, mlp_output, mlp_gain)
        return Form(shape, (qkv, [o], gate_up, [down]), attention.detail, size)

    def _made_by(self, kind: str, values: Tensor) -> _Node:
        node = self._source(values)
        whole = node.output.flatten(2) if kind == "attention" else node.output
        if node.kind != kind or not torch.equal(values, whole):
            raise NotDense(f"where a dense layer has its {kind}, it has a {node.kind} or a part of one")
        return node

    def _optional_norm(self, values: Tensor, width: int) -> tuple[Tensor, Norm | None]:
        node = self._source(values)
        if node.kind != "norm":
            return values, None
        places = (values - node.output.min()).long()
        rows = places.reshape(-1, width)
        if node.output.shape[-1] != width or not torch.equal(
            rows, rows[:, :1] // width * width + torch.arange(width, device="cpu")
        ):
            raise NotDense("it normalises queries and keys across heads")
        return node.inputs[0].flatten()[places], node.detail

    def _branch(self, total: Tensor) -> tuple[Tensor, float, Norm | None, nn.Module, Tensor]:
        """For `stream + gain * [norm] linear(inner)`, those five."""
        stream, branch = self._made_by("sum", total).inputs
        if self._source(branch).kind in ("sum", "input"):
            stream, branch = branch, stream
        gain = 1.0
        if self._source(branch).kind == "gain":
            node = self._made_by("gain", branch)
            (branch,), gain = node.inputs, node.detail
        branch, norm = self._optional_norm(branch, branch.shape[-1])
        linear = self._made_by("linear", branch)
        return stream, gain, norm, linear.detail, linear.inputs[0]

    def _projections(self, parts: Sequence[Tensor], stream: Tensor) -> tuple[list[nn.Module], Norm]:
        """The linear maps whose outputs, side by side, are `parts`; and the norm between them and `stream`."""
        nodes = list(dict.fromkeys(map(self._source, parts)))
        linears = [self._made_by("linear", node.output) for node in nodes]
        if not torch.equal(torch.cat(list(parts), 2), torch.cat([node.output for node in linears], 2)):
            raise NotDense("it rearranges the outputs of a projection")
        inputs, norm = self._optional_norm(linears[0].inputs[0], stream.shape[-1])
        if (
            norm is None
            or not torch.equal(inputs, stream)
            or not all(torch.equal(n.inputs[0], linears[0].inputs[0]) for n in linears)
        ):
            raise NotDense("its projections do not read one norm of the residual stream")
        return [node.detail for node in linears], norm
