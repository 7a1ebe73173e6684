"""Start workers, and hold their results to the contract in docs/contract.md."""

import subprocess
import sys

import pytest
import torch

from tests.support import ROOT, environment, trl_release

TIMINGS = ("time", "per_second")


class Workers:
    """One group of processes that trains `names`. They run in the background until a result is needed."""

    def __init__(self, folder, release, mode, names, ranks=({},)):
        self.folder, self.release = folder, release
        command = [sys.executable, "-m", "tests.trainers.worker", mode, folder, *names]
        with open(folder / "log", "w") as log:
            self.processes = [
                subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=environment(trl_release(release), OMP_NUM_THREADS=1, **variables),
                    stdout=log,
                    stderr=log,
                )
                for variables in ranks
            ]

    def result(self, name, rank=0):
        for process in self.processes:
            assert process.wait(timeout=900) == 0, (self.folder / "log").read_text()[-4000:]
        result = torch.load(self.folder / f"{name}.{rank}.pt", weights_only=False)
        assert "error" not in result, result["error"]
        assert result["trl"] == self.release
        return result

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()


def whole(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients.values()]).double()


def assert_same_training(patched, stock):
    """The float32 contract."""
    assert len(patched["gradients"]) == len(stock["gradients"]) == 3
    for ours, theirs in zip(patched["gradients"], stock["gradients"], strict=True):
        assert ours.keys() == theirs.keys()
        floor = 1e-6 * whole(theirs).norm()
        for name, gradient in theirs.items():
            assert (ours[name] - gradient).norm() <= 1e-4 * gradient.norm() + floor, name
    for ours, theirs in zip(patched["logs"], stock["logs"], strict=True):
        assert ours.keys() == theirs.keys()
        for key, value in theirs.items():
            if value is None:
                assert ours[key] is None, key
            elif not any(word in key for word in TIMINGS):
                assert ours[key] == pytest.approx(value, rel=1e-4, abs=1e-5, nan_ok=True), key
    assert torch.equal(patched["random_state"], stock["random_state"])
    assert patched["checkpoint"] == stock["checkpoint"]
    assert not patched["checkpoint_names_patchkit"]


def assert_head_ran(patched, scenario, backend):
    """In every pass, and nothing else did."""
    stages = {"training", "no-grad"}
    if scenario.config.get("label_smoothing_factor"):
        stages = {"no-grad"}  # TRL takes that loss from the logits, and only its metrics from the head
    if scenario.trainer != "SFT" and scenario.lora is None and scenario.config.get("beta") != 0:
        stages |= set() if scenario.config.get("precompute_ref_log_probs") else {"reference model"}
    assert set(patched["paths"]) == {(stage, "ran", backend) for stage in stages}
