"""What the tests of the preference and distillation losses share."""

import pytest
import torch

from patchkit.kernels.head import products
from tests.kernels.reference import DEVICE, error

LEAVES = ("hidden", "weight", "bias")


def head(shape, size, vocabulary, dtype=torch.float32, prefix="", spread=3.0):
    """Drawn on the CPU, so that every device gets the same."""
    tensors = {
        "hidden": torch.randn(*shape, size),
        "weight": torch.randn(vocabulary, size) * spread / size**0.5,
        "bias": torch.randn(vocabulary),
    }
    return {prefix + name: x.to(DEVICE, dtype) for name, x in tensors.items()}


def logits_of(hidden, weight, bias, logit_scale=1.0, softcap=None):
    z = torch.nn.functional.linear(hidden, weight, bias)
    z = z.to(torch.promote_types(z.dtype, torch.float32)) * logit_scale
    return z if softcap is None else softcap * (z / softcap).tanh()


def doubled(inputs):
    return {name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in inputs.items()}


def run(function, inputs, upstream=1.0, train=LEAVES, **options):
    """What `function` returns, a named tuple or a dict, and the gradients of its loss, by name."""
    leaves = {name: inputs[name].detach().requires_grad_() for name in train if inputs[name] is not None}
    found = function(**inputs | leaves, **options)
    found = found if isinstance(found, dict) else found._asdict()
    gradients = torch.autograd.grad(found["loss"] * upstream, list(leaves.values())) if leaves else ()
    outputs = {name: torch.as_tensor(x).detach() for name, x in found.items() if x is not None}
    return outputs | dict(zip(leaves, gradients, strict=True))


def assert_matches(found, expected, tolerance=2e-5):
    for name, value in expected.items():
        assert found[name].shape == value.shape, name
        assert error(found[name].cpu(), value.cpu()) <= tolerance, name


def strided(x):
    """The same values, with no stride of 1 or in the usual order."""
    if not torch.is_tensor(x) or x.ndim == 0:
        return x
    backwards = range(x.ndim - 1, -1, -1)
    return torch.stack([x.permute(*backwards)] * 2, dim=-1)[..., 1].permute(*backwards)


def use_path(monkeypatch, name):
    if name == "triton":
        pytest.importorskip("triton")
    monkeypatch.setattr(products, "backend_for", lambda _: name)


def use_tiles_of(monkeypatch, rows):
    monkeypatch.setattr(products, "_MOST_ROWS", rows)


def count_products(monkeypatch):
    """A list that grows by the number of tokens in each matrix product."""
    project, add, tokens = products.Workspace.project, products.Sums.add, []

    def counted_add(sums, tile, *rest):
        tokens.extend(len(tile) for total in sums[:2] if total is not None)
        add(sums, tile, *rest)

    monkeypatch.setattr(products.Workspace, "project", lambda *x: (tokens.append(len(x[1])), project(*x))[1])
    monkeypatch.setattr(products.Sums, "add", counted_add)
    return tokens
