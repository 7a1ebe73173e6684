"""A process that trains through the kernels at many lengths, and prints what Triton compiled for each, as JSON."""

import argparse
import functools
import json

import torch
import triton

from patchkit.kernels.head import products
from patchkit.kernels.layers import api

from . import test_every_loss, test_layer_parts, test_layers
from .test_attention import layout_of


def loss(name, train, length):
    inputs = test_every_loss.problem((2, length), 16, 1001, torch.bfloat16)
    inputs["targets"][0, 1::3] = -100
    return list(test_every_loss.run(test_every_loss.LOSSES[name][0], inputs, train=train).values())


def operation(name, length):
    inputs, frozen = test_layers.inputs_for(name, torch.bfloat16, (2, 3, length, 20))
    trained = [x.requires_grad_() for i, x in enumerate(inputs) if i not in frozen]
    out = test_layers.CASES[name][0](*inputs)
    outputs = out if isinstance(out, tuple) else (out,)
    return [*outputs, *torch.autograd.grad(outputs, trained, [x.detach() for x in outputs])]


def fused_layer(length):
    layer, layout = test_layer_parts.build(torch.bfloat16), layout_of([(length, 0), (3, length // 2 + 1)])
    out = test_layer_parts.fused(layer, layout, *test_layer_parts.states(layout, torch.bfloat16), recompute=True)
    return [out, *torch.autograd.grad(out, layer.tensors, out.detach())]


JOBS = {
    **{name: functools.partial(loss, name, ["hidden", "weight", "bias"]) for name in test_every_loss.LOSSES},
    **{name: functools.partial(operation, name) for name in test_layers.CASES},
    "frozen-head": functools.partial(loss, "head", ["hidden"]),
    "fused-layer": fused_layer,
}


def pretend():
    """Triton chooses each launch's variant as it would for a GPU, and then neither compiles nor runs it."""
    from tools.compile_kernels import Driver

    triton.runtime.driver.set_active(Driver("sm_90"))
    triton.compiler.compile = lambda *_, **__: object()
    run = triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **options: run(*args, **options | {"warmup": True})
    products.backend_for = api.backend_for = lambda _: "triton"
    torch.use_deterministic_algorithms(True)  # fills what the kernels leave unwritten


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("longest", type=int)
    parser.add_argument("jobs", nargs="+", choices=JOBS)
    parser.add_argument("--pretend", action="store_true")
    options, compiled, report = parser.parse_args(), [], {}
    if options.pretend:
        pretend()
    triton.knobs.runtime.jit_cache_hook = lambda fn, **_: compiled.append(fn.name)
    for name in options.jobs:
        repeats = all(map(torch.equal, JOBS[name](5), JOBS[name](5)))
        report[name] = {"repeats": repeats, "compiled": []}
        for length in range(1, options.longest + 1):
            JOBS[name](length)
            report[name]["compiled"] += [(length, kernel) for kernel in compiled]
            compiled.clear()
    print(json.dumps(report))


if __name__ == "__main__":
    main()
