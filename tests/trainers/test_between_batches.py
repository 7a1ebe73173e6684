"""What a trainer repeats for each micro-batch is skipped only where that changes nothing."""

import collections
import cProfile

import pytest
import torch
import trl

import patchkit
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
def patched(monkeypatch):
    if DEVICE == "cpu":  # the interpreter has nothing to add here
        for module in "kernels.head.products", "engine.run.steps", "replacements.operations":
            monkeypatch.setattr(f"patchkit.{module}.backend_for", lambda _: "torch")
    patchkit.patch_all(skip="sampling")
    yield
    patchkit.patch_all(only=())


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
    logs, ahead = collections.defaultdict(list), Ahead(torch.empty(0, device=DEVICE).device)
    for number in range(3):
        assert not logs
        with ahead.micro_batch(lambda number=number: number == 2):
            ahead.rejoin()
            log_later(logs, "kl", torch.tensor(number, device=DEVICE))
    log_later(logs, "kl", torch.tensor(0.5))
    assert logs["kl"] == [0, 1, 2, 0.5] and type(logs["kl"][0]) is int


@pytest.mark.parametrize("has_gradient", [False, True])
def test_only_the_policys_call_lets_the_next_micro_batch_start_early(has_gradient):
    ahead = Ahead(torch.empty(0, device=DEVICE).device)
    with ahead.micro_batch(lambda: False), torch.set_grad_enabled(has_gradient):
        ahead.rejoin_to_score()
    assert ahead.is_ready == has_gradient


@pytest.mark.usefixtures("patched")
def test_a_stop_in_the_middle_of_a_step_keeps_its_logs(tmp_path, monkeypatch):
    """And the trained head is told its tokens' weights, so it never builds its logits again."""

    def reward(completions, **_):
        trainer.control.should_training_stop = True
        return [float(number % 2) for number in range(len(completions))]

    monkeypatch.delattr("patchkit.kernels.head.chunks._recompute")
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_generations": 2}
    fixed = {"bf16": False, "use_cpu": DEVICE == "cpu", "report_to": "none", "max_completion_length": 4}
    args, data = trl.GRPOConfig(str(tmp_path), **sizes, **fixed), tiny.dataset("GRPO", 8)
    trainer = trl.GRPOTrainer(tiny.model("llama"), reward, args, data, processing_class=tiny.tokenizer())
    trainer.train()
    assert trainer.state.global_step == 0 and trainer.state.log_history[-1]["entropy"] > 0
    assert trainer.model.lm_head.weight.grad.any() and not trainer._patchkit_step.ahead._known
