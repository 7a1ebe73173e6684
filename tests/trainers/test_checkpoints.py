"""A run saved with patchkit resumes without it, and the other way round."""

import pytest
import torch

from tests.support import run

from .contract import whole
from .resume import NAMES


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for mode, *resumed in ("stock",), ("patched", "stock"), ("stock", "patched"):
        run(["-m", "tests.trainers.resume", mode, mode, *resumed], cwd=folder, forked=True)
    return folder


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("kind", ["patched/unbroken", "patched/resumed", "stock/resumed"])
def test_the_weights_end_as_in_an_unbroken_stock_run(runs, kind, name):
    ours, theirs = (whole(torch.load(runs / each / name / "change.pt")) for each in (kind, "stock/unbroken"))
    assert theirs.norm() > 0 and (ours - theirs).norm() <= 1e-4 * theirs.norm()
    assert (runs / kind / name / "out" / "checkpoint-2").exists() == kind.endswith("unbroken")


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_has_stocks_files_and_none_names_patchkit(runs, name):
    ours, theirs = (runs / mode / "unbroken" / name / "out" for mode in ("patched", "stock"))
    files = {path.relative_to(ours): path for path in ours.rglob("*") if path.is_file()}
    assert files.keys() == {path.relative_to(theirs) for path in theirs.rglob("*") if path.is_file()}
    assert any(path.name == "training_args.bin" for path in files)
    assert [path for path in files.values() if b"patchkit" in path.read_bytes().lower()] == []
