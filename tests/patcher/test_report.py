import json
import re

import pytest

from patchkit.engine.swaps import Swap
from patchkit.patcher.report import Journal, PathOutcome, Report
from patchkit.patcher.rule_reasons import RuleWhy
from patchkit.replacements.reasons import DatasetWhy
from tests.support import python


def test_token_counts_print_in_one_order_whichever_was_counted_first():
    path = PathOutcome("head", "SFTTrainer", "training", "ran", "torch", "", "", 1)
    report = Report((), (path,), {"projected": 1498, "stock": 7792, "run": 1412, "backward": 0})
    assert repr(report).splitlines()[-1] == "tokens: 7,792 stock, 1,412 run, 0 backward, 1,498 projected"


def test_a_path_shows_its_code():
    journal = Journal()
    journal.record("dataset", "SFTTrainer", "streaming", DatasetWhy.DATASET_STREAM())
    report = Report((), journal.paths(), {})
    assert re.search(r"not-needed +1 +dataset-stream", repr(report))
    assert report.as_dict()["paths"][0]["code"] == "dataset-stream"


def test_each_swap_that_was_made_is_reported_once(toy):
    output = toy("""
        import json
        from patchkit.engine.swaps import Swap
        from patchkit.patcher.report import JOURNAL
        patch_all()
        values()
        assert "swapped" not in repr(report())
        for _ in range(2):
            JOURNAL.swaps.add((Swap.LAYER, "LlamaDecoderLayer.forward"))
            JOURNAL.swaps.add((Swap.HEAD, "Linear.forward"))
        print(json.dumps(report().as_dict()["swaps"]))
        print(report())
    """).stdout
    assert json.loads(output.splitlines()[0]) == [
        {"feature": swap.feature, "target": target, "replaces": swap.replaces, "runs": swap.runs}
        for swap, target in [(Swap.HEAD, "Linear.forward"), (Swap.LAYER, "LlamaDecoderLayer.forward")]
    ]
    assert re.search(r"\nlayers +LlamaDecoderLayer.forward", output)


@pytest.mark.parametrize(
    ("table", "openings"), [(RuleWhy, "rule|source|module"), (DatasetWhy, "dataset|tokenizer|images")]
)
def test_each_code_has_a_message_of_its_own(table, openings):
    assert len(table) == len(table.__members__)  # an enum makes aliases of equal values
    assert all(re.fullmatch(rf"({openings})(-[a-z]+)+", why.code) for why in table)


def test_the_tables_need_no_torch():
    python("import sys, patchkit.replacements.reasons; assert not {'torch', 'datasets'} & set(sys.modules)")
