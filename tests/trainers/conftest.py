import contextlib

import pytest
import torch

import patchkit.replacements
from patchkit.patcher.report import Journal
from patchkit.replacements import outcomes
from patchkit.replacements.layers import operations
from patchkit.replacements.scoring import recording

from .launch import Workers
from .scenarios import SCENARIOS, float32_twin


@pytest.fixture(autouse=True)
def journal(monkeypatch):
    fresh = Journal()
    for module in outcomes, recording, operations:
        monkeypatch.setattr(module, "JOURNAL", fresh)
    return fresh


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
    """Switches the planner on for direct calls of the seam."""
    features = {"packing", "shared-prompt", "skip-zero"}
    monkeypatch.setattr("patchkit.replacements.planning.choice.ACTIVE", features | patchkit.replacements.ACTIVE)
    if not torch.cuda.is_available():  # the interpreter would take minutes
        monkeypatch.setattr("patchkit.kernels.head.products.backend_for", lambda _: "torch")
