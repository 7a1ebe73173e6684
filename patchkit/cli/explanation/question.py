"""From the command's arguments to a job."""

from pathlib import Path
from typing import NamedTuple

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


def trainer_of(name: str | None, file: Path | None) -> trainers.Trainer:
    """With nothing to go by it is GRPO, which has every saving."""
    if name is None and file:
        return settings.trainer_for(settings.read(file), file)
    return trainers.named("GRPO" if name is None else name)


def question_of(
    model: str, trainer: trainers.Trainer, file: Path | None, processes: int | None, *lengths: int | None
) -> Question:
    given = settings.read(file) if file else {}
    if file:
        settings.refuse_unknown(trainer, given, file)
    try:
        launcher = settings.launcher_of(given)
        processes = processes or settings.processes_of(launcher)
        args, model_args = settings.parse_for_gpus(trainer, {"output_dir": "unused"} | given, processes)
        sharding = settings.sharding_of(launcher, args, processes)
    except (TypeError, AttributeError) as error:
        raise InputError(f"{file} has a value of the wrong type: {first_line(error)}") from None
    found = checkpoint.read(model, model_args.model_revision)
    named = getattr(args, "teacher_model_name_or_path", None)
    named = next(iter(named.values())) if named and isinstance(named, dict) else named
    teacher = checkpoint.read(named, getattr(args, "teacher_model_revision", None)) if named else None
    if found.adapter:  # for the estimate of memory
        model_args.use_peft, model_args.lora_r = True, found.adapter.get("r", model_args.lora_r)
        model_args.lora_target_modules = found.adapter.get("target_modules")
    prompt, completion = lengths
    job = Job(
        config=found.config,
        trainer=str(trainer.kind),
        args=args,
        model_args=model_args,
        processes=processes,
        wrapper=sharding.wrapper,
        prompt_length=prompt,
        completion_length=completion,
        teacher=teacher and teacher.config,
    )
    return Question(model, trainer, job, given, sharding, found, teacher)
