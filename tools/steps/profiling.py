"""Where a step's time goes: the GPU's kernels, and what the host is doing while the GPU has nothing to run."""

import bisect
import collections
import re
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any

import torch
import transformers

_OWNER = re.compile(r".*/((?:trl|transformers|accelerate|patchkit)/.*)\.py")
_PERIOD = 5e-4


def _place(frame: FrameType) -> str | None:
    """The innermost function of the trainer's or of ours, and its caller."""
    owned = ((f, line, _OWNER.fullmatch(f.f_code.co_filename)) for f, line in traceback.walk_stack(frame))
    names = [f"{path[1].rpartition('/')[2]}.{f.f_code.co_name}:{line}" for f, line, path in owned if path]
    return " < ".join(names[:2]) or None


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
        kernels, spans = collections.defaultdict(list), []
        for event in self._profiler.profiler.kineto_results.events():  # type: ignore[union-attr]  # key_averages is slow
            if event.device_type().name == "CUDA":
                kernels[event.name()[:90]].append(event.duration_ns() / 1e6 / self._steps)
                spans.append((event.start_ns(), event.start_ns() + event.duration_ns()))
        spans.sort()
        idle: dict[str, float] = collections.defaultdict(float)
        for (before, _), (moment, place) in zip(self._samples, self._samples[1:], strict=False):
            latest = bisect.bisect(spans, (moment, 0)) - 1
            if latest < 0 or spans[latest][1] < moment:
                idle[place] += (moment - before) / 1e6 / self._steps
        busiest = sorted(((sum(ms), len(ms) // self._steps, name) for name, ms in kernels.items()), reverse=True)
        return {
            "gpu_s": round(sum(row[0] for row in busiest) / 1e3, 3),
            "idle_s": round(sum(idle.values()) / 1e3, 3),
            "kernels": [(round(ms, 1), calls, name) for ms, calls, name in busiest[:rows]],
            "idle": sorted(((round(ms, 1), place) for place, ms in idle.items()), reverse=True)[:rows],
        }
