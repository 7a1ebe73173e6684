"""Which runs are made, and in what order. Only one is alive at a time."""

import contextlib
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import click

from patchkit.cli.rules_file import BadInput
from patchkit.cli.script import Script
from patchkit.cli.startup import Patching
from patchkit.cli.verification import guards
from patchkit.cli.verification.contract import Outcome, Verdict, judge, other_inputs
from patchkit.cli.verification.output import findings
from patchkit.cli.verification.progress import Progress
from patchkit.cli.verification.records import Job, Run

_SHOWN_LINES = 60  # of a failed run's output
_OWN_FRAME = re.compile(r'^  File ".*verification.hooks\.py", .*\n(    .*\n)*', re.MULTILINE)  # two around each import
_PURPOSES = {
    "stock": "as stock",
    "patched": "patched",
    "float32": "as stock in float32, for the reference",
    "control": "as stock again, to see whether it repeats",
}
_COLOURS = {Outcome.PASSED: "green", Outcome.MISMATCH: "red", Outcome.INCONCLUSIVE: "yellow"}


class _Stopped(Exception):
    """A run left nothing to compare. Holds the verdict."""


def verify_script(script: Script, patching: Patching, steps: int, draws: int, folder: Path) -> int:
    """Prints the findings, and returns the exit status."""
    try:
        verdict = _verify(Job(script, patching, "stock", steps, draws, folder), Progress())
    except _Stopped as stopped:
        verdict = stopped.args[0]
    click.echo(f"{click.style(verdict.outcome.name, fg=_COLOURS[verdict.outcome], bold=True)}: {verdict.reason}")
    return int(verdict.outcome)


def _verify(job: Job, progress: Progress) -> Verdict:
    stock = _run(job, progress)
    if not stock.steps:
        _show_output(job)
        return Verdict(Outcome.INCONCLUSIVE, "the script ended before its first optimizer step.")
    if len(stock.steps) < job.steps:
        stock.notes.append(f"Training ended after {len(stock.steps)} of the {job.steps} steps that were asked for.")
    job = replace(job, steps=len(stock.steps), draws=len(stock.draws.drawn))
    patched = _run(replace(job, side="patched"), progress)
    needs_reference = stock.precision != "float32" and not other_inputs(stock, patched)
    reference = _run(replace(job, side="float32"), progress) if needs_reference else None
    verdict = judge(stock, patched, reference)
    if verdict.outcome == Outcome.MISMATCH:
        control = _run(replace(job, side="control"), progress)
        how = other_inputs(stock, control)
        # With other inputs on the patched side there is no reference to judge gradients by, and no need.
        if not how and verdict.steps and judge(stock, control, reference).outcome == Outcome.MISMATCH:
            how = "gave other gradients, losses or samples"
        if how:
            reason = f"the script does not repeat: a second stock run {how}. Look for a seed that it does not fix."
            verdict = replace(verdict, outcome=Outcome.INCONCLUSIVE, reason=reason)
    progress.say("done\n")
    click.echo(f"{findings(stock, patched, verdict)}\n")
    return verdict


def _run(job: Job, progress: Progress) -> Run:
    progress.say(f"running {job.script.target} {_PURPOSES[job.side]}")
    job.scratch.mkdir()
    status = _execute(job, progress)
    shutil.rmtree(job.scratch, ignore_errors=True)
    if status or not job.result.exists():
        _show_output(job)
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        reason = f"the {job.side} run {ending}. Its output is above."
        if "dropout" in job.progress.read_text():
            reason += " It had taken its steps, and was trying dropout, which --draws 0 leaves out."
        if job.side == "float32":
            reason += " That run needs about twice the memory for weights and activations."
        raise _Stopped(Verdict(Outcome.MISMATCH if job.side == "patched" else Outcome.INCONCLUSIVE, reason))
    run: Run = pickle.loads(job.result.read_bytes())
    if run.misuse:
        raise BadInput(run.misuse)
    if run.refused:
        raise _Stopped(Verdict(Outcome.INCONCLUSIVE, f"{job.script.target} cannot be verified: {run.refused}."))
    return run


def _execute(job: Job, progress: Progress) -> int:
    job.progress.touch()
    (job.folder / "job").write_bytes(pickle.dumps(job))
    environment = {"PYTHONHASHSEED": "0", **os.environ, **guards.ENVIRONMENT, "PYTHONUNBUFFERED": "1"}
    environment["PATCHKIT_DISABLE"] = "0" if job.side == "patched" else "1"
    environment["NVIDIA_TF32_OVERRIDE"] = "0"  # TF32 rounds by more than the float32 bound
    command = [sys.executable, "-m", f"{__package__}.worker", str(job.folder / "job")]
    with (job.folder / "output").open("wb") as output:
        # In a session of its own, Ctrl-C does not reach the script, which might save on it.
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    try:
        return progress.follow(process, job.side, job.progress)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # its data loader's workers too
            os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
        process.wait()


def _show_output(job: Job) -> None:
    lines = _OWN_FRAME.sub("", (job.folder / "output").read_bytes().decode(errors="replace")).rstrip().split("\n")
    if len(lines) > _SHOWN_LINES:
        click.echo(f"... {len(lines) - _SHOWN_LINES} earlier lines", err=True)
    for line in lines[-_SHOWN_LINES:]:
        click.echo(line.rstrip("\r").rpartition("\r")[2], err=True)  # a progress bar's last state
