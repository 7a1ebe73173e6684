"""`@ *`, which the dataset rules add to the patch language."""

import pytest

from tests.patcher.test_rewriting import decide, function, rule

PATCH = "@ *\n- g($x)\n+ h($x)"


@pytest.mark.parametrize("calls", [1, 3])
def test_it_changes_every_match(calls):
    _, built = decide([rule(PATCH)], a=function("\n".join(f"g({n})" for n in range(calls))))
    assert built["a"].decode() == function("\n".join(f"h({n})" for n in range(calls)))


def test_it_needs_one():
    verdicts, built = decide([rule(PATCH)], a=function("h(a)"))
    assert not built
    assert "at least once" in str(verdicts)
