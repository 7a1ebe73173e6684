"""Dropout in expectation. The sides take turns in this process, on a small model and a trainer's bare bones."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from patchkit.cli.verification import models, redraws
from patchkit.cli.verification.contract import Outcome, judge
from patchkit.cli.verification.expectation import expectation
from patchkit.cli.verification.output import findings
from patchkit.cli.verification.records import Draws, Job
from patchkit.cli.verification.redraws import MicroBatch, redraw, switch
from patchkit.patcher.report import Journal
from patchkit.replacements.reasons import TrainerWhy, Why
from tests.cli.test_contract import run, step
from tests.trainers import tiny


class Model(nn.Module):
    def __init__(self, drop, rate):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.drop, self.dropout = nn.ModuleList(nn.Linear(32, 32) for _ in range(2)), drop, rate

    def forward(self, x):
        return (self.layers[1](self.drop(self.layers[0](x).tanh(), self.dropout)) * x).sum(1).mean()


class Trainer:
    args = SimpleNamespace(gradient_accumulation_steps=1)
    accelerator = SimpleNamespace(backward=torch.Tensor.backward, scaler=None)

    def compute_loss_context_manager(self):
        return contextlib.nullcontext()

    def compute_loss(self, model, inputs, num_items_in_batch):
        return model(**inputs)


def draws(side, drop=nn.functional.dropout, rate=0.1):
    model = Model(drop, rate)
    switch(rates := models.rates_in(model), on=False)
    batch = MicroBatch(model, {"x": torch.randn(256, 32)}, None, True)
    found = redraw(Job(None, None, side, 1, 24, None), Trainer(), batch, dict(model.named_parameters()), rates, str)
    return found and replace(found, has_fast_path=True)


def verdict_on(stock, patched):
    sides = [run(step(), dropout="dropout 0.1", draws=each) for each in (stock, patched)]
    return (verdict := judge(*sides)), findings(*sides, verdict)


@pytest.mark.parametrize(
    ("drop", "fault"),
    [
        (lambda x, p: x * (torch.rand_like(x) >= p) / (1 - p), None),
        (lambda x, p: x, "spread"),
        (lambda x, p: nn.functional.dropout(x, 2 * p), "spread"),
        (lambda x, p: nn.functional.dropout(nn.functional.dropout(x, p), p), "spread"),
        (lambda x, p: nn.functional.dropout(x, p) * (1 - p), "scale"),
        (lambda x, p: nn.functional.dropout(x, p) + p * x.roll(1, 1), "mean"),
        (lambda x, p: x * torch.nan if p else x, "mean"),
    ],
    ids=["right", "missing", "doubled", "twice", "unscaled", "biased", "not-finite"],
)
def test_only_the_right_dropout_passes(drop, fault):
    verdict, shown = verdict_on(draws("stock"), draws("patched", drop))
    failed = {check.name for check in verdict.dropout.checks if not check.within_bound}
    assert fault in failed if fault else not failed
    assert verdict.outcome == (Outcome.MISMATCH if fault else Outcome.PASSED)
    assert verdict.reason.startswith("under dropout") == ("OVER" in shown) == bool(fault)
    assert "24 draws a side" in shown and "not tried" not in verdict.reason


@pytest.mark.parametrize(
    "noise",
    [
        lambda rng: rng.normal(size=64),
        lambda rng: rng.normal() * np.ones(64),
        lambda rng: rng.standard_t(3) * rng.normal(size=64),
        lambda rng: (rng.random() < 0.1) * np.ones(64),
    ],
    ids=["every-direction", "one-direction", "heavy-tails", "a-dropped-layer"],
)
def test_equal_sides_pass(noise):
    rng = np.random.default_rng(0)

    def side():
        drawn = [{"weight": 1 + noise(rng)} for _ in range(16)]
        return Draws({"weight": np.ones(64)}, drawn, drawn)

    assert not any(list(expectation(side(), side()).faults()) for _ in range(200))


def test_shared_prompts_may_have_another_spread():
    shared = draws("patched", lambda x, p: x * nn.functional.dropout(torch.ones(32), p))
    assert list(expectation(draws("stock"), shared).faults())
    assert not list(expectation(draws("stock"), replace(shared, apart=draws("control").drawn)).faults())


@pytest.mark.parametrize(
    ("stock", "patched", "why"),
    [
        (lambda: Draws(untried="--draws is 0"), Draws, "--draws is 0"),
        (lambda: draws("stock"), lambda: replace(draws("patched"), has_fast_path=False), "no fast path"),
        (lambda: draws("stock", rate=1e-9), lambda: draws("patched", rate=1e-9), "too weak"),
    ],
)
def test_what_was_not_tried_is_named(stock, patched, why):
    verdict, shown = verdict_on(stock(), patched())
    assert verdict.outcome == Outcome.PASSED and verdict.reason.endswith("Dropout was not tried.")
    assert all(words in shown for words in ("dropout 0.1", "NOT tried", why))


def test_a_saving_that_dropout_costs_is_named(monkeypatch):
    monkeypatch.setattr(redraws, "JOURNAL", journal := Journal())

    def drop(x, p):
        journal.record("packing", "Trainer", "training", Why.NEFTUNE())
        journal.record("shared-prompt", "Trainer", "training", TrainerWhy.SHARED_DROPOUT() if p else "by token ids")
        return nn.functional.dropout(x, p)

    _, shown = verdict_on(draws("stock"), draws("patched", drop))
    assert "saves less than the times show. shared-prompt: " in shown and "packing" not in shown


def test_a_rate_that_training_never_uses_is_no_dropout():
    assert draws("stock", lambda x, p: x) is None


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("llama", {}, ""),
        ("llama", {"attention_dropout": 0.2}, "attention_dropout 0.2"),
        ("dropout", {}, "drop 0.1, attn_dropout 0.1, resid_dropout 0.1, dropout 0.1"),
        ("balanced-moe", {"router_jitter_noise": 0.01}, "jitter_noise 0.01"),
    ],
)
def test_rates_are_named_and_switched(name, changes, expected):
    rates = models.rates_in(model := tiny.model(name, **changes))
    switch(rates, on=False)
    assert models.describe(rates) == expected and not models.rates_in(model)
    switch(rates, on=True)
    assert models.rates_in(model) == rates
