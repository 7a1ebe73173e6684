"""Why a feature did not run, and its line in the report."""

from dataclasses import dataclass
from typing import Any

from patchkit.replacements import JOURNAL


@dataclass(frozen=True)
class Decline:
    """Why stock runs. An `expected` one, where nothing exact is left to save, is `not-needed` and gives no warning."""

    reason: str
    expected: bool = False


LOGITS_WANTED = Decline("the caller asks for the logits", expected=True)


def records_of(feature: str, trainer: Any) -> int:
    return JOURNAL.count(feature, type(trainer).__name__)


def record(feature: str, trainer: Any, stage: str, outcome: Decline | str) -> None:
    """`outcome` is why the feature did not run, or else how it did."""
    name = type(trainer).__name__
    if isinstance(outcome, Decline):
        JOURNAL.record(feature, name, stage, "not-needed" if outcome.expected else "declined", reason=outcome.reason)
    else:
        JOURNAL.record(feature, name, stage, "ran", backend=outcome)
