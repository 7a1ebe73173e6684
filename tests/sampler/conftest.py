import pytest

import patchkit
from tests.trainers.conftest import journal  # noqa: F401

from .support import torch_paths


@pytest.fixture(autouse=True, scope="module")
def patched():
    patchkit.patch_all()
    yield
    patchkit.patch_all(only=())


@pytest.fixture
def without_triton():
    with torch_paths():
        yield
