"""Real SFTTrainers, stock and patched in processes of their own, on a release of each generation of TRL."""

import functools
import pickle
import subprocess
import sys

import pytest

from tests.dataset.releases import cases_of
from tests.processes.forks import forking_python
from tests.support import ROOT, TRAINED, environment, extended, runnable

NEW = TRAINED[-1]


def on(release, *values):
    return (pytest.param if release == NEW else extended)(release, *values)


@pytest.fixture(scope="session")
def results(tmp_path_factory):
    @functools.cache
    def folder_of(release, is_stock):
        return tmp_path_factory.mktemp("dataset")

    @functools.cache
    def finished(release, mode):
        variables = environment(*runnable(release), OMP_NUM_THREADS=1)
        # A fingerprint must not depend on the hash seed, which forks have in common.
        python = [sys.executable] if mode == "again" else forking_python(variables)
        command = [*python, "-m", "tests.dataset.worker", mode, folder_of(release, mode == "stock")]
        return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=900)

    @functools.cache
    def of(release, mode):
        process = finished(release, mode)
        assert process.returncode == 0, process.stderr[-4000:]
        found = pickle.loads((folder_of(release, mode == "stock") / f"{mode}.pickle").read_bytes())
        assert found["trl"] == release
        return found | {"forks": process.stderr.count("just got forked")}

    return of


@pytest.mark.parametrize(("release", "name"), [on(release, name) for release in TRAINED for name in cases_of(release)])
def test_a_user_sees_what_stock_shows(results, release, name):
    case = cases_of(release)[name]
    (stock, _), (patched, paths) = results(release, "stock")[name], results(release, "patched")[name]
    ours = [warning for warning in patched["warnings"] if warning.startswith("patchkit:")]
    assert patched | {"warnings": [warning for warning in patched["warnings"] if warning not in ours]} == stock
    assert len(ours) == sum(status == "declined" for status, _ in paths)

    assert case.error in (stock["error"] or "") if case.error else stock["error"] is None
    assert stock["rows"] or case.error or name == "only-empty-ids"
    assert case.warning is None or any(case.warning in warning for warning in stock["warnings"])
    assert tuple(how for _, how in paths) == case.passes


@pytest.mark.parametrize("release", [*map(on, TRAINED)])
def test_the_cache_serves_what_has_not_changed(results, release):
    stock, patched = (results(release, mode)["caching"] for mode in ("stock", "patched"))
    assert {name: run[1:] for name, run in patched.items()} == {name: run[1:] for name, run in stock.items()}
    expected = [2, 0, 1, 2, 2] if release.startswith("0.") else [4, 0, 2, 4, 4]
    assert [passes for _, passes, _ in patched.values()] == expected
    assert patched["first"][0] == patched["second"][0]
    assert len({fingerprint for fingerprint, *_ in patched.values()}) == 4


@pytest.mark.parametrize("release", [*map(on, TRAINED)])
def test_forks_are_as_quiet_as_under_stock(results, release):
    assert results(release, "patched")["forks"] == results(release, "stock")["forks"]


def test_a_new_process_finds_the_cache(results):
    first, again = (results(NEW, mode)["caching"] for mode in ("patched", "again"))
    assert again == {name: (fingerprint, 0, rows) for name, (fingerprint, _, rows) in first.items()}


def test_spawned_workers(results):
    expected = results(NEW, "stock")["spawned"][0], results(NEW, "patched")["spawned"][1]
    assert results(NEW, "again")["spawned"] == expected
