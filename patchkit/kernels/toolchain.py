"""What Triton needs of a machine before it can launch anything. It would say so only in the middle of a step."""

import atexit
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from patchkit.kernels import card, trial
from patchkit.patcher.errors import warn

# How Triton says that it has no driver, compiler, library or assembler for a GPU, or that the GPU refuses its code.
_REFUSALS = triton.TritonError, RuntimeError, AssertionError, ImportError, OSError, subprocess.CalledProcessError


def interprets() -> bool:
    return triton.knobs.runtime.interpret


def obstacle() -> str | None:
    """Why Triton cannot run on the current GPU, if it cannot."""
    if card.describe(torch.device("cuda")).capability < (7, 0):
        return "This GPU is too old for Triton"
    if tool := _missing_tool():
        return f"Triton cannot find {tool}"
    _ready_cache()
    refusal = None if interprets() else _refusal()
    return refusal and f"Triton {triton.__version__} cannot target this GPU ({refusal})"


def _refusal() -> str | None:
    try:
        target = triton.runtime.driver.active.get_current_target()
        if failure := _compile_apart(target):
            return f"{target.backend} {target.arch}: {failure}"
        _ = trial.compiled(target).run  # which loads it, as a driver that is older than the assembler may not
    except _REFUSALS as error:
        if "out of memory" in str(error):  # which says nothing of the target
            raise
        return _gist(str(error)) or type(error).__name__
    return None


def _compile_apart(target: GPUTarget) -> str | None:
    """LLVM ends a process that asks for a target that it does not know. So another tries first, once for each cache."""
    compiler = triton.__version__, triton.__file__, triton.compiler.make_backend(target).hash()
    passed = Path(triton.knobs.cache.dir, f"patchkit-{hashlib.sha256(repr(compiler).encode()).hexdigest()}")
    if passed.exists():
        return None
    command = sys.executable, "-P", trial.__file__, json.dumps([target.backend, target.arch, target.warp_size])
    variables = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "TRITON_CACHE_DIR": triton.knobs.cache.dir}
    child = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, errors="replace")
    if child.returncode:
        return _gist(child.stderr) or f"the compiler ended with status {child.returncode}"
    passed.touch()
    return None


def _gist(report: str) -> str:
    """The line that is most likely to say what went wrong."""
    lines = report.strip().splitlines() or [""]
    return next((line for line in lines if re.search("fatal|unsupported|not a recognized|ERROR", line)), lines[-1])


def _missing_tool() -> str | None:
    """Triton builds its launcher from C on first use. This looks where it will; a user's own choice is trusted."""
    if triton.knobs.build.impl or "CC" in os.environ:
        return None
    if not (shutil.which("gcc") or shutil.which("clang")):
        return "a C compiler (gcc or clang, or one named by CC)"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's has no headers
    searched = os.pathsep.join(os.environ.get(name, "") for name in ("CPATH", "C_INCLUDE_PATH")).split(os.pathsep)
    folders = sysconfig.get_path("include", scheme), *triton.knobs.build.backend_dirs, *searched
    return None if any(os.path.exists(Path(folder, "Python.h")) for folder in folders) else "Python's headers"


def _ready_cache() -> None:
    """Triton runs no kernel that it cannot store, so a cache that cannot be written gives way to a temporary one."""
    folder = triton.knobs.cache.dir
    try:
        os.makedirs(folder, exist_ok=True)
        os.rmdir(tempfile.mkdtemp(dir=folder))
    except OSError as error:
        message = f"Triton cannot keep its cache in {folder} ({error}), so patchkit's kernels compile on every start"
        warn(f"{message}. Set TRITON_CACHE_DIR to a writable folder.")
        triton.knobs.cache.dir = tempfile.mkdtemp(prefix="patchkit-triton-")
        atexit.register(_remove, triton.knobs.cache.dir, os.getpid())


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # not a forked child
        shutil.rmtree(folder, ignore_errors=True)
