"""Why something did not apply: a stable code for programs, and a message and a remedy for people."""

import enum
from dataclasses import dataclass

NOT_NEEDED = "There is nothing to do."
NO_REMEDY = "No setting changes that."


@dataclass(frozen=True)
class Reason:
    code: str
    text: str
    expected: bool = False  # nothing exact is left to save, so the status is `not-needed` and there is no warning
    remedy: str = ""  # whole sentences
    also_costs: str = ""  # a feature that it rules out, whichever feature meets it first


class Expected(str):
    """The message of a reason that is expected."""


class Reasons(enum.Enum):
    """A table of `NAME = message, remedy[, also_costs]`. The name gives the code. Call one with its fields."""

    def __init__(self, message: str, remedy: str, also_costs: str = "") -> None:
        self.message, self.remedy, self.also_costs = message, remedy, also_costs

    @property
    def code(self) -> str:
        return self.name.lower().replace("_", "-")

    def __call__(self, **fields: object) -> Reason:
        text = self.message.format(**fields)
        return Reason(self.code, text, isinstance(self.message, Expected), self.remedy, self.also_costs)
