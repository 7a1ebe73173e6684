"""A training run that has not happened, as `explain` was told of it."""

from dataclasses import dataclass
from typing import Any, Literal

Wrapper = Literal["none", "ddp", "fsdp1", "fsdp2", "zero0", "zero1", "zero2", "zero3"]


class InputError(Exception):
    """The user's model, file or option is at fault. The message is one line."""


def first_line(error: BaseException) -> str:
    """Of a library's message, which may put a heading before the cause."""
    lines = [line.strip() for line in str(error).strip().splitlines()] or [type(error).__name__]
    return " ".join(lines[: 1 + lines[0].endswith(":")])


@dataclass(frozen=True)
class Job:
    config: Any  # transformers' config of the model, at full size
    trainer: str  # as `check` names it: "SFT", "GRPO", "OnlineDPO", "Trainer"
    args: Any  # the trainer's config, such as an SFTConfig, with the values that it would have on a GPU
    model_args: Any  # TRL's ModelConfig: dtype, attention, LoRA and quantisation
    processes: int = 1
    wrapper: Wrapper = "none"
    # The data's longest, in tokens, where the user gave them. Otherwise only the limits in `args` are known.
    prompt_length: int | None = None
    completion_length: int | None = None
    teacher: Any = None  # transformers' config of a distillation's teacher, where one is named
