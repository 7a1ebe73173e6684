"""`patchkit run`."""

import os
import signal
import sys

import click

import patchkit
from patchkit.cli import trl_command
from patchkit.cli.options import SETTINGS, takes_a_target
from patchkit.cli.script import Script
from patchkit.cli.startup import Patching
from patchkit.cli.trl_launch import is_launched, launch, trl_main


@click.command(context_settings=SETTINGS)
@takes_a_target
@click.option("--report", is_flag=True, help="Print patchkit.report() on standard error when the script ends.")
def run(script: Script, patching: Patching, report: bool) -> None:
    """Run an unedited script, or one of TRL's commands, patched.

    Options go before SCRIPT, and everything after it is the script's own.

    \b
    Examples:
      patchkit run train.py --learning_rate 1e-5
      patchkit run --report trl sft --config sft.yaml
      torchrun --nproc-per-node 8 -m patchkit run train.py
      accelerate launch -m patchkit run train.py
    """
    if not trl_command.is_trl(script):
        script.enter()
    patching.extend_path()
    patching.load_rules()
    try:
        patching.switch_on()
    except patchkit.PatchkitError as error:
        raise click.ClickException(str(error)) from None
    try:
        script = _launch_or_return(script, patching.as_arguments() + ["--report"] * report)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)  # click would exit with 1
    process = os.getpid()
    try:
        script.run()
    finally:
        if report and os.getpid() == process and os.environ.get("RANK", "0") == "0":
            click.echo(f"\n{patchkit.report()}", err=True)


def _launch_or_return(script: Script, options: list[str]) -> Script:
    """The script to run in this process, unless it is for TRL's command line."""
    command = trl_command.read(script)
    if command is None:
        if trl_command.is_trl(script):
            sys.exit(trl_main(*script.arguments))  # it trains nothing
        return script
    if not is_launched() and (trl_command.is_trl(script) or command.launch):
        sys.exit(launch(command, options))
    script = command.in_this_process("a launcher has already started this process")
    script.enter()
    return script
