"""`patchkit run`."""

import os

import click

import patchkit
from patchkit.cli.options import SETTINGS, takes_a_script
from patchkit.cli.script import Script
from patchkit.cli.startup import Patching


@click.command(context_settings=SETTINGS)
@takes_a_script
@click.option("--report", is_flag=True, help="Print patchkit.report() on standard error when the script ends.")
def run(script: Script, patching: Patching, report: bool) -> None:
    """Run an unedited script, patched.

    Options go before SCRIPT, and everything after it is the script's own.

    \b
    Examples:
      patchkit run train.py --learning_rate 1e-5
      patchkit run --report -m trl.scripts.sft --config sft.yaml
      torchrun --nproc-per-node 8 -m patchkit run train.py
      accelerate launch -m patchkit run train.py
    """
    script.enter()
    patching.extend_path()
    patching.load_rules()
    try:
        patching.switch_on()
    except patchkit.PatchkitError as error:
        raise click.ClickException(str(error)) from None
    process = os.getpid()
    try:
        script.run()
    finally:
        if report and os.getpid() == process and os.environ.get("RANK", "0") == "0":
            click.echo(f"\n{patchkit.report()}", err=True)
