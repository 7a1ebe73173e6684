"""The part of the command line that `run` and `verify` share."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from patchkit.cli import trl_command
from patchkit.cli.rules_file import BadInput, rules_option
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


def takes_a_target(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the shared parameters, which reach `command` as a Script, or `trl` in the place of one, and a Patching."""

    @functools.wraps(command)
    def gather(target: str, arguments: tuple[str, ...], is_module: bool, rules_file: Path | None, **rest: Any) -> None:
        script = Script(target, arguments, is_module)
        if not trl_command.is_trl(script):
            _check(script)
        options = {name: value for name in ("only", "skip", "strict", "cache_dir") if (value := rest.pop(name))}
        command(script, Patching(options, rules_file), **rest)

    decorated: Callable[..., None] = gather
    for parameter in reversed(_PARAMETERS):
        decorated = parameter(decorated)
    return decorated


def takes_a_script(command: Callable[..., None]) -> Callable[..., None]:
    """The same for a command that launches nothing, where `trl sft` stands for that command's script."""

    @functools.wraps(command)
    def in_one_process(script: Script, patching: Patching, **rest: Any) -> None:
        if trl_command.is_trl(script) or "--config" in script.arguments:  # reading imports torch
            if found := trl_command.read(script):
                script = found.in_this_process(f"{command.__name__} runs one process with no launcher")
            elif trl_command.is_trl(script):
                raise BadInput(f"`{' '.join(['trl', *script.arguments[:1]])}` is no training command, such as trl sft.")
        command(script, patching, **rest)

    return takes_a_target(in_one_process)


def _check(script: Script) -> None:
    if os.path.basename(script.target) in _LAUNCHERS:
        raise click.UsageError(
            f"{script.target} is a launcher. Give the training script itself, or one of TRL's commands as trl sft. "
            "For run, a launcher goes first: torchrun -m patchkit run train.py."
        )
    if not script.is_module and not os.path.exists(script.target):
        raise click.UsageError(f"There is no file {script.target}. For a module, put -m before its name.")
