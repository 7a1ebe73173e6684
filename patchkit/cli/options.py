"""The part of the command line that `run` and `verify` share."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from patchkit.cli.rules_file import rules_option
from patchkit.cli.script import Script
from patchkit.cli.startup import Patching

# Everything after the script's name is the script's own.
SETTINGS = {"allow_interspersed_args": False}
# These start new interpreters, which would run as stock.
_LAUNCHERS = {"torchrun", "torch.distributed.run", "torch.distributed.launch", "deepspeed", "trl", "trl.cli"}
_LAUNCHERS |= {"accelerate", "accelerate.commands.launch", "accelerate.commands.accelerate_cli"}

_PARAMETERS = (
    click.option("-m", "is_module", is_flag=True, help="SCRIPT is the name of a module, as with python -m."),
    click.option("--only", multiple=True, metavar="FEATURE", help="Switch on only this feature. Repeatable."),
    click.option("--skip", multiple=True, metavar="FEATURE", help="Leave this feature off. Repeatable."),
    click.option("--strict", is_flag=True, help="Raise an error wherever patchkit would warn and run the stock code."),
    click.option(
        "--cache-dir",
        type=click.Path(file_okay=False, resolve_path=True),
        metavar="DIR",
        help="Where rewritten source is kept.",
    ),
    rules_option,
    click.argument("target", metavar="SCRIPT"),
    click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED),
)


def takes_a_script(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the shared parameters, which reach `command` as a Script and a Patching."""

    @functools.wraps(command)
    def gather(target: str, arguments: tuple[str, ...], is_module: bool, rules_file: Path | None, **rest: Any) -> None:
        if os.path.basename(target) in _LAUNCHERS:
            raise click.UsageError(
                f"{target} is a launcher. Give the training script itself, such as -m trl.scripts.sft. "
                "For run, a launcher goes first: torchrun -m patchkit run train.py."
            )
        if not is_module and not os.path.exists(target):
            raise click.UsageError(f"There is no file {target}. For a module, put -m before its name.")
        options = {name: value for name in ("only", "skip", "strict", "cache_dir") if (value := rest.pop(name))}
        command(Script(target, arguments, is_module), Patching(options, rules_file), **rest)

    decorated: Callable[..., None] = gather
    for parameter in reversed(_PARAMETERS):
        decorated = parameter(decorated)
    return decorated
