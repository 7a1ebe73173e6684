import re

import pytest

from tests.support import ROOT, run

pytest.importorskip("triton")


def test_every_kernel_compiles_for_every_target(tmp_path):
    output = run([ROOT / "tools" / "compile_kernels.py"], TRITON_CACHE_DIR=tmp_path).stdout
    sources = "".join(path.read_text() for path in (ROOT / "patchkit" / "kernels").rglob("*.py"))
    kernels = re.findall(r"^def (\w+_kernel)\(", sources, re.MULTILINE)
    expected = {f"{target} {kernel}" for target in ("sm_80", "sm_90", "gfx942") for kernel in kernels}
    assert kernels
    assert {line.partition(":")[0] for line in output.splitlines()} == expected
