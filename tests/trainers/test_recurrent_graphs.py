"""Recurrent layers that replay one CUDA graph, against the same layers launched one by one."""

import pytest

from tests.support import extended

from .test_fused_layer import details, patched  # noqa: F401 - a fixture
from .test_graphs import GRAPHED, assert_like_eager, replays  # noqa: F401 - a fixture
from .test_recurrent_parts import CONV, DELTA, batch, hybrid

pytestmark = pytest.mark.usefixtures("planner")


@pytest.mark.parametrize(
    ("name", "checkpointing"), [(CONV, False), extended(DELTA, True), extended(CONV, True), extended(DELTA, False)]
)
def test_a_replay_gives_the_same_results(name, checkpointing, replays, monkeypatch, journal):  # noqa: F811
    assert_like_eager(hybrid(name, recurrent=2, checkpointing=checkpointing), monkeypatch, batch())
    assert GRAPHED in details(journal) and len(replays) == (1 + 2 + 2 if checkpointing else 1 + 1 + 1)
