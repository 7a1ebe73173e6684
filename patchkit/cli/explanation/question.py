"""From the command's arguments to a job."""

from pathlib import Path
from typing import Any, NamedTuple

from patchkit.cli.explanation import checkpoint, settings, trainers
from patchkit.cli.explanation.job import InputError, Job, first_line


class Question(NamedTuple):
    model: str
    trainer: trainers.Trainer
    job: Job
    settings: settings.Settings
    sharding: settings.Sharding
    checkpoint: checkpoint.Checkpoint
    teacher: checkpoint.Checkpoint | None


def trainer_for(file: Path | None) -> trainers.Trainer:
    """With nothing to go by it is GRPO, which has every saving."""
    return settings.trainer_for(settings.read(file), file) if file else trainers.named("GRPO")


def check_inputs(model: str, file: Path | None) -> None:
    """As far as they can be without a trainer's config."""
    checkpoint.read(model, settings.read(file).get("model_revision") if file else None)


def question_of(
    model: str, trainer: trainers.Trainer, file: Path | None, processes: int | None = None, **lengths: Any
) -> Question:
    given = settings.read(file) if file else {}
    if file:
        settings.refuse_unknown(trainer, given, file)
        settings.refuse_bad_counts(given, file)
    try:
        launcher = settings.launcher_of(given)
        processes = processes or settings.processes_of(launcher)
        args, model_args = settings.parse_for_gpus(trainer, {"output_dir": "unused"} | given, processes)
        sharding = settings.sharding_of(launcher, args, processes)
    except (TypeError, AttributeError) as error:
        raise InputError(f"{file} has a value of the wrong type: {first_line(error)}") from None
    if sharding.wrapper.startswith("zero"):  # accelerate's file may say what the estimate looks for in the trainer's
        offload = {"offload_optimizer": {"device": launcher.get("offload_optimizer_device")}}
        args.deepspeed = {"zero_optimization": offload | sharding.zero}
    if launcher.get("fsdp_activation_checkpointing"):
        args.fsdp_config = {"activation_checkpointing": True}
    found = checkpoint.read(model, model_args.model_revision)
    named = getattr(args, "teacher_model_name_or_path", None)
    named = next(iter(named.values())) if named and isinstance(named, dict) else named
    teacher = checkpoint.read(named, getattr(args, "teacher_model_revision", None)) if named else None
    if found.adapter:  # for the estimate of memory
        model_args.use_peft, model_args.lora_r = True, found.adapter.get("r", model_args.lora_r)
        model_args.lora_target_modules = found.adapter.get("target_modules")
    described = found.config, str(trainer.kind), args, model_args, processes, sharding.wrapper
    job = Job(*described, **lengths, teacher=teacher and teacher.config)
    return Question(model, trainer, job, given, sharding, found, teacher)
