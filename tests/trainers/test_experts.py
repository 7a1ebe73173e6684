"""Routed experts in the fused layer, against the same models' stock code."""

import peft
import pytest
import torch
import transformers

from patchkit.engine.layers import work
from patchkit.kernels import graphs
from tests.support import extended

from . import tiny
from .test_fused_layer import assert_fused, assert_like_stock, build, details, patched, stock_code  # noqa: F401
from .test_graphs import GRAPHED, assert_like_eager, batch, replays  # noqa: F401 - a fixture
from .test_planner import DEVICE

pytestmark = pytest.mark.usefixtures("planner")
ALONE = "fused routed experts"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
ON_EXPERTS = {"target_modules": ATTENTION, "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
WHOLE = "qwen3_moe mixtral granitemoe qwen2_moe glm4_moe olmoe qwen3_5_moe_text".split()


@pytest.mark.parametrize("name", ["moe", "glm4_moe", *map(extended, WHOLE[1:4] + WHOLE[5:])])
def test_the_fused_layer(name, journal):
    assert_like_stock(build(name), seeds=[13])
    assert_fused(journal)
