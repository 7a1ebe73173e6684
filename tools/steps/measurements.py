"""Each study's measurement, in a process whose stack is on."""

import bisect
import contextlib
import dataclasses
import functools
import gc
import itertools
import statistics
import sys
import time
from typing import Any

import torch
import transformers
import workloads

import patchkit
from steps import stacks
from steps.profiler import Profile
from steps.studies import Case, Record
from steps.traffic import Call, counting

CUDA, GIB = torch.cuda.is_available(), 2**30
MEMORY_LIMIT = 24 * GIB


def now() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


class _Clock(transformers.TrainerCallback):
    def __init__(self, warm_up: int) -> None:
        self.ticks: list[float] = []
        self._warm_up = warm_up

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.ticks.append(now())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.ticks.append(now())
        if CUDA and state.global_step == self._warm_up:
            torch.cuda.reset_peak_memory_stats()


def _resident_bytes(trainer: Any) -> int:
    """Of the weights, the gradients and the optimizer's state."""
    models = filter(None, (getattr(trainer, name, None) for name in ("model", "ref_model", "teacher_model")))
    weights = [parameter for model in models for parameter in model.parameters()]
    gradients = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    state = [value for entry in trainer.optimizer.state.values() for value in entry.values()]
    return sum(tensor.nbytes for tensor in (*weights, *gradients, *state))


def _paths() -> list[tuple[str, str, str, str, int]]:
    found = patchkit.report().paths
    return [(each.feature, each.stage, each.status, each.backend or each.code, each.calls) for each in found]


def _timed(case: Case, trainer: Any) -> Record:
    trainer.add_callback(clock := _Clock(case.warm_up))
    trainer.train()
    seconds = [b - a for a, b in itertools.pairwise(clock.ticks)]
    return {
        "step_s": round(statistics.mean(seconds[case.warm_up :][: case.steps]), 3),
        "each_s": [round(each, 3) for each in seconds],
        "peak_gib": round(torch.cuda.max_memory_allocated() / GIB, 2) if CUDA else None,
        "reserved_gib": round(torch.cuda.max_memory_reserved() / GIB, 2) if CUDA else None,
        "resident_gib": round(_resident_bytes(trainer) / GIB, 2),
        "grad_norm": [round(log["grad_norm"], 5) for log in trainer.state.log_history if "grad_norm" in log],
        "tokens": dict(patchkit.report().tokens),
    }


def _sampled(case: Case) -> Record:
    """The others' warm-ups replay their completions, because their sampling takes far longer than the update."""
    trainer = stacks.build(case, [functools.partial(workloads.sampled, case.job, case.model)])
    generate, seconds = trainer._generate_single_turn, []

    @patchkit.tokenwise  # it reads none of the tensors
    def timed(*args: Any, **kwargs: Any) -> Any:
        start = now()
        result = generate(*args, **kwargs)
        seconds.append(now() - start)
        return result

    class Switch(transformers.TrainerCallback):
        def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step == case.warm_up or case.is_patched:
                trainer.rollout_func = None

    trainer._generate_single_turn = timed
    trainer.add_callback(Switch())
    record = _timed(case, trainer)
    lengths = [log["completions/mean_length"] for log in trainer.state.log_history if "grad_norm" in log]
    return record | {
        "sampling_s": round(statistics.mean(seconds[-case.steps :]), 3),
        "mean_lengths": lengths[case.warm_up :],
    }


class Counter(transformers.TrainerCallback):
    """The last step's collective calls. Counting them slows the host, so that step is not for timing."""

    def __init__(self) -> None:
        self._stack, self._calls = contextlib.ExitStack(), list[Call]()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._stack.close()
        if state.global_step == state.max_steps - 1:
            self._calls = self._stack.enter_context(counting())

    def record(self) -> Record:
        return {"collectives": len(self._calls), "collective_bytes": sum(call.bytes for call in self._calls)}


def _wrapped(case: Case) -> Record:
    trainer = stacks.build(dataclasses.replace(case, steps=case.steps + 1))
    trainer.add_callback(counter := Counter())
    return _timed(case, trainer) | counter.record() | {"wrapped_in": type(trainer.model_wrapped).__name__}


def _longest(case: Case) -> Record:
    """The limit is on all that torch reserves. The CUDA context comes on top."""
    if not CUDA:
        raise RuntimeError("the longest completion can be found only on a GPU")
    torch.cuda.set_per_process_memory_fraction(min(MEMORY_LIMIT / torch.cuda.mem_get_info()[1], 1.0))
    trials: list[Record] = []

    def overflows(length: int) -> bool:
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        left_over, fits = torch.cuda.memory_reserved(), True
        try:
            stacks.build(case, completion_length=length).train()
        except torch.OutOfMemoryError:
            fits = False
        memory = {"left_over_gib": left_over, "peak_gib": torch.cuda.max_memory_allocated()}
        trials.append({"length": length, "fits": fits} | {key: round(size / GIB, 2) for key, size in memory.items()})
        print(case.stack, trials[-1], file=sys.stderr)  # the search takes minutes
        return not fits

    lengths = range(0, 32_768 + 1, 256)
    return {"longest": lengths[bisect.bisect(lengths, False, lo=1, key=overflows) - 1], "trials": trials}


def measure(case: Case, profiled_rows: int) -> Record:
    if case.study == "longest":
        return _longest(case)
    own = {"sampling": _sampled, "wrappers": _wrapped}.get(case.study)
    record = own(case) if own else _timed(case, stacks.build(case))
    record["paths"] = _paths()
    if own:
        return record
    if profiled_rows and case.is_patched and case.warm_up:  # the same steps again, because the profiler slows the host
        gc.collect()
        trainer = stacks.build(case)
        trainer.add_callback(profile := Profile(case.warm_up, case.steps))
        trainer.train()
        record |= profile.summary(profiled_rows)
    return record
