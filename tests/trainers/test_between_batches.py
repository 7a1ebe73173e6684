"""What a trainer repeats for each micro-batch is skipped only where that changes nothing."""

import cProfile

import pytest
import torch

from patchkit.engine.ahead import Ahead
from patchkit.engine.provenance.description import description_of
from patchkit.replacements.trainer_loop import count_parameters, log_later, set_training, without_nan

from . import tiny
from .test_planner import DEVICE

NAN = float("nan")


def calls(function, model, name):
    """How often it calls anything of that name."""
    with cProfile.Profile() as profile:
        function(model)
    return sum(entry.callcount for entry in profile.getstats() if getattr(entry.code, "co_name", "") == name)


@pytest.fixture
def model():
    description_of(built := tiny.model("llama").train())
    return built


def test_a_module_in_evaluation_mode_is_set_to_train(model):
    assert not calls(set_training, model, "train")
    model.model.layers[1].mlp.eval()
    set_training(model)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("place", ["instance", "subclass", "torch"])
def test_a_train_method_of_the_users_is_called(model, place, monkeypatch):
    modes, norm = [], model.model.norm
    if place == "instance":
        norm.train = modes.append
    elif place == "subclass":
        norm.__class__ = type("Own", (type(norm),), {"train": lambda _, mode: modes.append(mode)})
    else:
        monkeypatch.setattr(torch.nn.Module, "train", lambda _, mode: modes.append(mode))
    set_training(model)
    assert modes == [True]


def test_the_count_of_parameters_follows_the_model(model):
    def grow():
        model.model.norm.weight.data = torch.ones(99)

    def add():
        model.extra = torch.nn.Linear(3, 5)

    def embed():
        model.extra, weight = torch.nn.Embedding(5, 3), model.extra.weight
        model.extra.weight = weight

    for change in grow, add, embed:
        count_parameters(model)
        assert not calls(count_parameters, model, "num_parameters")
        change()
        assert count_parameters(model) == model.num_parameters(exclude_embeddings=True)


@pytest.mark.parametrize(
    ("values", "least", "most"), [([NAN, 3.0, -1.0, NAN], -1, 3), ([NAN] * 2, NAN, NAN), (2, 2, 2)]
)
def test_the_extremes_leave_out_nan(values, least, most):
    found = without_nan(torch.tensor(values))
    assert [found.min().item(), found.max().item()] == pytest.approx([least, most], nan_ok=True)


def test_logs_are_whole_and_in_order_after_the_last_micro_batch():
    log, ahead = [], Ahead(torch.empty(0, device=DEVICE).device)
    for number in range(3):
        assert not log
        with ahead.micro_batch(is_last=number == 2):
            ahead.rejoin()
            log_later(log, torch.tensor(number, device=DEVICE))
    log_later(log, torch.tensor(0.5))
    assert log == [0, 1, 2, 0.5] and type(log[0]) is int
