"""Start the processes that train scenarios, and read their results."""

import contextlib
import subprocess

import torch

from tests.processes.forks import forking_python
from tests.support import ROOT, environment, runnable
from tests.trainers.scenarios import NEW, SCENARIOS, float32_twin

WORKER = "tests.trainers.worker"


class Workers:
    """One group of processes that trains `names`. They run in the background until a result is needed."""

    def __init__(self, folder, release, mode, names, ranks=({},), altered=(), module=WORKER):
        self.folder, self.release = folder, release
        arguments, paths = ["-m", module, mode, folder, *names], [*altered, *runnable(release)]
        with open(folder / "log", "w") as log:
            self.processes = [
                subprocess.Popen([*forking_python(each), *arguments], cwd=ROOT, env=each, stdout=log, stderr=log)
                for each in (environment(*paths, OMP_NUM_THREADS=1, **variables) for variables in ranks)
            ]

    def succeeded(self):
        return all(process.wait(timeout=1500) == 0 for process in self.processes)

    def __getitem__(self, name):
        return [self.result(name, rank) for rank in range(len(self.processes))]

    def outcome(self, name, rank=0):
        assert self.succeeded(), (self.folder / "log").read_text()[-4000:]
        return torch.load(self.folder / f"{name}.{rank}.pt", weights_only=False)

    def result(self, name, rank=0):
        result = self.outcome(name, rank)
        assert "error" not in result, result["error"]
        assert result["trl"] == self.release
        return result

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()


def compared(tmp_path_factory, names, ranks=lambda: [{}], release=NEW, paths=(), module=WORKER, **patched_variables):
    """The results by mode, scenario and rank. Stock trains the float32 twins too."""
    results = {}
    with contextlib.ExitStack() as stack:
        for mode, wanted, variables in (
            ("stock", dict.fromkeys([*(float32_twin(name) for name in names if name in SCENARIOS), *names]), {}),
            ("patched", names, patched_variables),
        ):
            environments = [each | variables for each in ranks()]
            workers = Workers(tmp_path_factory.mktemp(mode), release, mode, wanted, environments, paths, module)
            results[mode] = stack.enter_context(workers)
        for workers in results.values():
            workers.succeeded()  # each test that reads a result says why not
    return results
