"""Other TRL releases, and other processes."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
RELEASES = ("1.20.0", "1.9.2")


@functools.cache
def trl_release(version):
    """A folder that holds that release of TRL, installed from PyPI on first use."""
    folder = ROOT / ".releases" / f"trl-{version}"
    if not folder.is_dir():
        folder.parent.mkdir(exist_ok=True)
        staging = tempfile.mkdtemp(dir=folder.parent)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", staging, f"trl=={version}"], check=True)
        with contextlib.suppress(OSError):  # another test process got there first
            os.rename(staging, folder)
        shutil.rmtree(staging, ignore_errors=True)
    assert folder.is_dir()
    return folder


def environment(*paths, **variables):
    """For a child process that imports from `paths` first, and then from this checkout."""
    inherited = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    search = [*paths, ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    defaults = {"PYTHONPATH": os.pathsep.join(map(str, search)), "HF_HUB_OFFLINE": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
    return inherited | defaults | {key: str(value) for key, value in variables.items()}


def run(arguments, *paths, status=0, cwd=None, **variables):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(*paths, **variables),
        cwd=cwd,
        capture_output=True,
        text=True,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def python(code, *paths, **options):
    """Run `code` in a new process, which must succeed."""
    return run(["-c", textwrap.dedent(code)], *paths, **options)
