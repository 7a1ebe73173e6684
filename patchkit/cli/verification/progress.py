"""Say what a run is doing. Whole lines, so that a log reads as a terminal does."""

import subprocess
import time
from pathlib import Path

import click

_POLL, _SILENCE = 0.1, 30  # seconds


def announce(path: Path, activity: str) -> None:
    """In a run, whose own output is hidden."""
    with path.open("a") as file:
        file.write(f"{activity}\n")


class Progress:
    """In the command's process."""

    def __init__(self) -> None:
        self._start = self._last = time.monotonic()

    def say(self, text: str) -> None:
        self._last = time.monotonic()
        minutes, seconds = divmod(int(self._last - self._start), 60)
        click.echo(f"[{minutes:2}:{seconds:02}] {text}", err=True)

    def follow(self, process: "subprocess.Popen[bytes]", side: str, path: Path) -> int:
        """Passes on what the run announces, until it ends. Returns its exit status."""
        shown, activity = 0, "loading"
        self.say(f"{side}: {activity}")
        while True:
            status = process.poll()
            for activity in path.read_text().split("\n")[shown:-1]:
                self.say(f"{side}: {activity}")
                shown += 1
            if status is not None:
                return status
            if time.monotonic() - self._last > _SILENCE:
                self.say(f"{side}: {activity}, still running")
            time.sleep(_POLL)
