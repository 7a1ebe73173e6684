"""The rules on every pinned release, against the committed table."""

import functools
from collections import defaultdict
from dataclasses import replace

import pytest
from packaging.version import Version

from patchkit.replacements.coverage import coverage_of
from tests.support import PINNED, ROOT, TRAINED, extended
from tests.trainers.scenarios import SCENARIOS
from tools import compatibility

outcomes_of = functools.cache(compatibility.check_pinned)
REQUIRED = {
    "GRPO": ("head", "packing", "shared-prompt"),
    "DPO": ("head", "packing", "shared-prompt"),
    "SFT": ("head", "packing", "dataset"),
}


def on(release):
    return [outcome for outcome in outcomes_of("trl") if outcome.version == release]


@pytest.fixture(scope="module")
def newest_transformers():
    return compatibility.check("transformers", "--versions", PINNED["checked"]["transformers"][-1])


@pytest.mark.parametrize("package", ["trl", extended("transformers")])
def test_nothing_departs_from_the_table(package):
    assert compatibility.departures(package, outcomes_of(package)) == []


@pytest.mark.parametrize("release", PINNED["checked"]["trl"])
def test_the_main_trainers_get_their_features(release):
    table = coverage_of(on(release))
    assert {table[trainer, feature].status for trainer in REQUIRED for feature in REQUIRED[trainer]} == {"applied"}
    assert all(cell.reason for cell in table.values() if cell.status != "applied")


@pytest.mark.extended
def test_a_rule_that_quietly_stops_matching_is_a_departure(newest_transformers):
    def quiet(outcomes, rule):
        return [replace(o, status="not-needed") if (o.rule, o.version) == (rule, TRAINED[-1]) else o for o in outcomes]

    assert compatibility.departures("trl", quiet(outcomes_of("trl"), "secret-search"))
    newest = on(PINNED["checked"]["trl"][-1]) + newest_transformers
    assert compatibility.losses(newest) == []
    assert compatibility.losses(quiet(newest, "reward-packing"))[0].startswith("Reward has lost packing")


@pytest.mark.extended
def test_the_layer_rules_reach_most_of_transformers(newest_transformers):
    applied = defaultdict(set)
    for outcome in newest_transformers:
        if outcome.status == "applied" and not outcome.module.startswith("transformers.trainer"):
            applied[outcome.module].add(outcome.rule)
    assert len(applied) >= 100
    assert sum(rules >= {"rms-norm", "rope", "gated-mlp"} for rules in applied.values()) >= 75


def test_the_page_is_generated_from_the_table():
    assert compatibility.PAGE.read_text() == compatibility.page_with(compatibility.expected_rows())


@pytest.mark.parametrize("release", TRAINED)
def test_what_the_page_calls_trained_has_a_scenario(release):
    """One in which every saving must run."""
    applied = {trainer for (trainer, _), cell in coverage_of(on(release)).items() if cell.status == "applied"}
    scenarios = [s for s in SCENARIOS.values() if release in s.releases and not s.stock_runs and s.only is None]
    assert {scenario.trainer for scenario in scenarios} == applied - {"helpers"}


def test_the_list_is_in_order_and_ends_at_what_is_installed():
    requirements = (ROOT / "tools" / "requirements.txt").read_text().split()
    for package, versions in PINNED["checked"].items():
        assert versions == sorted(versions, key=Version)
        assert set(PINNED["trained"][package]) <= set(versions)
        assert f"{package}=={versions[-1]}" in requirements and versions[-1] in PINNED["trained"][package]
