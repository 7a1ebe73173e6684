import pytest
import torch

import patchkit.replacements
from patchkit.patcher.report import Journal
from patchkit.replacements.layers import operations
from patchkit.replacements.scoring import recording


@pytest.fixture(autouse=True)
def journal(monkeypatch):
    monkeypatch.setattr(recording, "JOURNAL", Journal())
    monkeypatch.setattr(operations, "JOURNAL", recording.JOURNAL)
    return recording.JOURNAL


@pytest.fixture
def planner(monkeypatch):
    """Switches the planner on for direct calls of the seam."""
    features = {"packing", "shared-prompt", "skip-zero"}
    monkeypatch.setattr("patchkit.replacements.planning.choice.ACTIVE", features | patchkit.replacements.ACTIVE)
    if not torch.cuda.is_available():  # the interpreter would take minutes
        monkeypatch.setattr("patchkit.kernels.head.products.backend_for", lambda _: "torch")
