"""Compile the kernels that some work needs side by side. Triton would take them one by one, as each is launched."""

import contextlib
import json
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
from triton.compiler import ASTSource


def _compile(kernel: Any, details: dict[str, Any]) -> None:
    """Only into Triton's cache on disk, where a launch finds it by its own reckoning."""
    source = ASTSource(kernel, details["signature"], details["constants"], details["configs"][0])
    options = json.loads(details["specialization_data"])["options"]
    options = {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
    with torch.cuda.device(details["device"]) if torch.cuda.is_available() else contextlib.nullcontext():
        _ = triton.compile(source, options=options).run  # which builds the launcher too


@contextlib.contextmanager
def precompiling() -> Iterator[None]:
    """In this block a kernel that is new to the process is compiled and not run, so all results are garbage.

    Nothing depends on the compilation. If it fails, the real launch fails in the same way, and says why.
    """
    runtime, seen = triton.knobs.runtime, set()
    previous, owner = runtime.jit_cache_hook, threading.get_ident()

    def on_miss(**call: Any) -> bool | None:
        if threading.get_ident() != owner:
            return previous and previous(**call)
        if (key := (call["fn"].jit_function, call["key"])) not in seen:
            seen.add(key)
            pool.submit(_compile, key[0], call["compile"])
        return True

    with ThreadPoolExecutor() as pool:
        runtime.jit_cache_hook = on_miss
        try:
            yield
        finally:
            runtime.jit_cache_hook = previous
