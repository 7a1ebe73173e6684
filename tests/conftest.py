import dataclasses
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


@pytest.fixture(autouse=True)
def interpreter_rounds_to_nearest(monkeypatch):
    """Triton's interpreter (3.6 to 3.9) truncates float32 to bfloat16, where a GPU rounds. Make it round."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    convert = interpreter._convert_float

    def rounded_first(values, source, target, mode):
        if source.is_fp32() and target.is_bf16():
            values = torch.tensor(values).bfloat16().float().numpy()
        return convert(values, source, target, mode)

    monkeypatch.setattr(interpreter, "_convert_float", rounded_first)


@pytest.fixture(autouse=True)
def interpreter_skips_unused_checks(monkeypatch):
    """It tests each integer sum and product for overflow, which is slow, and outside debug mode drops the answer."""
    builder = pytest.importorskip("triton.runtime.interpreter").interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
