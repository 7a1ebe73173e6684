"""A sharded model's layers are read once, and again only when what is gathered into them has changed."""

import pytest
import torch

from patchkit.engine.layers import readings

from .test_fused_layer import build, patched, stock_code  # noqa: F401
from .test_graphs import batch
from .test_planner import padded, planned

pytestmark = pytest.mark.usefixtures("planner")


@torch.no_grad()
def test_only_a_changed_layer_is_read_again(monkeypatch):
    model, readers, reader = build("llama", lora={}), [], readings.Reader
    monkeypatch.setattr(readings, "is_sharded", lambda _: True)
    monkeypatch.setattr(readings, "Reader", lambda *args: (readers.append(1), reader(*args))[1])

    def count():
        readers.clear()
        ours = planned(model, *batch(4)[:2])
        with stock_code():
            torch.testing.assert_close(ours, padded(model, *batch(4)[:2]), rtol=1e-4, atol=1e-4)
        return len(readers)

    layers, head = model.get_decoder().layers, model.get_output_embeddings()
    assert count() == len(layers)
    head.weight = torch.nn.Parameter(head.weight.clone())  # as when FSDP leaves it whole after a forward
    assert count() == 0
    layers[0].input_layernorm.weight = torch.nn.Parameter(2 * layers[0].input_layernorm.weight)
    assert count() == 1
    layers[1].mlp.down_proj.scaling["default"] *= 3
    assert count() == len(layers)
