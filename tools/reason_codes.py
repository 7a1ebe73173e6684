"""Write docs/reference/reasons.md from the tables of reasons."""

import re
from pathlib import Path

from patchkit.engine.reasons import Why
from patchkit.kernels.reasons import KernelWhy
from patchkit.patcher.reasons import Expected, Reasons
from patchkit.patcher.rule_reasons import RuleWhy
from patchkit.replacements.reasons import DatasetWhy, TrainerWhy

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "reasons.md"
TABLES: dict[str, type[Reasons]] = {
    "Models and batches": Why,
    "Trainers and losses": TrainerWhy,
    "Datasets": DatasetWhy,
    "Kernels": KernelWhy,
    "Rules": RuleWhy,
}
OPENING = """\
# Reason codes

A row of the [report](api.md#report) that has a `reason` also has one of these as its `code`. Warnings and the start
line show it in brackets. Match on the code: it is stable, and the message and remedy may be reworded. A code marked ✓
is `not-needed`, and gives no warning. So do `module-absent`, `rule-no-function` and `module-changed`, where the rule
allows for them. Training is correct without any remedy, and some, such as dropping a term of the loss, change it.
[When something is declined](../guide/declined.md) has more. `tools/reason_codes.py` writes this page.
"""


def page() -> str:
    lines = [OPENING.rstrip()]
    for title, table in TABLES.items():
        lines += "", f"## {title}", "", "| Code | | Message | Remedy |", "|---|---|---|---|"
        for why in table:
            message = re.sub(r"`?\{(\w+)[^}]*\}`?", r"*\1*", why.message)
            lines.append(f"| `{why.code}` | {'✓' * isinstance(why.message, Expected)} | {message} | {why.remedy} |")
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
