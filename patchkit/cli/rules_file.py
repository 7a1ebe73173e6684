"""Run the file that `--rules` names, and check the features named beside it. Any fault is a usage error."""

import contextlib
import runpy
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from patchkit.replacements import named_features

rules_option = click.option(
    "--rules",
    "rules_file",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="First run this Python file, which registers rules of your own.",
)


class BadInput(click.ClickException):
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
        raise BadInput(f"cannot load --rules {place}: {type(error).__name__}: {cause}".removesuffix(": ")) from None


def check_syntax(path: Path) -> None:
    """Runs none of it."""
    with _blamed(path):
        compile(path.read_bytes(), path, "exec", dont_inherit=True)


def load(path: Path | None, **features: Iterable[str]) -> None:
    """`features` has the names that each option gave. They are checked last, since the file may add some."""
    if path is not None:
        with _blamed(path):
            runpy.run_path(str(path))
    try:
        for option, names in features.items():
            named_features(f"--{option}", names)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
