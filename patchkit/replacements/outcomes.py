"""Why a feature did not run, and its line in the report."""

from typing import Any

from patchkit.patcher.reasons import Reason
from patchkit.patcher.report import JOURNAL


class Decline(Reason):
    def __init__(self, reason: str, expected: bool = False) -> None:
        super().__init__("declined", reason, expected)


def records_of(feature: str, trainer: Any) -> int:
    return JOURNAL.count(feature, type(trainer).__name__)


def record(feature: str, trainer: Any, stage: str, outcome: Reason | str) -> None:
    """`outcome` is why the feature did not run, or else how it did."""
    JOURNAL.record(feature, type(trainer).__name__, stage, outcome)
