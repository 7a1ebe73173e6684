"""Users' own code, put into a run at any place and step, against the same code in a stock process."""

import pytest
import torch

from tests.support import extended

from .contract import assert_same_training, assert_sampled, assert_savings, paths_of, whole
from .foreign import ALL, KINDS, PLAN, REGROUPING
from .intrusions import LATE, MIXED, OLDER, SAMPLED, SINGLE, VOUCHED
from .scenarios import NEW, SCENARIOS


def results(runs, release, name):
    """The patched and the stock result of a scenario, and stock's without the code."""
    wanted = ("patched", name), ("stock", name), ("stock", SCENARIOS[name].differs_from)
    return [runs[release, mode].result(each) for mode, each in wanted]


def assert_shown_the_same(patched, stock):
    """As often, in the same order and shapes, and with the same values."""
    assert [call[:2] for call in patched["seen"]] == [call[:2] for call in stock["seen"]]
    assert [call[2] for call in patched["seen"]] == pytest.approx([call[2] for call in stock["seen"]], 1e-3, 1e-7)


def statuses(patched, feature, stage="training"):
    return {status for at, status, _ in paths_of(patched, feature) if at == stage}


def assert_the_sampler_yields(patched, scenario):
    """To code in the model, and to no other. Only the newest release's reduction is part of the model."""
    kind = scenario.intrusions[0].kind
    is_in_model = KINDS[kind].cost in (PLAN, ALL) and (kind != "patched_reduction" or patched["trl"] == NEW)
    if scenario.trainer == "GRPO" and is_in_model:
        assert paths_of(patched, "sampling") and "ran" not in statuses(patched, "sampling", "sampling")
    else:
        assert_sampled(patched, scenario)


@pytest.mark.parametrize(("release", "name"), [*SINGLE, *(extended(*case) for case in OLDER)])
def test_each_kind_trains_as_in_stock_and_costs_only_what_it_can_see(runs, release, name):
    (patched, stock, plain), scenario = results(runs, release, name), SCENARIOS[name]
    kind = scenario.intrusions[0].kind
    assert_same_training(patched, stock)
    assert_shown_the_same(patched, stock)
    assert_the_sampler_yields(patched, scenario)
    if (cost := KINDS[kind].cost) is None:
        assert_savings(patched, scenario)
        assert not patched["warnings"]
        return
    ours, before = (torch.cat(list(map(whole, run["gradients"]))) for run in (stock, plain))
    assert kind == "reading_hook" or (ours - before).norm() > 1e-3 * before.norm(), "the code does nothing"
    assert statuses(patched, "head") == {"declined" if cost == ALL else "ran"}
    assert statuses(patched, "packing") == {ALL: set(), PLAN: {"declined"}, REGROUPING: {"ran"}}[cost]
    assert "ran" not in statuses(patched, "shared-prompt", "regrouping")
    if cost == REGROUPING:
        assert "ran" in statuses(patched, "skip-zero") & statuses(patched, "shared-prompt")
    origin = "modeling_glm.py" if kind == "another_models_helper" else "foreign.py"
    assert any(origin in text and "patchkit.tokenwise" in text for text in patched["warnings"]), patched["warnings"]


@pytest.mark.parametrize(("release", "name"), [extended(*case) for case in SAMPLED])
def test_the_other_kinds_too_see_stocks_sampling(runs, release, name):
    patched, stock, _ = results(runs, release, name)
    assert_same_training(patched, stock)
    assert_shown_the_same(patched, stock)
    assert_the_sampler_yields(patched, SCENARIOS[name])


@pytest.mark.parametrize(("release", "name"), VOUCHED)
def test_code_that_is_vouched_for_keeps_every_saving(runs, release, name):
    patched, stock, _ = results(runs, release, name)
    assert_same_training(patched, stock)
    assert_savings(patched, SCENARIOS[name])
    assert_sampled(patched, SCENARIOS[name])
    assert patched["seen"] and not patched["warnings"]


@pytest.mark.parametrize(("release", "name"), LATE)
def test_rows_that_are_already_regrouped_go_back_to_stocks_micro_batches(runs, release, name):
    patched, stock, _ = results(runs, release, name)
    assert_same_training(patched, stock)
    assert_shown_the_same(patched, stock)
    assert "ran" in statuses(patched, "shared-prompt", "regrouping") and patched["warnings"]


@pytest.mark.parametrize(("release", "name"), [*MIXED[:16], *(extended(*case) for case in MIXED[16:])])
def test_random_code_at_a_random_place_and_step(runs, release, name):
    (patched, stock, _), intrusions = results(runs, release, name), SCENARIOS[name].intrusions
    assert_same_training(patched, stock)
    if not any(each.vouched for each in intrusions):
        assert_shown_the_same(patched, stock)
    costly = [each for each in intrusions if KINDS[each.kind].cost in (PLAN, ALL) and not each.vouched]
    free_steps = [step for step in range(3) if not any(each.step <= step < (each.until or 3) for each in costly)]
    assert ("ran" in statuses(patched, "packing")) == bool(free_steps)
    assert bool(patched["warnings"]) >= bool(costly)
