"""What a product does to its own sums: the logits' scale and cap."""

import pytest
import torch

from patchkit.engine.layers import decode
from patchkit.kernels.decode.products import Ending, Product
from tests.kernels.test_decode import assert_near, exact_product, linears, new
from tests.support import extended
from tests.trainers.test_fused_layer import build

from . import graphs
from .support import PROCESSORS, ran
from .test_models import ON_GPU, assert_same_logits


@pytest.mark.parametrize(("scale", "cap"), [(3.0, 2.0), (0.25, None)])
def test_a_scale_and_a_cap(scale, cap):
    x, maps = new(3, 96), linears([70], [4], 96, torch.float32, bias=True)
    exact = exact_product(x, maps) * scale
    ours = Product(maps, x.dtype)(x, new(1, 3, 70), Ending(scale, cap))
    assert_near(ours[0], exact if cap is None else (exact / cap).tanh() * cap, x.dtype)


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
