"""Prompts with images."""

import pytest
import torch

from patchkit.engine.run.steps import IMAGES
from tests.support import extended
from tests.trainers import vision
from tests.trainers.image_batches import FAMILIES, OTHER, SMALL, TALL, WIDE, batch
from tests.trainers.test_image_passes import exact_convolutions  # noqa: F401
from tests.trainers.test_planner import DEVICE

from .support import FUSED, assert_same_samples, ran

PROMPTS = [[5, WIDE, 6], [5, OTHER, 6], [5, WIDE, 6], [5, TALL, 6], [5, WIDE, 7], [8, 9], [SMALL, WIDE, 6]]


def sampled(family, **options):
    options.setdefault("suppress_tokens", vision.PLACEHOLDERS)
    return assert_same_samples(vision.model(family).to(DEVICE).eval(), batch(family, PROMPTS)[0], **options)


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family(family, journal):
    sampled(family)
    assert IMAGES in ran(journal)
    assert (journal.tokens["images"], journal.tokens["encoded"]) == (7, 4)


@pytest.mark.parametrize("family", list(map(extended, FAMILIES)))
def test_on_fused_layers(family, journal):
    sampled(family, max_new_tokens=40 if DEVICE == "cuda" else 3)
    assert {IMAGES, FUSED} <= ran(journal)


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize("family", ["qwen3-vl", "gemma3"])
def test_a_later_wave_keeps_its_images_and_positions(family, journal, monkeypatch):
    monkeypatch.setattr("patchkit.engine.sample.loop.MOST_STEPS", 3)
    sampled(family)
    assert journal.tokens["images"] > 7


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize(("steps", "path"), [(100, IMAGES), (2, "sampler-memory")])
def test_a_sampled_placeholder_is_a_token_like_any_other(steps, path, journal, monkeypatch):
    monkeypatch.setattr("patchkit.engine.sample.loop.MOST_STEPS", steps)
    sequences = sampled("qwen3-vl", suppress_tokens=None, sequence_bias=[[[vision.IMAGE], 6.0]], max_new_tokens=4)
    assert (sequences[:, -4:-2] == vision.IMAGE).any()
    assert path in ran(journal)


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize(
    "options", [{"num_return_sequences": 2}, {"num_beams": 2}, {"output_hidden_states": True}], ids=str
)
def test_stocks_loop_gets_stocks_images(options):
    model, (inputs, _) = vision.model("llava").to(DEVICE).eval(), batch("llava", PROMPTS[:3])
    assert torch.is_tensor(assert_same_samples(model, inputs, suppress_tokens=vision.PLACEHOLDERS, **options))
