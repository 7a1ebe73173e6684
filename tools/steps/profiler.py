"""Where a step's time goes: the GPU's kernels, and what the host is doing while the GPU has nothing to run."""

import collections
import functools
import itertools
import re
import sys
import threading
import time
import traceback
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
import transformers

_OWNER = re.compile(r"/(trl|transformers|accelerate|patchkit)/")
_PERIOD = 1e-3


@functools.cache
def _module(path: str) -> str | None:
    return Path(path).stem if _OWNER.search(path) else None


def _place(frame: FrameType) -> str | None:
    """The innermost function of the trainer's or of ours, and its caller."""
    owned = ((f.f_code, line, _module(f.f_code.co_filename)) for f, line in traceback.walk_stack(frame))
    names = (f"{module}.{code.co_name}:{line}" for code, line, module in owned if module)
    return " < ".join(itertools.islice(names, 2)) or None


def _longest(milliseconds: dict[str, list[float]], steps: int, rows: int) -> list[tuple[float, int, str]]:
    found = ((round(sum(each) / steps, 1), len(each) // steps, name) for name, each in milliseconds.items())
    return sorted(found, reverse=True)[:rows]


class Profile(transformers.TrainerCallback):
    def __init__(self, warm_up: int, steps: int) -> None:
        kinds = torch.profiler.ProfilerActivity
        self._profiler = torch.profiler.profile(activities=[kinds.CUDA if torch.cuda.is_available() else kinds.CPU])
        self._warm_up, self._steps = warm_up, steps
        self._samples: list[tuple[int, str]] = []
        self._done, self._sampler = threading.Event(), threading.Thread(target=self._sample, daemon=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        if state.global_step == self._warm_up:
            self._profiler.start()
            self._sampler.start()
        elif state.global_step == self._warm_up + self._steps:
            self._done.set()
            self._sampler.join()
            self._profiler.stop()

    def _sample(self) -> None:
        sys.setswitchinterval(_PERIOD)
        while not self._done.wait(_PERIOD):
            frames = sys._current_frames()
            main = frames.pop(threading.main_thread().ident or 0)
            # A backward pass runs on a thread that Python did not start.
            known = {thread.ident for thread in threading.enumerate()}
            places = (_place(frame) for ident, frame in frames.items() if ident not in known)
            self._samples.append((time.time_ns(), next(filter(None, places), None) or _place(main) or "elsewhere"))

    def summary(self, rows: int) -> dict[str, Any]:
        """In milliseconds a step. The idle times are longer than they are with no profiler."""
        kernels, calls, idle = (collections.defaultdict[str, list[float]](list) for _ in range(3))
        origin, spans = self._samples[0][0], [(0, 0)]
        for event in self._profiler.profiler.kineto_results.events():  # type: ignore[union-attr]  # key_averages is slow
            on_gpu, start = event.device_type().name == "CUDA", max(event.start_ns() - origin, 0)
            (kernels if on_gpu else calls)[event.name()[:90]].append(event.duration_ns() / 1e6)
            spans += [(start, start + event.duration_ns())] * on_gpu
        edges = np.maximum.accumulate(np.array(sorted(spans)).ravel())
        busy = np.append(0, np.diff(edges) * (np.arange(len(edges) - 1) % 2 == 0)).cumsum()
        moments = np.array([moment - origin for moment, _ in self._samples])
        for (_, place), gap in zip(self._samples[1:], np.diff(moments - np.interp(moments, edges, busy)), strict=True):
            idle[place].append(gap / 1e6)
        return {
            "gpu_s": round(float(busy[-1]) / 1e9 / self._steps, 3),
            "idle_s": round(sum(map(sum, idle.values())) / 1e3 / self._steps, 3),
            "kernels": _longest(kernels, self._steps, rows),
            "calls": _longest(calls, self._steps, rows),
            "idle": _longest(idle, self._steps, rows),
        }
