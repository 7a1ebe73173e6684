import pytest
import torch

import patchkit.replacements
from patchkit.patcher.report import Journal
from patchkit.replacements import outcomes
from patchkit.replacements.layers import operations
from patchkit.replacements.scoring import recording


@pytest.fixture(autouse=True)
def journal(monkeypatch):
    fresh = Journal()
    for module in outcomes, recording, operations:
        monkeypatch.setattr(module, "JOURNAL", fresh)
    return fresh


@pytest.fixture
def planner(monkeypatch):
    """Switches the planner on for direct calls of the seam."""
    features = {"packing", "shared-prompt", "skip-zero"}
    monkeypatch.setattr("patchkit.replacements.planning.choice.ACTIVE", features | patchkit.replacements.ACTIVE)
    if not torch.cuda.is_available():  # the interpreter would take minutes
        monkeypatch.setattr("patchkit.kernels.head.products.backend_for", lambda _: "torch")
