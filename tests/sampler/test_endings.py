"""What a product does to its own sums: the logits' scale and cap, and the gate on a layer's second input."""

import pytest
import torch

from patchkit.engine.layers import decode
from patchkit.kernels.decode import gate
from patchkit.kernels.decode.products import Ending, Product
from patchkit.kernels.layers import formulas
from tests.kernels.test_decode import DTYPES, assert_near, exact_product, linears, new
from tests.support import extended
from tests.trainers import test_attention_variants as variants
from tests.trainers.test_fused_layer import build

from . import graphs
from .support import FUSED, PROCESSORS, ran
from .test_attention_variants import TWO_LAYERS
from .test_models import ON_GPU, SHORT, assert_same_logits

REAL = pytest.mark.gpu


@pytest.mark.parametrize(("scale", "cap"), [(3.0, 2.0), (0.25, None)])
def test_a_scale_and_a_cap(scale, cap):
    x, maps = new(3, 96), linears([70], [4], 96, torch.float32, bias=True)
    exact = exact_product(x, maps) * scale
    ours = Product(maps, x.dtype)(x, new(1, 3, 70), Ending(scale, cap))
    assert_near(ours[0], exact if cap is None else (exact / cap).tanh() * cap, x.dtype)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "rank"), [(19, 300, 20, 4), pytest.param(64, 1536, 256, None, marks=REAL)]
)
def test_a_gate_on_a_second_input(rows, inputs, outputs, rank, dtype):
    x, maps = new(rows, inputs, dtype=dtype), linears([outputs], [rank], inputs, dtype, bias=bool(rank))
    side = new(rows, 3, outputs, dtype=dtype)[:, 1]
    ours = Product(maps, dtype)(x, x.new_empty(side.shape), Ending(activation="gelu_tanh", side=side))
    assert_near(ours, formulas.ACTIVATIONS["gelu_tanh"](exact_product(x, maps)) * side, dtype)


@pytest.mark.extended
def test_many_rows_keep_the_splits(journal, monkeypatch):
    monkeypatch.setattr(gate, "MOST_UNSPLIT_ROWS", 1)
    assert_same_logits(variants.build("sharing", False, **TWO_LAYERS), (2,), **SHORT)
    assert ran(journal) == {FUSED, PROCESSORS}


@pytest.mark.parametrize(
    "options",
    [
        {"name": "softcapped", "attention": "eager", "final_logit_softcapping": 1.5},
        extended({"name": "divided", "lora": {"target_modules": ["lm_head"]}}),
    ],
    ids=["cap", "scale"],
)
def test_in_a_graph_the_head_transforms_its_logits(options, journal, monkeypatch):
    endings = []
    monkeypatch.setattr(decode, "Ending", lambda *given: (endings.append(given), Ending(*given))[1])
    if not ON_GPU:
        graphs.emulate(monkeypatch)
    model = build(**options, checkpointing=False, num_hidden_layers=1)
    assert_same_logits(model, (2,), max_new_tokens=4, min_new_tokens=4)
    assert ran(journal) == {"fused layer, as a CUDA graph", PROCESSORS}
    assert endings == [(1.0, 1.5) if options["name"] == "softcapped" else (1 / model.config.logits_scaling, None)]
