"""`patchkit explain`."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from patchkit.cli.explanation import process, trainers
from patchkit.cli.explanation.job import InputError
from patchkit.cli.rules_file import BadInput

if TYPE_CHECKING:
    from patchkit.cli.explanation.answer import Answer

_COUNT = click.IntRange(min=1)


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A bad option gets one line too, without the usage."""
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            raise BadInput(error.format_message()) from None


def answer_to(
    model: str,
    environment: dict[str, str],
    trainer: str | None = None,
    config: Path | None = None,
    gpu: str | None = None,
    gpu_memory: float | None = None,
    **sizes: int | None,
) -> "Answer":
    """In an isolated process. `environment` is the one from before, which shows this machine's GPU."""
    chosen = None if trainer is None else trainers.named(trainer)
    from patchkit.cli.explanation import answer, gpus, question

    card = gpus.chosen(gpu, gpu_memory, environment)
    chosen = chosen or question.trainer_for(config)
    if chosen.kind is None:
        question.check_inputs(model, config)
        return answer.Answer(model, chosen.class_name, card)
    return answer.answer(question.question_of(model, chosen, config, **sizes), card)


@click.command(cls=_Command)
@click.argument("model")
@click.option("--trainer", metavar="NAME", help="Such as sft, dpo or grpo. By default the config's, or else grpo.")
@click.option("--config", type=Path, metavar="FILE", help="A YAML file, as for trl sft --config.")
@click.option("--gpu", metavar="NAME", help="Such as L4, 4090 or A100-40GB. By default this machine's.")
@click.option("--gpu-memory", type=click.FloatRange(min=0, min_open=True), metavar="GIB", help="The GPU's size.")
@click.option("--processes", type=_COUNT, metavar="N", help="How many GPUs train. By default the config's, or else 1.")
@click.option("--prompt-length", type=_COUNT, metavar="TOKENS", help="The data's longest prompt.")
@click.option("--completion-length", type=_COUNT, metavar="TOKENS", help="The data's longest completion.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def explain(model: str, as_json: bool, **options: Any) -> None:
    """Say which savings a job would get on a GPU, why it would miss any, and how much memory it would take.

    MODEL is a Hub name or a folder. Only its config is read, and no GPU is needed.

    \b
    Examples:
      patchkit explain Qwen/Qwen3-1.7B
      patchkit explain ./model --config sft.yaml --gpu L4
      patchkit explain Qwen/Qwen3-4B --trainer dpo --prompt-length 600 --json
    """
    environment = dict(os.environ)
    process.isolate()
    try:
        with process.quiet():
            found = answer_to(model, environment, **options)
    except InputError as error:
        raise BadInput(" ".join(str(error).split())) from None
    from patchkit.cli.explanation.output import text_of

    click.echo(json.dumps(found.as_dict(), indent=2) if as_json else text_of(found))
