"""Why something did not apply: a stable code for programs, and one message for people."""

import enum
from dataclasses import dataclass


@dataclass(frozen=True)
class Reason:
    code: str
    text: str
    expected: bool = False  # nothing exact is left to save, so the status is `not-needed` and there is no warning


class Expected(str):
    """The message of a reason that is expected."""


class Reasons(enum.Enum):
    """A table of messages, each under the name that gives its code. Call one with the fields that it names."""

    @property
    def code(self) -> str:
        return self.name.lower().replace("_", "-")

    def __call__(self, **fields: object) -> Reason:
        return Reason(self.code, self.value.format(**fields), isinstance(self.value, Expected))
