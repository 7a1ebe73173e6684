"""One run of the script: `python -m patchkit.cli.verification.worker JOB_FILE`."""

import contextlib
import cProfile
import os
import pickle
import sys
import tempfile
import traceback
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn

import click

import patchkit
from patchkit.cli.verification.contract import changed_the_steps, strict_decline, why_stock_trained
from patchkit.cli.verification.guards import Guards
from patchkit.cli.verification.hooks import when_imported
from patchkit.cli.verification.progress import announce
from patchkit.cli.verification.records import Job, Run
from patchkit.cli.verification.seeds import seed_everything
from patchkit.patcher.report import Report
from patchkit.replacements import ACTIVE


class Worker:
    def __init__(self, job: Job) -> None:
        self.job, self.run = job, Run()
        self._built_in = set(patchkit.RL_REPLACEMENTS.rules)
        self._profile: cProfile.Profile | None = None
        self._called: list[CodeType] = []
        self._trainer: Any = None
        self._report: Report | None = None
        self._activity = ""

    def main(self) -> None:
        job = self.job
        job.script.enter()
        job.patching.extend_path()
        Guards(job.scratch, self._refuse).install()
        when_imported("torch", self._install_recorder)
        # Otherwise one run would load what another had prepared, DPO's reference log-probs included.
        when_imported("datasets", lambda datasets: datasets.disable_caching())
        try:
            if job.side == "patched":
                job.patching.load_rules()
                job.patching.switch_on()
            seed_everything()
            tempfile.tempdir = str(job.scratch)  # the script will not get to clean up
            job.script.run()  # which turns whatever the script raises into SystemExit
        except click.ClickException as error:
            self.run.misuse = error.message
        except (SystemExit, patchkit.PatchkitError) as ending:
            if not isinstance(ending, SystemExit) or ending.code:
                self._refuse_if_declined(ending)
                raise
        self.finish()

    def _refuse_if_declined(self, error: BaseException) -> None:
        if reason := strict_decline(error):
            self._refuse(f"strict mode stopped the patched run, because {reason}")

    def _install_recorder(self, _: object) -> None:
        from patchkit.cli.verification.recorder import Recorder  # imports torch

        Recorder(self).install()

    def announce(self, activity: str) -> None:
        if activity != self._activity:  # a script may make several optimizers
            self._activity = activity
            announce(self.job.progress, activity)

    def take_report(self) -> None:
        """It counts only the script's own calls, and no more will come."""
        self._report = patchkit.report()

    def start_training(self) -> None:
        """The user's own rules record nothing in the report, so the first step is profiled to see if they run."""
        if self.job.side == "patched" and self._own_rules() and self._profile is None and not self.run.steps:
            self._profile = cProfile.Profile()
            self._profile.enable()

    def end_step(self) -> None:
        if self._profile is not None:
            self._profile.disable()
            self._called = [entry.code for entry in self._profile.getstats() if isinstance(entry.code, CodeType)]
            self._profile = None

    @contextlib.contextmanager
    def never_returning(self, trainer: Any) -> Iterator[None]:
        """Around `train`. Whatever happens, the script's code after it, or around it, does not run."""
        self._trainer = trainer
        try:
            yield
        except BaseException as error:  # noqa: BLE001 - printed, and the run fails
            self._refuse_if_declined(error)
            traceback.print_exc()
            self._exit(1)
        self.finish()

    def diverge(self, call: str) -> NoReturn:
        self.run.diverged = call
        self.finish()

    def finish(self) -> NoReturn:
        report = self._report or patchkit.report()
        applied = {outcome.rule for outcome in report.rules if outcome.status == "applied"}
        if applied and self.job.side != "patched":
            self.run.refused = "it overrides PATCHKIT_DISABLE, so it cannot be run as stock"
        features = {path.feature for path in report.paths if path.status == "ran"}
        if "sampling" in features and not any(sample and sample.by_sampler for sample in self.run.samples):
            features.remove("sampling")
            self.run.notes.append("The sampler ran, but in no call that could be compared.")
        rules = [f"rule {rule.name}" for rule in self._own_rules() if rule.name in applied and self._ran(rule)]
        if rules:
            self.run.notes.append(
                "The report does not count calls of your own rules. Step 1 was profiled to see them, which slows it."
            )
        self.run.fast_paths, self.run.report = (
            sorted(features) + rules,
            str(replace(report, seconds={})),
        )  # has warm-up in it
        self.run.changed_steps = bool(rules) or changed_the_steps(report)
        self.run.as_stock = "" if rules else why_stock_trained(report, ACTIVE, has_trainer=self._trainer is not None)
        self.job.result.write_bytes(pickle.dumps(self.run))
        self._exit(0)

    def _refuse(self, reason: str) -> NoReturn:
        self.run.refused = reason
        self.finish()

    def _own_rules(self) -> list[patchkit.Rule]:
        return [rule for rule in patchkit.RL_REPLACEMENTS.rules if rule not in self._built_in]

    def _ran(self, rule: patchkit.Rule) -> bool:
        path = os.path.join(*rule.module.split("."))
        files = f"{os.sep}{path}.py", os.path.join(f"{os.sep}{path}", "__init__.py")
        return any(code.co_qualname == rule.function and code.co_filename.endswith(files) for code in self._called)

    def _exit(self, status: int) -> NoReturn:
        """At once: an exception would run the script's `finally` blocks and exit handlers, which may save."""
        try:
            sampler = getattr(self._trainer, "vllm_generation", self._trainer)
            if client := getattr(sampler, "vllm_client", None):  # or the server would not take the next run
                client.close_communicator()
        finally:
            with contextlib.suppress(OSError, ValueError):  # the script may have closed them
                sys.stdout.flush()
                sys.stderr.flush()
            os._exit(status)


if __name__ == "__main__":
    Worker(pickle.loads(Path(sys.argv[1]).read_bytes())).main()
