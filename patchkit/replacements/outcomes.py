"""A trainer's rows in the report."""

from typing import Any

from patchkit.patcher.report import JOURNAL
from patchkit.replacements.reasons import Reason


def records_of(feature: str, trainer: Any) -> int:
    return JOURNAL.count(feature, type(trainer).__name__)


def record(feature: str, trainer: Any, stage: str, outcome: Reason | str) -> None:
    """`outcome` is why the feature did not run, or else how it did."""
    JOURNAL.record(feature, type(trainer).__name__, stage, outcome)
