"""Run a module that a trace cannot follow on made-up numbers, to see whether it computes a formula.

It runs on a twin, on the CPU, through its library's torch code alone. It is known code, whose form this only learns.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from patchkit.engine import context
from patchkit.engine.layers.projection import is_linear
from patchkit.engine.layers.trace import Mismatch
from patchkit.engine.model.probe import attempt
from patchkit.engine.model.rows import separate_random_state
from patchkit.engine.model.twin import twins_of
from patchkit.engine.provenance.origins import functions_of, names_in

# Of each token's projections. An epsilon shows in the first, and a clamp in the largest.
_SIZES = 1e-4, 1e-3, 1.0, 0.3, 1.0, 3.0, 1.0, 30.0, 1.0, 0.3, 1.0, 1.0
_TOLERANCE = 1e-4  # of each token's result
_CPU = torch.device("cpu")

Formula = Callable[[Mapping[str, Tensor]], Tensor]


def outputs_of(projection: Any) -> int:
    if not (is_linear(projection) and hasattr(projection, "out_features")):
        raise Mismatch(f"it has a {type(projection).__name__} for a projection")
    return projection.out_features


def confirm(
    module: nn.Module, first: Sequence[str], last: str, shapes: Mapping[str, torch.Size], formula: Formula
) -> None:
    """Raises a Mismatch unless the module is `last(formula)`. Those are the names of its projections.

    The formula gets, by name, each of the `first`'s [tokens, outputs] for the module's input, and a parameter for
    each of the `shapes`.
    """
    generator, modules = torch.Generator(_CPU).manual_seed(0), dict(module.named_children())

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=_CPU)

    x = noise(1, len(_SIZES), outputs_of(modules[last]))
    sizes, output, inputs = x.new_tensor(_SIZES)[:, None], noise(*x.shape), dict[str, list[Tensor]]()
    values = {name: noise(len(_SIZES), outputs_of(modules[name])) * sizes for name in first}
    values |= {name: noise(*shape) for name, shape in shapes.items()}

    def project(name: str, given: Tensor) -> Tensor:
        inputs.setdefault(name, []).append(given.clone())
        return (output if name == last else values[name][None]).clone()

    stubs = {modules[name]: nn.Module() for name in (*first, last)}
    for name in *first, last:
        stubs[modules[name]].forward = partial(project, name)
    with twins_of(module, stubs, training=True) as twins, context.using(trace=None), separate_random_state(_CPU):
        for name in shapes:
            owner, _, own = name.rpartition(".")
            twins[module].get_submodule(owner)._parameters[own] = values[name].clone()
        forward = _in_torch(inspect.unwrap(type(module).forward), {})
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            with _ExactProducts():
                result = attempt(lambda: forward(twins[module], x.clone()))
            expected = formula({name: value.double() for name, value in values.items()})
    if isinstance(result, Exception):
        raise Mismatch(f"it fails on patchkit's test input: {result}")
    is_direct = all(len(inputs.get(name, ())) == 1 and torch.equal(inputs[name][0], x) for name in first)
    if not (is_direct and len(inputs.get(last, ())) == 1 and isinstance(result, Tensor) and result.equal(output)):
        raise Mismatch("it does not lie between one call of each of its projections")
    (found,) = inputs[last]
    is_shaped_so = found.shape == (1, *expected.shape)
    if not (is_shaped_so and ((found[0] - expected).norm(dim=1) <= _TOLERANCE * expected.norm(dim=1)).all()):
        raise Mismatch("between its projections it computes something that patchkit's kernels do not")


def _in_torch(function: FunctionType, namespace: dict[str, Any]) -> FunctionType:
    """A copy that calls its file's functions as they are written, and not the kernels that their decorators pick."""
    file = function.__globals__
    if not namespace:
        namespace.update(file)
    copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    namespace[function.__code__.co_qualname] = copy
    for name in names_in(function.__code__) & file.keys():
        written = (x for x in functions_of(file[name]) if x.__globals__ is file and x.__code__.co_qualname == name)
        if namespace[name] is file[name] and (found := next(written, None)):
            _in_torch(found, namespace)
    return copy


class _ExactProducts(TorchFunctionMode):
    """`torch.set_float32_matmul_precision` lets some CPUs multiply float32 in 16 bits."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("matmul", "__matmul__") and not kwargs:
            return func(*(each.double() for each in args)).to(args[0].dtype)
        return func(*args, **kwargs or {})
