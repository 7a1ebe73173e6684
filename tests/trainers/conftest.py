import contextlib

import pytest
import torch

from patchkit.patcher.report import JOURNAL, Journal
from patchkit.replacements import ACTIVE

from .launch import Workers
from .scenarios import SCENARIOS, float32_twin


@pytest.fixture(autouse=True)
def journal(monkeypatch):
    for name, fresh in vars(Journal()).items():
        monkeypatch.setattr(JOURNAL, name, fresh)
    return JOURNAL


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    """Workers by release and mode, for the scenarios that the selected tests name and those they are compared with."""
    selected = [item.callspec.params for item in request.session.items if item.path == request.path]
    with contextlib.ExitStack() as stack:
        workers = {}
        for release in {params["release"] for params in selected}:
            names = dict.fromkeys(params["name"] for params in selected if params["release"] == release)
            baselines = [SCENARIOS[name].differs_from or float32_twin(name) for name in names]
            for mode, wanted in ("patched", names), ("stock", names | dict.fromkeys(baselines)):
                workers[release, mode] = stack.enter_context(
                    Workers(tmp_path_factory.mktemp(mode), release, mode, wanted)
                )
        yield workers


@pytest.fixture
def planner(monkeypatch):
    """Switches the planner on for direct calls of the engine."""
    features = {"packing", "shared-prompt", "skip-zero"}
    monkeypatch.setattr("patchkit.replacements.scoring.calls.ACTIVE", features | ACTIVE)
    if not torch.cuda.is_available():  # the interpreter would take minutes
        monkeypatch.setattr("patchkit.kernels.head.products.backend_for", lambda _: "torch")
