"""One of TRL's training commands, given as `trl sft ...` or as `-m trl.scripts.sft ...`, as TRL's parser reads it."""

import argparse
import contextlib
import difflib
import itertools
import os
import re
import runpy
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from typing import NoReturn

import click

from patchkit.cli.explanation.job import InputError
from patchkit.cli.rules_file import BadInput
from patchkit.cli.script import Script


@dataclass(frozen=True)
class TrlCommand:
    name: str
    arguments: tuple[str, ...]
    launch: dict[str, argparse.Action | None]  # the launchers' options, from the YAML file or the command line, by flag
    unknown: list[str]  # a line for each field of the YAML file that neither they nor the script take

    def in_this_process(self, why: str) -> Script:
        """Its script, without the launchers' options. Whatever has no effect is named."""
        if os.environ.get("RANK", "0") == "0":
            for line in self.unknown:
                click.echo(f"patchkit: TRL's script ignores the {line}", err=True)
            if self.launch:
                click.echo(f"patchkit: {why}, so these have no effect: {self.launch_names()}", err=True)
        kept, flag = [], None
        for argument in self.arguments:
            if (flag := _flag(argument) or flag) not in self.launch:
                kept.append(argument)
        return Script(f"trl.scripts.{self.name}", tuple(kept), is_module=True)

    def launch_names(self) -> str:
        return ", ".join(flag.lstrip("-") for flag in self.launch)


def is_trl(script: Script) -> bool:
    return script.target == "trl" and not script.is_module


def read(script: Script) -> TrlCommand | None:
    """None for anything else, TRL's other commands included."""
    if is_trl(script) and script.arguments:
        name, arguments = script.arguments[0], script.arguments[1:]
    elif script.is_module and script.target.startswith("trl.scripts."):
        name, arguments = script.target.removeprefix("trl.scripts."), script.arguments
    else:
        return None
    if not name.isalpha() or name in ("env", "utils") or not find_spec(f"trl.scripts.{name}"):
        return None
    parser = runpy.run_module(f"trl.scripts.{name}")["make_parser"]()
    parser.prog = f"trl {name}"
    parser.dataclass_types = []  # making a trainer's config would join the process group
    if arguments[-1:] == ("--config",) or any(each.startswith("--config=") for each in arguments):
        raise BadInput("TRL takes its YAML file as --config FILE")
    with as_bad_input():
        *_, given, rest = parser.parse_args_and_config(arguments, return_remaining_strings=True)

    flags = list(filter(None, map(_flag, rest)))
    launchers = _launchers_options() if flags else {}
    config, unknown = dict(itertools.pairwise(arguments)).get("--config"), []
    for flag in (flag for flag in flags if flag not in launchers):
        near = "".join(difflib.get_close_matches(flag, [*parser._option_string_actions, *launchers], 1, 0.8))
        if flag in map(_flag, arguments):
            raise BadInput(f"trl {name} has no option {flag}" + (near and f". Did you mean {near}?"))
        unknown.append(f"unknown field {flag[2:]} in {config}" + (near and f". Did you mean {near[2:]}?"))
    _require_model(given)
    return TrlCommand(name, arguments, {flag: launchers[flag] for flag in flags if flag in launchers}, unknown)


def _require_model(given: argparse.Namespace) -> None:
    from patchkit.cli.explanation import checkpoint

    try:
        if model := getattr(given, "model_name_or_path", None):
            checkpoint.require(model, getattr(given, "model_revision", None))
    except InputError as error:
        raise BadInput(str(error)) from None


def _launchers_options() -> dict[str, argparse.Action | None]:
    from accelerate.commands.launch import launch_command_parser
    from torch.distributed.run import get_args_parser

    torchrun, accelerate = get_args_parser(), launch_command_parser()
    return {"--accelerate_config": None, **torchrun._option_string_actions, **accelerate._option_string_actions}


def _flag(argument: str) -> str | None:
    found = re.match(r"--?[A-Za-z_][\w.-]*(?=$|=)", argument)
    return found[0] if found else None


@contextlib.contextmanager
def as_bad_input() -> Iterator[None]:
    """What TRL and the launchers refuse becomes one line, in place of a traceback or a page of usage."""
    import yaml

    def refuse(self: argparse.ArgumentParser, message: str) -> NoReturn:
        raise BadInput(message)

    error, argparse.ArgumentParser.error = argparse.ArgumentParser.error, refuse  # type: ignore[method-assign]
    try:
        yield
    except (yaml.YAMLError, UnicodeError) as fault:
        raise BadInput(f"a config file is not valid YAML in UTF-8: {' '.join(str(fault).split())}") from None
    except (ImportError, OSError, TypeError, ValueError) as fault:
        raise BadInput(" ".join(str(fault).split())) from None
    finally:
        argparse.ArgumentParser.error = error  # type: ignore[method-assign]
