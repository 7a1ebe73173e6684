"""Other TRL releases, and other processes."""

import contextlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import tomllib
from pathlib import Path

import pytest
from packaging.version import Version

from tests.processes.forks import forking_python

ROOT = Path(__file__).parent.parent
PINNED = tomllib.loads((ROOT / "tools" / "releases.toml").read_text())
TRAINED = (*PINNED["trained"]["trl"][:-1], importlib.metadata.version("trl"))  # the last is newer in a nightly run
# The two that get every case, the older mostly as extended ones. The others get those that touch code of their own.
RELEASES = (TRAINED[-1], "1.9.2")


def extended(*values):
    return pytest.param(*values, marks=pytest.mark.extended)


def installed(*requirements, adjust=lambda folder: None):
    """A folder that holds those packages, installed from PyPI on first use."""
    folder = ROOT / ".releases" / "+".join(requirements).replace("==", "-")
    if not folder.is_dir():
        folder.parent.mkdir(exist_ok=True)
        staging = tempfile.mkdtemp(dir=folder.parent)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", staging, *requirements], check=True)
        adjust(Path(staging))
        with contextlib.suppress(OSError):  # another test process got there first
            os.rename(staging, folder)
        shutil.rmtree(staging, ignore_errors=True)
    assert folder.is_dir()
    return folder


# Beside a CPU build of torch, PyPI's torchvision cannot load its C++ operators, and then fails on describing two.
_WITHOUT_OPERATORS = """\
import torch
from . import extension
for _name in () if extension._has_ops() else ("nms", "qnms"):
    torch.library.define(f"torchvision::{_name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
"""


def with_torchvision():
    """The folders that give a process torchvision. It stays out of .venv, where transformers would always import it."""

    def adjust(folder):
        first = folder / "torchvision" / "__init__.py"
        first.write_text(_WITHOUT_OPERATORS + first.read_text())

    return () if importlib.util.find_spec("torchvision") else (installed(PINNED["images"]["package"], adjust=adjust),)


def with_deepspeed():
    """The folders that give a process DeepSpeed. It stays out of .venv, where accelerate would always import it."""
    return () if importlib.util.find_spec("deepspeed") else (installed(*PINNED["deepspeed"]["packages"]),)


def trl_release(version):
    return installed(f"trl=={version}")


def runnable(version):
    """The folders from which that release of TRL runs. All share the installed torch."""
    if version == TRAINED[-1]:
        return ()
    is_older = Version(version) < Version(PINNED["older"]["before"])
    return trl_release(version), *([installed(*PINNED["older"]["packages"])] if is_older else [])


def environment(*paths, **variables):
    """For a child process that imports from `paths` first, and then from this checkout."""
    dropped = "TRITON_INTERPRET", "PYTHONDONTWRITEBYTECODE"  # or each child would compile all that it imports
    inherited = {key: value for key, value in os.environ.items() if key not in dropped}
    search = [*paths, ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    defaults = {"PYTHONPATH": os.pathsep.join(map(str, search)), "HF_HUB_OFFLINE": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
    return inherited | defaults | {key: str(value) for key, value in variables.items()}


def run(arguments, *paths, status=0, cwd=None, forked=False, **variables):
    """Run Python. If `forked`, it may begin with torch and datasets imported, but never transformers or TRL."""
    variables = environment(*paths, **variables)
    result = subprocess.run(
        [*(forking_python(variables) if forked else [sys.executable]), *map(str, arguments)],
        env=variables,
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def python(code, *paths, **options):
    """Run `code` in a new process, which must succeed."""
    return run(["-c", textwrap.dedent(code)], *paths, **options)
