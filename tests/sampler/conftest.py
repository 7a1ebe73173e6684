import pytest

import patchkit
from tests.trainers.conftest import journal, planner  # noqa: F401

from .support import torch_paths


@pytest.fixture(autouse=True, scope="module")
def patched():
    patchkit.patch_all()
    yield
    patchkit.patch_all(only=())


@pytest.fixture
def only_the_choice_in_triton(monkeypatch):
    """The interpreter would take seconds for each of the layers' steps."""
    monkeypatch.setattr("patchkit.replacements.sampling.ACTIVE", set())
    monkeypatch.setattr("patchkit.replacements.operations.backend_for", lambda _: "torch")
    monkeypatch.setattr("patchkit.kernels.decode.attention.supports", lambda _: False)


@pytest.fixture
def without_triton():
    with torch_paths():
        yield
