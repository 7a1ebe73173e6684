"""Run the file that `--rules` names. Whatever is wrong with it is a usage error."""

import contextlib
import runpy
import traceback
from collections.abc import Iterator
from pathlib import Path

import click


class BrokenRules(click.ClickException):
    exit_code = 2  # 1 means that a rule was declined, or a mismatch


@contextlib.contextmanager
def _blamed(path: Path) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # noqa: BLE001 - reported, and the command ends
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line, cause = lines[-1] if lines else None, str(error)
        if isinstance(error, SyntaxError) and not lines:
            line, cause = error.lineno, error.msg
        if not lines and ("null bytes" in cause or "decode" in cause):
            cause += ". Save it as UTF-8"
        place = f"{path}, line {line}" if line else path
        raise BrokenRules(f"cannot load --rules {place}: {type(error).__name__}: {cause}".removesuffix(": ")) from None


def check_syntax(path: Path) -> None:
    """Runs none of it."""
    with _blamed(path):
        compile(path.read_bytes(), path, "exec", dont_inherit=True)


def load(path: Path) -> None:
    with _blamed(path):
        runpy.run_path(str(path))
