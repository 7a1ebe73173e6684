"""The parts of a run that need no process of their own."""

import copy
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from patchkit.cli.verification import models
from patchkit.cli.verification.digests import BUCKETS, checksum, digest, sampled_rows, sketch
from patchkit.cli.verification.meter import Meter
from patchkit.cli.verification.tape import Tape

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("where", [np.s_[:], np.s_[:, 5], np.s_[7], np.s_[3, 4]], ids=["all", "column", "row", "one"])
def test_sketches_are_as_far_apart_as_their_gradients(where):
    torch.manual_seed(0)
    gradient = torch.randn(1024, 512, device=DEVICE)
    other = gradient.clone()
    other[where] += 1e-2
    first, second = sketch(gradient, seed=1), sketch(other, seed=1)
    assert first.shape == (BUCKETS,)
    assert np.linalg.norm(first) == pytest.approx(gradient.norm().item(), rel=0.02)
    assert np.linalg.norm(first - second) == pytest.approx((gradient - other).norm().item(), rel=0.02)


def test_a_digest_sees_tokens_and_text_but_not_rounding():
    batch = {"ids": torch.tensor([[1, 2]]), "text": ["a", "b"], "logprobs": torch.zeros(2)}
    assert digest(batch) == digest(batch | {"logprobs": torch.full([2], 1e-7)})
    changes = {"ids": torch.tensor([[2, 1]])}, {"ids": torch.tensor([[1], [2]])}, {"text": ["ab", ""]}
    assert all(digest(batch | change) != digest(batch) for change in changes)


def test_a_row_is_known_whatever_its_padding():
    def rows(prompt, completion):
        ids = {"prompt": torch.tensor([prompt]), "completion": torch.tensor([completion])}
        return sampled_rows({f"{k}_ids": v for k, v in ids.items()} | {f"{k}_mask": v != 0 for k, v in ids.items()})

    assert rows([0, 5], [6, 7, 0]) == rows([5], [6, 7]) != rows([5, 6], [7])


def test_a_widened_model_keeps_the_same_weights():
    half = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Linear(4, 8)).to(DEVICE, torch.bfloat16)
    torch.nn.init.zeros_(half[1].weight)
    wide, before = copy.deepcopy(half), half[0].weight.clone()
    models.widen(wide)
    for model in half, wide:
        assert models.fill_zero_matrices(model.parameters())
        models.nudge(model.parameters(), step=1)
    assert wide[0].weight.dtype == torch.float32 and half[1].weight.all()
    assert all(torch.equal(a.float(), b) for a, b in zip(half.parameters(), wide.parameters(), strict=True))
    assert checksum(half.parameters()) == checksum(wide.parameters())
    assert not torch.equal(half[0].weight, before) and torch.allclose(half[0].weight, before, rtol=0.06, atol=0)


def test_a_held_back_step_builds_the_optimizers_state_and_moves_nothing():
    layer = torch.nn.Linear(4, 1)
    optimizer, before = torch.optim.AdamW(layer.parameters(), lr=0.1), checksum(layer.parameters())
    layer(torch.ones(4)).backward()
    with models.held_back(optimizer):
        optimizer.step()
    assert checksum(layer.parameters()) == before and optimizer.state and optimizer.param_groups[0]["lr"] == 0.1


def test_the_tape_replays_a_trainers_engine_and_the_random_state(tmp_path):
    def diverge(call):
        raise LookupError(call)

    def engine(recording):
        sampler = SimpleNamespace(generate=lambda prompts: [*prompts, torch.rand(1).item(), random.random()])
        Tape(tmp_path / "tape", recording, Meter(), diverge).attach(SimpleNamespace(vllm_generation=sampler))
        return sampler

    recorded, replayed = ((engine(mode).generate([1]), torch.rand(1), random.random()) for mode in (True, False))
    assert recorded == replayed
    with pytest.raises(LookupError, match=r"vllm_generation\.generate"):
        engine(recording=False).generate([2])
