"""What Triton needs of a machine before it can launch anything. It would say so only in the middle of a step."""

import atexit
import os
import shutil
import sysconfig
import tempfile
import warnings
from pathlib import Path

import triton


def missing_tool() -> str | None:
    """Triton builds its launcher from C on first use. This looks where it will; a user's own choice is trusted."""
    if triton.knobs.build.impl or "CC" in os.environ:
        return None
    if not (shutil.which("gcc") or shutil.which("clang")):
        return "a C compiler (gcc or clang, or one named by CC)"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's has no headers
    searched = os.pathsep.join(os.environ.get(name, "") for name in ("CPATH", "C_INCLUDE_PATH")).split(os.pathsep)
    folders = sysconfig.get_path("include", scheme), *triton.knobs.build.backend_dirs, *searched
    return None if any(os.path.exists(Path(folder, "Python.h")) for folder in folders) else "Python's headers"


def ready_cache() -> None:
    """Triton runs no kernel that it cannot store, so a cache that cannot be written gives way to a temporary one."""
    folder = triton.knobs.cache.dir
    try:
        os.makedirs(folder, exist_ok=True)
        os.rmdir(tempfile.mkdtemp(dir=folder))
    except OSError as error:
        message = f"Triton cannot keep its cache in {folder} ({error}), so patchkit's kernels compile on every start"
        warnings.warn(f"{message}. Set TRITON_CACHE_DIR to a writable folder.", stacklevel=1)
        triton.knobs.cache.dir = tempfile.mkdtemp(prefix="patchkit-triton-")
        atexit.register(_remove, triton.knobs.cache.dir, os.getpid())


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # not a forked child
        shutil.rmtree(folder, ignore_errors=True)
