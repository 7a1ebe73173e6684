from patchkit.patcher.report import PathOutcome, Report


def test_token_counts_print_in_one_order_whichever_was_counted_first():
    path = PathOutcome("head", "SFTTrainer", "training", "ran", "torch", "", 1)
    report = Report((), (path,), {"projected": 1498, "stock": 7792, "run": 1412, "backward": 0})
    assert repr(report).splitlines()[-1] == "tokens: 7,792 stock, 1,412 run, 0 backward, 1,498 projected"
