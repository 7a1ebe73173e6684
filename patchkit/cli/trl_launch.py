"""Let TRL's own command line launch its script, with `patchkit run` in front of it on every rank.

TRL, torchrun and accelerate each start a command that has the script's path in it. So do DeepSpeed's launcher and
mpirun, which accelerate calls for several machines. That path is all that is changed, and no variable has to travel.
"""

import functools
import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import click
from packaging.version import Version

from patchkit.cli.rules_file import BadInput
from patchkit.cli.trl_command import TrlCommand, as_bad_input

_RANK = Path(__file__).with_name("trl_rank.py")


def is_launched() -> bool:
    """accelerate sets the second where it starts a single process."""
    return "LOCAL_RANK" in os.environ or "ACCELERATE_USE_CPU" in os.environ


def launch(command: TrlCommand, options: list[str]) -> int:
    """`options` are those of `run`. Returns the exit status of the rank that failed first."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    _check(command)
    script, start, started = os.path.join("trl", "scripts", f"{command.name}.py"), subprocess.Popen.__init__, []

    @functools.wraps(start)
    def start_patched(self: Any, args: Any, *rest: Any, **named: Any) -> None:
        words = args if isinstance(args, list | tuple) else ()
        if places := [index for index, word in enumerate(words) if str(word).endswith(os.sep + script)]:
            args = [*args[: places[0]], str(_RANK), "run", *options, *args[places[0] :]]
            started.append(args)
        start(self, args, *rest, **named)

    subprocess.Popen.__init__ = start_patched  # type: ignore[method-assign]
    try:
        status = trl_main(command.name, *command.arguments)
    except subprocess.CalledProcessError as error:
        return _as_a_shell(error.returncode)
    except ChildFailedError as error:
        return _as_a_shell(error.get_first_failure()[1].exitcode)
    except SignalException as error:
        return _as_a_shell(-error.sigval)
    finally:
        subprocess.Popen.__init__ = start  # type: ignore[method-assign]
    if not started:
        raise click.ClickException(f"TRL's launcher started no process, so nothing was patched. {_instead(command)}")
    return status


def trl_main(*arguments: str) -> int:
    from trl.cli import main

    sys.argv[:] = ["trl", *arguments]
    with as_bad_input():
        return main() or 0


def _check(command: TrlCommand) -> None:
    if command.unknown:
        raise BadInput("; ".join(command.unknown))
    for flag, action in command.launch.items():
        if action and action.dest == "run_path":
            raise BadInput(f"{flag} would run TRL's script unpatched. Leave it out.")
        if action and action.nargs == 0 and flag not in command.arguments:
            raise BadInput(f"TRL cannot pass on {flag[2:]} from a YAML file. Put {flag} on the command line.")
    version = importlib.metadata.version("trl")
    if command.launch and command.name != "sft" and Version(version) < Version("0.29"):
        raise BadInput(f"TRL {version}'s {command.name} ignores {command.launch_names()}. {_instead(command)}")


def _instead(command: TrlCommand) -> str:
    return f"Put the launcher first: accelerate launch OPTIONS -m patchkit run trl {command.name} ..."


def _as_a_shell(status: int) -> int:
    """A negative status is a signal's number."""
    return 128 - status if status < 0 else status
