"""Give each case a process of its own. They import at once, and then take turns on a quiet machine."""

import dataclasses
import datetime
import multiprocessing
import os
import platform
import re
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from steps import stacks
from steps.studies import Case, Record


def _machine() -> dict[str, Any]:
    import torch

    cpus = Path("/proc/cpuinfo")
    host = re.search(r"model name\s*: (.*)", cpus.read_text()) if cpus.exists() else None
    return {
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
        "host": host[1] if host else platform.processor(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "date": datetime.date.today().isoformat(),
    }


def _serve(case: Case, scratch: Path, unsloth: Sequence[Path], profiled_rows: int, parent: Connection) -> None:
    def wait_for_turn() -> float:
        parent.send(None)
        parent.recv()
        return time.perf_counter()

    try:
        start = wait_for_turn() if case.study == "cold" else None  # its imports count too
        stacks.activate(case, scratch, unsloth)
        from steps.measurements import measure

        if start is None:
            stacks.prepare(case)
            wait_for_turn()
        record = measure(case, profiled_rows)
        record |= {} if start is None else {"from_start_s": round(time.perf_counter() - start, 1)}
        parent.send(record | {"machine": _machine(), "versions": stacks.versions(case)})
    except Exception:  # noqa: BLE001  # one stack's failure must not cost the others' results
        parent.send({"error": traceback.format_exc()})


def _received(pipe: Connection) -> Record | None:
    try:
        return pipe.recv()
    except EOFError:
        return {"error": "the process died"}


def _wave(comparisons: list[list[Case]], unsloth: Sequence[Path], profiled_rows: int) -> Iterator[list[Record]]:
    context, started = multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for case in (case for cases in comparisons for case in cases):
                ours, theirs = context.Pipe()
                arguments = case, Path(tempfile.mkdtemp(dir=folder)), unsloth, profiled_rows, theirs
                (process := context.Process(target=_serve, args=arguments)).start()
                started[case] = process, ours
                theirs.close()
            failures = {case: _received(pipe) for case, (_, pipe) in started.items()}
            for cases in comparisons:
                records = []
                for case in cases:
                    process, pipe = started[case]
                    if failures[case] is None:
                        pipe.send(None)
                    records.append(dataclasses.asdict(case) | (failures[case] or _received(pipe) or {}))
                    process.kill()  # its exit handlers take seconds
                    process.join()
                yield records
        finally:
            for process, _ in started.values():
                process.kill()


def run(comparisons: list[list[Case]], unsloth: Sequence[Path], profiled_rows: int) -> Iterator[list[Record]]:
    """Each comparison's records, as soon as it is done."""
    at_once = max((os.cpu_count() or 1) // max(map(len, comparisons), default=1), 1)
    for start in range(0, len(comparisons), at_once):
        yield from _wave(comparisons[start : start + at_once], unsloth, profiled_rows)
