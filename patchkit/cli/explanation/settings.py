"""Read a YAML config as `trl sft --config` does, on a machine that may have nothing that the config asks for."""

import argparse
import copy
import difflib
import importlib
import importlib.resources
import importlib.util
import json
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from unittest import mock

import torch
import trl
import yaml
from accelerate.commands.launch import launch_command_parser
from torch.distributed.run import get_args_parser
from transformers import TrainingArguments, training_args

from patchkit.cli.explanation import trainers
from patchkit.cli.explanation.job import InputError, Wrapper, first_line
from patchkit.cli.explanation.trainers import Trainer

Settings = dict[str, Any]
_COUNTS = "per_device_train_batch_size", "gradient_accumulation_steps"


class Sharding(NamedTuple):
    wrapper: Wrapper
    zero: Settings  # DeepSpeed's zero_optimization
    is_model_parallel: bool


def read(file: Path) -> Settings:
    try:
        found = yaml.safe_load(file.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or first_line(error)
        raise InputError(f"{file} is not valid YAML{f', at line {mark.line + 1}' if mark else ''}: {cause}.") from None
    if not isinstance(found, dict):
        raise InputError(f"{file} must hold a YAML mapping of fields to values.")
    if not isinstance(found.pop("env", {}), dict):  # which is for the real run
        raise InputError(f"In {file}, env must be a mapping of variables to values.")
    return {str(name): value for name, value in found.items()}


def _parser(trainer: Trainer) -> Any:
    script = f"trl.scripts.{trainer.name.lower()}"
    if trainer.package == "trl" and importlib.util.find_spec(script):
        return importlib.import_module(script).make_parser()
    mixture = [trl.DatasetMixtureConfig] if hasattr(trl, "DatasetMixtureConfig") else []
    return trl.TrlParser((trl.ScriptArguments, trainer.config_class(), trl.ModelConfig, *mixture))


def _fields(trainer: Trainer) -> set[str]:
    """TRL hands the rest to accelerate's launcher or to torchrun."""
    parsers = _parser(trainer), launch_command_parser(), get_args_parser()
    options = (each for parser in parsers for action in parser._actions for each in action.option_strings)
    return {each.removeprefix("--") for each in options} | {"accelerate_config"}


def _may_have(trainer: Trainer, names: set[str]) -> bool:
    """Any of those fields. To import a trainer is to rewrite it, which takes seconds the first time."""
    return trainer.file is None or not names.isdisjoint(
        re.findall(r"^    (\w+):", trainer.file.read_text("utf-8"), re.M)
    )


def trainer_for(settings: Settings, file: Path) -> Trainer:
    """The first that has all the fields: of those in the file's name or its folder's, and then of all."""
    installed, words = trainers.installed(), re.findall("[a-z]+", "/".join(file.resolve().parts[-2:]).lower())
    words = [*map(str.__add__, words, words[1:]), *reversed(words)]  # as in online_dpo
    hinted = [name for word in words for name in installed if installed[name].kind and trainers.plain(name) == word]
    unknown: dict[str, set[str]] = {}
    for name in filter(installed.__contains__, dict.fromkeys([*hinted, *trainers.COVERED])):
        if unknown and not _may_have(installed[name], min(unknown.values(), key=len)):
            continue
        unknown[name] = settings.keys() - _fields(installed[name])
        if not unknown[name]:
            break
    return installed[min(unknown, key=lambda name: len(unknown[name]))]


def refuse_unknown(trainer: Trainer, settings: Settings, file: Path) -> None:
    known = _fields(trainer)
    if unknown := [name for name in settings if name not in known]:
        close = difflib.get_close_matches(unknown[0], known, 1, 0.8)
        close = close or sorted(known & {unknown[0].partition("_")[2]})  # as torch_dtype became dtype
        hint = f" Did you mean {close[0]}?" if close else ""
        raise InputError(f"{file}: {trainer.class_name} has no field {', '.join(unknown)}.{hint}")


def refuse_bad_counts(settings: Settings, file: Path) -> None:
    """TRL's parser lets these through, and the trainer or launcher then fails without the field's name."""
    for name in filter(settings.__contains__, _COUNTS):
        if not re.fullmatch(r"\+?0*[1-9]\d*", str(value := settings[name]).strip()):
            shown = "empty" if value is None else repr(value)
            raise InputError(f"In {file}, {name} must be a whole number of at least 1, not {shown}.")
    if isinstance(count := settings.get("num_processes"), str | float) and not str(count).strip().isdigit():
        raise InputError(f"In {file}, num_processes must be a whole number, not {count!r}.")


def parse(trainer: Trainer, settings: Settings) -> tuple[Any, Any]:
    """The trainer's config and TRL's ModelConfig."""

    def refuse(message: str) -> NoReturn:
        raise argparse.ArgumentTypeError(message)

    parser = _parser(trainer)
    parser.error = refuse
    parser.set_defaults_with_config(**copy.deepcopy(settings))
    try:
        parsed = parser.parse_args_into_dataclasses([], look_for_args_file=False)
    except (argparse.ArgumentTypeError, ValueError, TypeError, AttributeError, ArithmeticError, OSError) as error:
        raise InputError(f"{trainer.config_class().__name__} refuses the config: {first_line(error)}") from None
    args, model_args = (next(x for x in parsed if isinstance(x, kind)) for kind in (TrainingArguments, trl.ModelConfig))
    return args, model_args


def parse_for_gpus(trainer: Trainer, settings: Settings, processes: int) -> tuple[Any, Any]:
    """As `parse` would on one of that many ranks. It starts no process group, and needs no DeepSpeed."""
    device: Settings = {"device": torch.device("cpu"), "world_size": processes, "n_gpu": 1}
    abilities: Settings = dict.fromkeys(("is_torch_bf16_gpu_available", "is_torch_tf32_available"), lambda: True)
    with (
        mock.patch.multiple(TrainingArguments, **device),
        mock.patch.multiple(training_args, **abilities),
        mock.patch.dict(os.environ),
    ):
        args, model_args = parse(
            trainer, settings | {"deepspeed": None, "report_to": "none", "parallelism_config": None}
        )
    args.deepspeed = _deepspeed(settings.get("deepspeed")) or None
    return args, model_args


def _deepspeed(config: Any) -> Settings:
    """It may be a mapping, that as JSON, or a file's name."""
    if not isinstance(config, str):
        return config or {}
    try:
        return json.loads(config if config.startswith("{") else Path(config).read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read DeepSpeed's config {config}: {first_line(error)}") from None


def launcher_of(settings: Settings) -> Settings:
    """accelerate's and torchrun's options in one mapping: those of accelerate's file, under the config's own."""
    found: Settings = {}
    if name := str(settings.get("accelerate_config") or settings.get("config_file") or ""):
        packaged = Path(str(importlib.resources.files("trl")), "accelerate_configs", f"{name}.yaml")
        found = read(packaged if packaged.is_file() and not os.path.isfile(name) else Path(name))
    for group in "deepspeed_config", "fsdp_config", "parallelism_config":
        found |= found.pop(group, None) or {}
    return found | {name.replace("-", "_"): value for name, value in settings.items() if value is not None}


def processes_of(launcher: Settings) -> int:
    counts = launcher.get("num_processes") or launcher.get("nproc_per_node"), launcher.get("nnodes")
    return math.prod([int(each) or 1 for each in map(str, counts) if each.isdigit()])  # torchrun also takes words


def sharding_of(launcher: Settings, args: Any, processes: int) -> Sharding:
    kind, deepspeed = (
        launcher.get("distributed_type"),
        args.deepspeed or _deepspeed(launcher.get("deepspeed_config_file")),
    )
    zero = {"stage": launcher.get("zero_stage", 2), "offload_param": {"device": launcher.get("offload_param_device")}}
    zero = deepspeed.get("zero_optimization", {}) if deepspeed else zero
    wrapper: Any = "ddp" if processes > 1 else "none"
    if deepspeed or kind == "DEEPSPEED" or launcher.get("use_deepspeed"):
        wrapper = f"zero{zero.get('stage', 0)}"
    elif kind == "FSDP" or launcher.get("use_fsdp") or args.fsdp:
        own = (getattr(args, "fsdp_plugin_args", None) or args.fsdp_config or {}).get("fsdp_version", 1)
        wrapper = f"fsdp{launcher.get('fsdp_version', own)}"
    sizes = launcher | (own if isinstance(own := launcher.get("parallelism_config"), dict) else {})
    names = (f"{prefix}{way}_size" for prefix in ("", "parallelism_config_") for way in ("tp", "cp", "sp"))
    return Sharding(wrapper, zero, any(sizes.get(name, 1) != 1 for name in names))
