import os

import pytest
import torch

# Triton reads this when a kernel is defined, so it must be set before any is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keep every test, and every child process, out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATCHKIT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("PATCHKIT_DISABLE", raising=False)
        yield
