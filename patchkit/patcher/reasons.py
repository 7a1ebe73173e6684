"""Why something did not apply: a stable code for programs, and a message and a remedy for people."""

import enum
from dataclasses import dataclass


@dataclass(frozen=True)
class Reason:
    code: str
    text: str
    expected: bool = False  # nothing exact is left to save, so the status is `not-needed` and there is no warning
    remedy: str = ""  # whole sentences


class Expected(str):
    """The message of a reason that is expected."""


class Reasons(enum.Enum):
    """A table of `NAME = message, remedy`, where the name gives the code. Call one with the fields that it names."""

    def __init__(self, message: str, remedy: str = "") -> None:
        self.message, self.remedy = message, remedy

    @property
    def code(self) -> str:
        return self.name.lower().replace("_", "-")

    def __call__(self, **fields: object) -> Reason:
        text, remedy = self.message.format(**fields), self.remedy.format(**fields)
        return Reason(self.code, text, isinstance(self.message, Expected), remedy)
