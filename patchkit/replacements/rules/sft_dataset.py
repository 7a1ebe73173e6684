"""SFT's dataset preparation. TRL's method stays whole: only the object on which it calls `map` and `filter` changes.

The new object gives the same result for any function, so these rules need to know nothing of the passes.
"""

from patchkit.patcher.registry import Rule
from patchkit.replacements.rules import SFT

_PREPARE = """
def f(self, rows, tokenizer):
    rows = rows.METHOD(first, fn_kwargs={"tokenizer": tokenizer})
    if self.packing:
        return pack(rows.METHOD(lambda row: second(row), desc="second"))
    return rows
"""


def _rule(method: str, when: str | None = None) -> Rule:
    case = _PREPARE.replace("METHOD", method)
    return Rule(
        name=f"sft-dataset-{method}",
        feature="dataset",
        module=SFT,
        function="SFTTrainer._prepare_dataset",
        uses=("sft_prepare_dataset",),
        when=when,
        patch=f"""
            @ *
            - $dataset.{method}
            + sft_prepare_dataset(self, $dataset).{method}
        """,
        matches=(case, case.replace(f"rows.{method}(first", "prepare(rows, first")),
        near_misses=(
            case.replace(f"rows.{method}(", f"{method}(rows, "),
            case.replace("rows = rows.", f"rows = rows.{method}(zeroth)."),
            case.replace("self", "trainer"),
        ),
    )


RULES = (_rule("map"), _rule("filter", when="$_.filter"))
