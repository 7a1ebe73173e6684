"""What a step through a model's own modules may do, if it is to be replayed."""

import pytest
import torch

from patchkit.engine.sample.steady import watched
from tests.trainers.test_planner import DEVICE

STEADY = {
    "a layer": lambda module, x: module(x).softmax(-1).to(torch.bfloat16).reshape(2, -1),
    "a router": lambda _, x: torch.zeros_like(x).scatter_(1, x.topk(2).indices, 1).masked_fill(x > 0, 0),
    "a gather": lambda _, x: x[x.argmax(0)],
    "a buffer in place": lambda module, x: module.total.add_(x.sum()),
}
UNSTEADY = {
    "reads a number": lambda _, x: x * x.sum().item(),
    "branches": lambda _, x: x if x.any() else -x,
    "takes a mask": lambda _, x: x[x > 0],
    "fills a mask": lambda _, x: x.index_put([x > 0], x[0, 0]),
    "uploads": lambda _, x: x + torch.tensor([1.0], device=DEVICE),
    "unknown": lambda _, x: torch.histc(x),
    "draws": lambda _, x: torch.dropout(x, 0.5, True),
    "counts": lambda module, _: setattr(module, "calls", module.calls + 1),
    "keeps a list": lambda module, x: module.seen.append(x),
    "replaces a buffer": lambda module, x: setattr(module, "total", module.total + x.sum()),
}


def is_steady(step, draws=False):
    module, x = torch.nn.Linear(4, 4, device=DEVICE), torch.randn(3, 4, device=DEVICE)
    module.calls, module.seen = 0, []
    module.register_buffer("total", x.sum())
    return watched(lambda: step(module, x), [module], x.device, draws)[1]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", STEADY | UNSTEADY)
def test_a_step(name, mode):
    with mode():
        assert is_steady((STEADY | UNSTEADY)[name]) == (name in STEADY)


def test_a_graph_that_draws_may_hold_dropout():
    assert is_steady(UNSTEADY["draws"], draws=True)


def test_a_deterministic_scatter_may_wait(monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert not is_steady(STEADY["a router"])
