"""A step's time, in parts, and its peak memory. Neither has verify's own work in it."""

import contextlib
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from patchkit.cli.verification.hooks import Wrapper, intercept
from patchkit.cli.verification.records import Cost, Part

_STATUS, _RESET, _SCHEDULE = (Path("/proc", x) for x in ("self/status", "self/clear_refs", "thread-self/schedstat"))
_COMPILERS = "triton.runtime.jit:JITFunction._do_compile", "triton.backends.nvidia.driver:CudaLauncher.__init__"


class Meter:
    """It waits for the device only where the part changes, so that the micro-batches of a step still overlap."""

    def __init__(self) -> None:
        self._part: Part | None = "update"
        self._is_compiling = False
        self.restart(())

    def install(self) -> None:
        for target in _COMPILERS:
            intercept(target, self._compile)
        intercept("patchkit.kernels.precompile:precompiling", self._precompiling)

    def restart(self, devices: Iterable[torch.device]) -> None:
        self._gpus = {device for device in devices if device.type == "cuda"}
        self.cost = Cost()  # which is up to date while paused
        self._start()

    @contextlib.contextmanager
    def counting(self, part: Part | None) -> Iterator[None]:
        self._stop()
        outer, self._part = self._part, part
        self._start()
        try:
            yield
        finally:
            self._stop()
            self._part = outer
            self._start()

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return self.counting(None)

    def _compile(self, original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        with self._compiling():
            return original(*args, **kwargs)

    @contextlib.contextmanager
    def _precompiling(self, original: Wrapper) -> Iterator[None]:
        with self._compiling(), original():
            yield

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        """A new shape may need a new kernel at any step. This must not wait for the device, which may be capturing."""
        if self._is_compiling or self._part is None:
            yield
            return
        self._is_compiling, start = True, time.perf_counter()
        try:
            yield
        finally:
            self._is_compiling, seconds = False, time.perf_counter() - start
            self._since += seconds
            self.cost.compiling += seconds

    def _start(self) -> None:
        self._wait()
        for gpu in self._gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        with contextlib.suppress(OSError):  # only Linux has it
            _RESET.write_text("5")
        self._queued, self._since = _queued(), time.perf_counter()

    def _stop(self) -> None:
        self._wait()
        if self._part is None:
            return
        self.cost.seconds[self._part] += time.perf_counter() - self._since
        self.cost.queued += max(_queued() - self._queued, 0)
        if self._part != "replayed":  # which only stock runs
            peak = sum(map(torch.cuda.max_memory_allocated, self._gpus)) or _peak_resident()
            self.cost.peak_bytes = max(self.cost.peak_bytes, peak)

    def _wait(self) -> None:
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)


def _peak_resident() -> int:
    found = re.search(r"VmHWM:\s*(\d+) kB", _STATUS.read_text()) if _STATUS.exists() else None
    return int(found[1]) * 1024 if found else 0


def _queued() -> float:
    """The seconds for which this thread has been ready to run, and has had no core."""
    return int(_SCHEDULE.read_text().split()[1]) / 1e9 if _SCHEDULE.exists() else 0.0
