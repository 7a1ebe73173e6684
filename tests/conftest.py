import gc
import importlib.util
import os

import pytest
import torch

from tests.support import ROOT

pytest_plugins = ["tests.selection"]

if not torch.cuda.is_available():
    gc.set_threshold(100_000, 50, 100)  # not on a GPU, where garbage would count in the tests of peak memory
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when a kernel is defined, so before any is imported
    if importlib.util.find_spec("triton"):
        from tests import interpreter

        interpreter.tune()


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Trainer collects at each start, and would go through all that is imported


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings would list their objects as leaks


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory, pytestconfig):
    """Keep every test, and every child process, out of the user's own cache. xdist's workers share this run's."""
    folder = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        shared = folder.parent if hasattr(pytestconfig, "workerinput") else folder
        patch.setenv("PATCHKIT_CACHE_DIR", str(shared / "cache"))
        patch.delenv("PATCHKIT_DISABLE", raising=False)
        yield


@pytest.fixture(autouse=True, scope="session")
def children_collect_less():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests" / "processes" / "site"), prepend=os.pathsep)
        yield
