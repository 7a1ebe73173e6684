"""Under each wrapper, on two ranks: a run saved with patchkit resumes without it, and the other way round."""

import pytest
import torch

from tests.support import with_deepspeed

from .contract import whole
from .launch import Workers
from .ranks import ranks
from .scenarios import NEW

pytestmark = pytest.mark.extended
WRAPPERS = {"sft": "DistributedDataParallel", "sft-fsdp": "FSDP"}
WRAPPERS |= dict.fromkeys(("sft-zero1", "sft-zero2", "dpo-lora-zero2-offload", "sft-zero3"), "DeepSpeedEngine")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    resumed = {mode: [f"{name}={folder / mode}" for name in WRAPPERS] for mode in ("stock", "patched")}
    for mode, jobs in ("stock", WRAPPERS), ("patched", [*WRAPPERS, *resumed["stock"]]), ("stock", resumed["patched"]):
        (folder / mode).mkdir(exist_ok=True)
        two = ranks(2, CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", RANKS_BACKEND="gloo")
        with Workers(folder / mode, NEW, mode, jobs, two, with_deepspeed(), "tests.trainers.resume_ranks") as workers:
            assert workers.succeeded(), (folder / mode / "log").read_text()[-4000:]
    return folder


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("kind", ["patched/unbroken", "patched/resumed", "stock/resumed"])
def test_the_weights_end_as_in_an_unbroken_stock_run(runs, kind, name):
    for rank in range(2):
        (wrapper, ours), (_, theirs) = (
            torch.load(runs / x / name / f"change.{rank}.pt") for x in (kind, "stock/unbroken")
        )
        assert wrapper.startswith(WRAPPERS[name])
        assert whole(theirs).norm() > 0 and (whole(ours) - whole(theirs)).norm() <= 1e-4 * whole(theirs).norm()
    assert (runs / kind / name / "checkpoint-2").exists() == kind.endswith("unbroken")


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_checkpoint_has_stocks_files_and_none_names_patchkit(runs, name):
    ours, theirs = (runs / mode / "unbroken" / name for mode in ("patched", "stock"))
    files = {path.relative_to(ours): path for path in ours.rglob("*") if path.is_file()}
    assert files.keys() == {path.relative_to(theirs) for path in theirs.rglob("*") if path.is_file()}
    assert [path for path in files.values() if b"patchkit." in path.read_bytes()] == []
