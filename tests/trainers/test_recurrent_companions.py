"""Other kernels for the recurrent mixers, from the Hub or installed, leave the layers fused and are never run."""

import inspect
import sys

import pytest
import torch
from transformers import integrations
from transformers.models.lfm2 import modeling_lfm2

from tests.support import extended

from .test_fused_layer import assert_fused, patched  # noqa: F401 - a fixture
from .test_hub_kernels import served  # noqa: F401 - a fixture
from .test_planner import padded, planned
from .test_recurrent_parts import CONV, DELTA, batch, hybrid

pytestmark = pytest.mark.usefixtures("planner")
LAYER = """
class {}(torch.nn.Module):
    def forward(self, {}):
        raise SystemError
"""
FUNCTIONS = {
    "chunk_gated_delta_rule": "torch_chunk_gated_delta_rule",
    "recurrent_gated_delta_rule": "torch_recurrent_gated_delta_rule",
    "causal_conv1d_fn": "causal_conv1d_fn",
    "causal_conv1d_update": "causal_conv1d_update",
}


def assert_scores(model, expected, journal):
    with torch.no_grad():
        torch.testing.assert_close(planned(model, *batch()[:2]), expected, rtol=1e-4, atol=1e-4)
    assert_fused(journal)


@pytest.mark.parametrize(("name", "training"), [(DELTA, False), extended(DELTA, True), (CONV, True)])
def test_the_default_hub_kernels(name, training, served, journal):  # noqa: F811
    model = hybrid(name).train(training)
    expected, file = padded(model, *batch()[:2]), sys.modules[type(model).__module__]
    exec(LAYER.format("FusedRMSNormGated", "hidden_states, gate"), vars(served))
    for layer, function in FUNCTIONS.items():
        if hasattr(file, function):  # a kernel must have the same kinds of parameters
            parameters = inspect.signature(getattr(file, function).forward).parameters.values()
            names = [f"**{x.name}" if x.kind is x.VAR_KEYWORD else f"{x.name}=None" for x in parameters]
            exec(LAYER.format(layer, ", ".join(names)), vars(served))
    model.set_use_kernels(True)
    with pytest.raises(SystemError):
        padded(model, *batch()[:2])
    assert_scores(model, expected, journal)


def test_an_installed_convolution(tmp_path, monkeypatch, journal):
    (tmp_path / "causal_conv1d.py").write_text("def causal_conv1d_fn(x, weight, bias=None):\n    raise SystemError")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "causal_conv1d", None)  # so that it is forgotten afterwards
    del sys.modules["causal_conv1d"]
    monkeypatch.setattr(integrations.hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {})
    model = hybrid(CONV)
    expected, stock = padded(model, *batch()[:2]), modeling_lfm2.causal_conv1d_fn
    written = inspect.unwrap(inspect.getclosurevars(stock.forward).nonlocals["func"])
    decorate = integrations.use_kernel_func_from_hub_with_fallback("causal_conv1d_fn", "causal_conv1d")
    monkeypatch.setattr(modeling_lfm2, "causal_conv1d_fn", decorate(written))
    with pytest.raises(SystemError):
        padded(model, *batch()[:2])
    assert_scores(model, expected, journal)
