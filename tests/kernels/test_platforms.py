"""The choices that depend on the GPU, on torch's release and on what Triton finds on the machine."""

import os
import sysconfig
from pathlib import Path

import pytest
import torch

from patchkit.kernels import backend
from patchkit.kernels.head import products

from .reference import DEVICE, error

triton = pytest.importorskip("triton")
BF16, FP16 = torch.bfloat16, torch.float16


@pytest.fixture
def matmul(monkeypatch):
    """Torch's flags, one of which a test may set. `monkeypatch` cannot restore it."""
    monkeypatch.setattr(products, "_mixed_dtypes", products._mixed_dtypes.__wrapped__)
    yield torch.backends.cuda.matmul
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.fixture
def compiler(monkeypatch):
    monkeypatch.setenv("CC", "cc")


def choose(monkeypatch, cache, capability=(9, 0)):
    """The backend for such a GPU, and the cache that Triton is left with."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(cache)
        return backend.backend_for.__wrapped__("cuda"), Path(triton.knobs.cache.dir)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("capability", "expected"), [((6, 1), "torch"), ((7, 0), "triton"), ((12, 0), "triton")])
def test_a_gpu_that_is_too_old_for_triton_gets_torch(capability, expected, compiler, monkeypatch, tmp_path):
    assert choose(monkeypatch, tmp_path, capability) == (expected, tmp_path)
    assert not any(tmp_path.iterdir())


def test_an_unusable_cache_is_named_and_replaced(compiler, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot keep its cache in .*file/cache .* Set TRITON_CACHE_DIR"):
        chosen, cache = choose(monkeypatch, tmp_path / "file" / "cache")
    assert chosen == "triton"
    assert os.access(cache, os.W_OK) and cache.stat().st_mode & 0o077 == 0


def test_a_missing_tool_is_named_and_torch_runs_instead(monkeypatch, tmp_path):
    for name in "CC", "CPATH", "C_INCLUDE_PATH":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    for missing, file in ("a C compiler", "clang"), ("Python's headers", "Python.h"):
        with pytest.warns(UserWarning, match=f"Triton cannot find {missing}"):
            assert choose(monkeypatch, tmp_path)[0] == "torch"
        (tmp_path / file).touch(0o700)
    assert choose(monkeypatch, tmp_path)[0] == "triton"


@pytest.mark.parametrize(
    ("capability", "hip", "recent", "fast_fp16", "expected"),
    [
        ((9, 0), None, True, False, {BF16, FP16}),
        ((8, 0), None, False, False, {BF16, FP16}),
        ((7, 5), None, True, False, {FP16}),
        ((9, 0), None, True, True, {BF16}),
        ((9, 4), "6.4", False, False, set()),
        ((9, 4), "7.1", True, False, {BF16, FP16}),
    ],
)
def test_no_product_is_asked_for_that_torch_refuses(capability, hip, recent, fast_fp16, expected, matmul, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(products, "_MIXED_ADDMM", recent)
    matmul.allow_fp16_accumulation = fast_fp16
    assert {dtype for dtype in backend.FLOAT_DTYPES if products.gives_float32(torch.device("cuda"), dtype)} == expected


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("platform", ["usual", "older torch", "float16 accumulation"])
def test_products_are_summed_in_float32(platform, dtype, matmul, monkeypatch):
    matmul.allow_fp16_accumulation = platform == "float16 accumulation"
    if platform == "older torch":
        monkeypatch.setattr(products, "_MIXED_ADDMM", False)
        monkeypatch.setattr(products, "_MOST_ROWS", 16)
        if DEVICE == "cpu":  # which has no such product
            monkeypatch.setattr(products, "gives_float32", lambda *_: True)
            monkeypatch.setattr(torch, "mm", lambda a, b, out_dtype: a.to(out_dtype) @ b.to(out_dtype))
    torch.manual_seed(0)
    a, b = torch.randn(64, 40, device=DEVICE).to(dtype).T, torch.randn(64, 24, device=DEVICE).to(dtype)
    total = torch.full((40, 24), torch.nan, device=DEVICE)
    products.accumulate(total, a[:, :32], b[:32], first=True)
    products.accumulate(total, a[:, 32:], b[32:], first=False)
    assert error(total, a.double() @ b.double()) <= 1e-5
