"""A step's time and peak memory, without those of sampling and of verify's own work."""

import contextlib
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

_STATUS, _RESET = Path("/proc/self/status"), Path("/proc/self/clear_refs")


class Meter:
    def __init__(self) -> None:
        self.restart(())

    def restart(self, devices: Iterable[torch.device]) -> None:
        self._gpus = {device for device in devices if device.type == "cuda"}
        self._seconds, self._peak = 0.0, 0
        self._resume()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._wait()
        self._seconds += time.perf_counter() - self._since
        self._peak = max(self._peak, sum(map(torch.cuda.max_memory_allocated, self._gpus)) or _peak_resident())
        try:
            yield
        finally:
            self._resume()

    def read(self) -> tuple[float, int | None]:
        """While paused: the seconds and the peak bytes since `restart`."""
        return self._seconds, self._peak or None

    def _resume(self) -> None:
        self._wait()
        for gpu in self._gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        with contextlib.suppress(OSError):  # only Linux has it
            _RESET.write_text("5")
        self._since = time.perf_counter()

    def _wait(self) -> None:
        for gpu in self._gpus:
            torch.cuda.synchronize(gpu)


def _peak_resident() -> int:
    found = re.search(r"VmHWM:\s*(\d+) kB", _STATUS.read_text()) if _STATUS.exists() else None
    return int(found[1]) * 1024 if found else 0
