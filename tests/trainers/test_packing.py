"""Packing on its own: what it shares, and how its work grows."""

import pickle

import numpy as np
import pytest
import torch

from patchkit.engine.model.decoder import Decoder
from patchkit.engine.plan.packing import Packing
from patchkit.engine.plan.passes import Batch, Limits
from patchkit.engine.plan.planner import make_plan
from patchkit.engine.request import IGNORED

DECODER = Decoder(False, False, False, False, True, ())
SHARING = Limits(shares=True), DECODER


@pytest.mark.parametrize("positions", [False, True])
def test_a_token_runs_once_for_all_rows_that_are_alike_up_to_it(positions):
    """Whatever the mask hides and the loss reads, and wherever the rows' positions start."""
    for seed in range(200):
        rng = np.random.default_rng(seed)
        shape = rng.integers(1, 12), rng.integers(1, 7)
        ids, mask = rng.choice([1, 256], shape, p=[0.8, 0.2]), rng.choice([0, 1], shape, p=[0.15, 0.85])
        mask[:, 0] = 1
        targets, idle = rng.choice([IGNORED, 1], shape), rng.random(shape[0]) < 0.3
        places = np.arange(shape[1]) + rng.integers(0, 1 + positions, (shape[0], 1))
        batch = Batch(targets, idle, torch.device("cpu"), ids, mask, places if positions else None)
        needed = [
            (row, tuple(np.stack([ids, mask, places])[:, row, : column + 1].ravel()))
            for row, column in np.ndindex(shape)
            if targets[row, column] != IGNORED or (mask[row, column] and (targets[row, column:] != IGNORED).any())
        ]
        every, live = {prefix for _, prefix in needed}, {prefix for row, prefix in needed if not idle[row]}
        packing = Packing(batch, *SHARING)
        passes = packing.passes()
        assert packing.shared == len(needed) - len(every)
        assert sum(step.tokens for step in passes) == max(len(every), 1)
        assert sum(step.tokens for step in passes if not step.idle) == len(live)


class Counted(np.ndarray):
    """Adds up the elements that numpy's elementwise functions read, from it and from all that is made of it."""

    elements = 0

    def __array_ufunc__(self, function, method, *inputs, **options):
        Counted.elements += sum(np.size(x) for x in inputs)
        options |= {"out": tuple(map(np.asarray, options["out"]))} if "out" in options else {}
        result = getattr(function, method)(*map(np.asarray, inputs), **options)
        return result.view(Counted) if isinstance(result, np.ndarray) else result

    def __array_function__(self, *call):
        result = super().__array_function__(*call)
        return result.view(Counted) if isinstance(result, np.ndarray) else result


@pytest.mark.parametrize("positions", [False, True])
def test_the_work_is_linear_in_the_rows(positions):
    def work(rows):
        ids = np.random.default_rng(0).integers(0, 1000, (rows, 40))
        ids[:, :20] = ids[np.arange(rows) // 4, :20]
        places = np.tile(np.arange(40), (rows, 1)).view(Counted) if positions else None
        ids, mask, Counted.elements = ids.view(Counted), np.ones_like(ids).view(Counted), 0
        Packing(Batch(ids, np.arange(rows) % 3 == 0, torch.device("cpu"), ids, mask, places), *SHARING).passes()
        return Counted.elements

    assert 0 < work(400) <= 10.5 * work(40)


def test_a_plan_is_plain_data():
    """Two rows with one prompt. The second is idle, and so its own token runs apart, attending to the prompt's."""
    ids, targets = (
        np.array([[7, 8, 5, 1], [7, 8, 6, 1]]),
        np.array([[IGNORED, 5, 1, IGNORED], [IGNORED, 6, 1, IGNORED]]),
    )
    limits = Limits(decoder=DECODER, shares=True, idle=torch.tensor([0, 1]))
    plan = make_plan(Batch(targets, np.array([False, True]), torch.device("cpu"), ids), limits)
    live, idle = plan.passes
    assert (live.input_ids.tolist(), live.handed_over.tolist(), live.idle) == ([7, 8, 5], [0, 1], False)
    assert (idle.input_ids.tolist(), idle.position_ids.tolist(), idle.idle) == ([6], [2], True)
    assert (live.destinations.tolist(), idle.destinations.tolist()) == ([1, 2, 5], [6])
    assert plan.outcomes == {"shared-prompt": "by token ids", "skip-zero": "forward only"}
    assert "input_ids=array([7, 8, 5])" in str(plan) and str(pickle.loads(pickle.dumps(plan))) == str(plan)
