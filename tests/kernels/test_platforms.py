"""The choices that depend on the GPU, on torch's release and on what Triton finds on the machine."""

import json
import os
import sysconfig
import tomllib
import warnings
from pathlib import Path

import pytest
import torch

from patchkit.kernels import backend, card
from patchkit.kernels.head import products
from tests.support import ROOT, python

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
    monkeypatch.setattr(card, "describe", lambda _: card.Card("cuda", capability, 2**16, 1))
    monkeypatch.setattr("patchkit.kernels.toolchain._refusal", lambda: None)
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(cache)
        return backend.backend_for.__wrapped__("cuda"), Path(triton.knobs.cache.dir)


@pytest.mark.parametrize(("capability", "expected"), [((6, 1), "torch"), ((7, 0), "triton"), ((12, 0), "triton")])
def test_a_gpu_that_is_too_old_for_triton_gets_torch(capability, expected, compiler, monkeypatch, tmp_path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert choose(monkeypatch, tmp_path, capability) == (expected, tmp_path)
    assert ["too old" in str(warning.message) for warning in caught] == [True] * (expected == "torch")
    assert not any(tmp_path.iterdir())


TARGETS = """
    import json, subprocess, warnings, triton
    from unittest import mock
    from triton.backends.compiler import GPUTarget
    from patchkit.kernels import card
    from patchkit.kernels.backend import backend_for

    def choose(target=None, load=None):
        driver = mock.Mock(**{"get_current_target.return_value": target and GPUTarget(*target)})
        with (
            mock.patch.object(triton.runtime.driver, "_active", driver if target else None),
            mock.patch("triton.compiler.CompiledKernel._init_handles", side_effect=load),
            mock.patch("subprocess.run", wraps=subprocess.run) as run,
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            backend_for.cache_clear()
            chosen, _ = backend_for("cuda"), backend_for("cuda")
        children = sum("-P" in call.args[0] for call in run.call_args_list)
        return chosen, children, *(str(warning.message) for warning in caught)

    card.describe = lambda _: card.Card("cuda", (9, 0), 2**16, 1)
    found = {"no driver": choose(), "cold": choose(("cuda", 90, 32)), "warm": choose(("cuda", 90, 32))}
    found["kernel image is invalid"] = choose(("cuda", 90, 32), RuntimeError("device kernel image is invalid"))
    found["sm_990"], found["gfx803"] = choose(("cuda", 990, 32)), choose(("hip", "gfx803", 64))
    found["compatible backends"] = choose(("other", 1, 32))
    print(json.dumps(found))
"""


def test_a_gpu_that_triton_cannot_target_gets_torch_and_one_warning(tmp_path):
    """With the real compiler, which aborts on the unknown NVIDIA one. Only the driver is a mock."""
    result = python(TARGETS, TRITON_CACHE_DIR=tmp_path, TRITON_DEFAULT_BACKEND="absent", CUDA_VISIBLE_DEVICES="")
    found = json.loads(result.stdout)
    assert found.pop("cold") == ["triton", 1] and found.pop("warm") == ["triton", 0] and not result.stderr
    for cause, (chosen, _, warning) in found.items():
        assert chosen == "torch" and "cannot target this GPU" in warning and "\n" not in warning
        assert cause in warning or cause == "no driver"


@pytest.mark.gpu
def test_triton_can_target_this_gpu_from_an_empty_cache(tmp_path):
    code = "from patchkit.kernels.backend import backend_for; assert backend_for('cuda') == 'triton'"
    assert "plain torch" not in python(code, TRITON_CACHE_DIR=tmp_path).stderr
    assert len(list(tmp_path.glob("patchkit-*"))) == 1


@pytest.mark.parametrize(
    ("damage", "reason"),
    [("import triton; del triton.knobs", "is older than 3.4"), ("sys.modules['triton'] = None", "cannot be imported")],
)
def test_an_old_or_absent_triton_gets_torch_and_one_warning(damage, reason):
    code = f"""
        import sys, torch
        {damage}
        from patchkit import kernels
        from patchkit.kernels.backend import backend_for

        assert backend_for("cuda") == backend_for("cpu") == "torch"
        x, weight = torch.randn(3, 8, requires_grad=True), torch.randn(5, 8)
        kernels.linear_logprobs(kernels.rms_norm(x, weight[0]), weight, torch.arange(3))[0].sum().backward()
        assert x.grad.any()
    """
    stderr = python(code, TRITON_INTERPRET=1).stderr
    assert stderr.count("PatchkitWarning") == stderr.count("[no-triton]") == 1 and reason in stderr


def test_triton_is_left_to_torch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert not any("triton" in requirement for requirement in project["dependencies"])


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
    monkeypatch.setattr(card, "describe", lambda _: card.Card("rocm" if hip else "cuda", capability, 2**16, 1))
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
