"""`patchkit verify`."""

import os
import signal
import sys
import tempfile
from pathlib import Path

import click

from patchkit.cli.options import SETTINGS, takes_a_script
from patchkit.cli.rules_file import BadInput, check_syntax
from patchkit.cli.script import Script
from patchkit.cli.startup import Patching

_FEWEST_DRAWS = 16  # with fewer, the standard errors themselves are too unsure


@click.command(context_settings=SETTINGS)
@takes_a_script
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    default=5,
    show_default=True,
    metavar="N",
    help="How many optimizer steps to compare. The first is a warm-up, and a speed-up needs three more.",
)
@click.option(
    "--draws",
    type=click.IntRange(min=0),
    default=24,
    show_default=True,
    metavar="N",
    help=f"If the script has dropout, how often to repeat a micro-batch with it: at least {_FEWEST_DRAWS}, or 0.",
)
def verify(script: Script, patching: Patching, steps: int, draws: int) -> None:
    """Compare a script's first steps, stock and patched: gradients, samples, time and memory.

    Both get the same weights, batches, sampled completions and rewards, and stop before the script saves or uploads.
    In bfloat16 and float16 a third run, in float32, is the reference. Options go before SCRIPT.

    \b
    Exit status:
      0   the patched training keeps the contract
      1   it does not
      2   nothing was proved either way, and the output says why

    \b
    Examples:
      patchkit verify train.py --learning_rate 1e-5
      patchkit verify --steps 20 --skip layers -m trl.scripts.dpo --config dpo.yaml
    """
    from patchkit.cli.verification.procedure import verify_script  # imports numpy

    if 0 < draws < _FEWEST_DRAWS:
        raise BadInput(f"--draws must be at least {_FEWEST_DRAWS}, or 0 to leave dropout untried.")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise click.UsageError("verify runs one process on one device. Start it without torchrun or accelerate launch.")
    if patching.rules_file is None:
        patching.load_rules()  # which checks the features
    else:
        check_syntax(patching.rules_file)  # only the patched run executes it
    for name in {"SIGTERM", "SIGHUP"}.intersection(dir(signal)):  # so that the run is ended, and the folder removed
        signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="patchkit-") as folder:
            status = verify_script(script, patching, steps, draws, Path(folder))
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT  # click would exit with 1, which means a mismatch
    sys.exit(status)
