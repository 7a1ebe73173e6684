"""Each quick walk over a model against the one that it replaces, as the model changes."""

import gc
import weakref

import peft
import pytest
import torch
from torch import nn

from patchkit.engine.provenance.description import all_modules
from patchkit.replacements.trainer_loop import steps
from patchkit.replacements.trainer_loop.adapters import without_adapters

from . import tiny
from .test_planner import DESCRIPTION


def adapted():
    return peft.get_peft_model(tiny.model("tied"), peft.LoraConfig(target_modules="all-linear"))


class Forwarding(nn.Module):
    def __getattr__(self, name):
        return False if name == "gradient_checkpointing" else super().__getattr__(name)


def test_the_walks_follow_the_model():
    model = adapted()
    layers = model.get_decoder().layers
    changes = [
        lambda: None,
        lambda: layers[0].mlp.add_module("again", layers[1].mlp),
        lambda: layers[0].add_module("none", None),
        lambda: layers[1].mlp.up_proj.lora_A._modules.update(default=nn.Linear(2, 3)),
        lambda: layers[1].mlp.up_proj.register_parameter("extra", nn.Parameter(torch.ones(7))),
        lambda: setattr(layers[1].mlp.up_proj.extra, "data", torch.ones(9)),
        lambda: layers.insert(1, Forwarding()),
        lambda: setattr(layers[0].mlp, "gradient_checkpointing", False),
        lambda: layers.pop(0),
    ]
    for change in changes:
        change()
        assert all_modules(model) == list(steps.modules_of(model)) == list(model.modules())
        assert list(map(id, steps.parameters_of(model))) == list(map(id, model.parameters()))
        assert steps.size_without_embeddings(model) == model.num_parameters(exclude_embeddings=True)
        candidates = list(steps.modules_that_may_have(model, "gradient_checkpointing"))
        ours, theirs = ([m for m in ms if hasattr(m, "gradient_checkpointing")] for ms in (candidates, model.modules()))
        assert ours == theirs and len(candidates) < 10


def test_a_walk_does_not_keep_the_model():
    model = adapted()
    steps.size_without_embeddings(model)
    model.get_decoder().cycle = [model.get_decoder()]
    inner = weakref.ref(model.get_decoder())
    del model
    gc.collect()
    assert inner() is None


def test_a_model_keeps_its_own_way_to_walk():
    class Partial(nn.Linear):
        def named_parameters(self, *args, **options):
            yield "bias", self.bias

    for model, kept in (nn.Linear(2, 2), False), (Partial(2, 2), True):
        model(torch.ones(2)).sum().backward()
        steps.drop_gradients(model)
        assert model.bias.grad is None and (model.weight.grad is not None) == kept
        assert len(list(steps.parameters_of(model))) == 2 - kept


@pytest.mark.filterwarnings("ignore:The model contains some adapter layers")
@pytest.mark.parametrize("disabled", [0, 1, 100])
def test_adapters_are_switched_as_peft_switches_them(disabled, monkeypatch):
    def states(context):
        model = adapted()
        layers = [module for module in model.modules() if isinstance(module, peft.tuners.lora.Linear)]
        for layer in layers[:disabled]:
            layer.enable_adapters(False)

        def state():
            return (
                [x.disable_adapters for x in layers],
                [p.requires_grad for p in model.parameters()],
                set(vars(model)) - {DESCRIPTION},
            )

        with context(model):
            inside = state()
        return inside, state()

    expected, reports, report = states(peft.PeftModel.disable_adapter), [], peft.peft_model.get_model_status
    monkeypatch.setattr(peft.peft_model, "get_model_status", lambda model: (reports.append(1), report(model))[1])
    assert states(without_adapters) == expected and len(reports) == bool(disabled)
