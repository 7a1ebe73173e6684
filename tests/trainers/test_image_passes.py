"""Batches with images through the engine, against each model's own padded forward."""

import contextlib
import random

import numpy as np
import pytest
import torch
import transformers
from transformers.modeling_layers import GradientCheckpointingLayer

import patchkit
from patchkit.engine.images import pixels
from patchkit.engine.images.batch import _axes, _sizes
from patchkit.engine.model.decoder import decoder_of
from patchkit.engine.model.describe import describe
from patchkit.engine.request import IGNORED, next_tokens
from patchkit.engine.run.steps import IMAGES
from patchkit.replacements.groups.images import image_keys, stay_in_place, with_distinct_images
from tests.support import extended

from . import tiny, vision
from .image_batches import FAMILIES, OTHER, SMALL, TALL, WIDE, batch
from .test_planner import DEVICE, padded, planned

pytestmark = pytest.mark.usefixtures("planner")
PROMPTS = [[5, WIDE, 6], [5, WIDE, 6], [5, OTHER, 6], [5, TALL, 6], [5, WIDE, 7], [8, 9], [SMALL, WIDE, 6]]
COMPLETIONS = [[11, 12], [11, 13, 14], [11, 12], [11, 12], [11], [12, 13], [14]]


def model_for(family, **changes):
    model = vision.model(family, **changes).to(DEVICE).train()
    model.gradient_checkpointing_enable()
    return model


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def assert_as_stock(model, inputs, targets, idle=None):
    weights = torch.randn(targets.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    weights = weights if idle is None else weights * ~idle[:, None].to(DEVICE)
    found = []
    for scores in (lambda: planned(model, inputs, targets, idle)), (lambda: padded(model, inputs, targets)):
        model.zero_grad()
        ((logprobs := scores()) * weights).sum().backward()
        found.append((logprobs, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}))
    (ours, our_gradients), (theirs, their_gradients) = found
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    assert our_gradients.keys() == their_gradients.keys()
    whole = torch.stack([each.norm() for each in their_gradients.values()]).norm()
    for name, theirs in their_gradients.items():
        assert (our_gradients[name] - theirs).norm() <= 1e-4 * theirs.norm() + 1e-6 * whole, name


def packing(journal):
    return {path.backend or path.code for path in journal.paths() if path.feature == "packing"}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_distinct_image_is_encoded_once(family, journal):
    inputs, targets = batch(family, PROMPTS, COMPLETIONS)
    assert_as_stock(model_for(family), inputs, targets, torch.tensor([0, 1, 0, 0, 1, 0, 1]).bool())
    assert IMAGES in packing(journal)
    assert (journal.tokens["images"], journal.tokens["encoded"]) == (7, 4)
    assert journal.tokens["backward"] < journal.tokens["run"] < inputs["attention_mask"].sum() - 2 * 6


@pytest.mark.parametrize("family", ["qwen3-vl", "gemma3"])
@pytest.mark.parametrize("idle", [[True, False], [True, True]], ids=["its-row", "all"])
def test_a_tower_that_only_idle_rows_reach_gets_zeros(family, idle, journal):
    assert_as_stock(model_for(family), *batch(family, [[5, WIDE, 6], [8]], COMPLETIONS[:2]), torch.tensor(idle))
    assert IMAGES in packing(journal)


@pytest.mark.parametrize("seed", [0, *map(extended, range(1, 8))])
@pytest.mark.parametrize("family", FAMILIES)
def test_awkward_batches(family, seed, journal):
    """Targets may lie anywhere: before an image, or inside one."""
    rng, parts = random.Random(seed), [5, 6, WIDE, TALL, OTHER, SMALL]
    prompts = [[5, rng.choice(parts[2:]), *rng.choices(parts, k=rng.randint(0, 2))] for _ in range(3)]
    inputs, _ = batch(family, rng.choices(prompts, k=5), [rng.choices([5, 6], k=rng.randint(1, 3)) for _ in range(5)])
    ids, mask = inputs["input_ids"], inputs["attention_mask"] != 0
    chosen = torch.tensor([[rng.random() < 0.2 for _ in row] for row in ids], device=DEVICE)
    targets = next_tokens(ids.masked_fill(~(chosen & mask), IGNORED)).masked_fill(~mask, IGNORED)
    assert_as_stock(model_for(family), inputs, targets, torch.tensor([rng.random() < 0.3 for _ in ids]))
    assert IMAGES in packing(journal)


def test_a_shared_prefix_does_not_end_inside_a_block(journal):
    """Here two images form one block, and only the second differs."""
    inputs, targets = batch("gemma3", [[5, WIDE, SMALL, 6], [5, WIDE, OTHER, 6]], COMPLETIONS[:2])
    inputs["token_type_ids"][:, 2:22] = 1
    assert_as_stock(model_for("gemma3"), inputs, targets)
    assert journal.tokens["run"] == inputs["attention_mask"].sum() - 2 - 2  # the last tokens, and the first two


def graph_size(scores):
    nodes = [scores.grad_fn]
    for node in nodes:
        nodes += {parent for parent, _ in node.next_functions if parent is not None and parent not in nodes}
    return len(nodes)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("family", "tower"), [("qwen2.5-vl", "visual"), ("llava", "vision_tower")])
def test_a_tower_has_a_backward_pass_only_while_it_trains(family, tower, reentrant, monkeypatch):
    model, given = model_for(family).requires_grad_(False), batch(family, PROMPTS[:2], COMPLETIONS[:2])
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.lm_head.requires_grad_(True)
    tower = getattr(model.model, tower)
    projector = getattr(tower, "merger", None) or model.model.multi_modal_projector
    first_block = next(each for each in tower.modules() if isinstance(each, GradientCheckpointingLayer))
    is_spared = []
    for part in model.lm_head, projector, first_block:
        part.requires_grad_(True)
        assert_as_stock(model, *given)
        spared = graph_size(planned(model, *given))
        with monkeypatch.context() as patch:
            patch.setattr("patchkit.engine.images.features.sparing_frozen_parts", contextlib.nullcontext)
            is_spared.append(spared < graph_size(planned(model, *given)))
    assert is_spared[:2] == [True, family == "llava" or not reentrant]


def test_tokens_that_are_not_in_proportion_to_the_patches():
    """As where each line of an image ends in a token of its own."""
    inputs, _ = batch("qwen3-vl", [[WIDE, TALL]])
    marks = np.array([[0, *[1] * 12, 0, *[1] * 14, 0]], bool)
    assert list(_sizes(pixels.split(inputs), marks)) == [12, 14]
    assert _sizes(pixels.split(batch("llava", [[WIDE, TALL]])[0]), marks) is None


def rows_with_images(family, prompts, completions):
    """As GRPO holds them."""
    rows = [batch(family, [prompt + completion])[0] for prompt, completion in zip(prompts, completions, strict=True)]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    ids, mask, types = (torch.cat(columns.pop(name)) for name in ("input_ids", "attention_mask", "mm_token_type_ids"))
    halves = {"prompt_ids": ids[:, :9], "completion_ids": ids[:, 9:], "mm_token_type_ids": types}
    return columns | halves | {"prompt_mask": mask[:, :9], "completion_mask": mask[:, 9:]}


def test_rows_with_images_move_unless_their_positions_would_change(monkeypatch):
    """Here a tool has put a second image into each completion."""
    rows, model = rows_with_images("qwen3-vl", [[5, WIDE]] * 2, [[6, OTHER, 7]] * 2), describe(model_for("qwen3-vl"))
    assert stay_in_place(None, model, decoder_of(model), rows) is None
    monkeypatch.setattr("patchkit.engine.images.batch._axes", lambda *given: _axes(*given) + np.arange(2)[:, None])
    assert stay_in_place(None, model, decoder_of(model), rows).code == "image-positions"


def test_regrouping_keeps_one_copy_of_each_image():
    rows = rows_with_images("qwen3-vl", [[5, WIDE], [5, OTHER], [5, WIDE]], [[6]] * 3)
    kept = with_distinct_images(rows, image_keys(rows))["pixel_values"]
    assert all(map(torch.equal, kept, rows["pixel_values"]))
    assert len({each.data_ptr() for each in kept} - {each.data_ptr() for each in rows["pixel_values"]}) == 2


def test_images_that_differ_in_one_value_are_told_apart():
    first = torch.zeros(5000, 3)
    second = first.clone()
    second[0, 1] = 1e-9
    items = [[first], [second], [first.clone()], [first.view(3, 5000)], [second.clone()], [first[:0]]]
    assert np.array_equal(pixels.firsts(items), [0, 1, 0, 3, 1, 5])


@pytest.mark.parametrize("family", ["qwen3-vl", "llava"])
def test_too_few_placeholders_are_an_error(family):
    model, (inputs, targets) = model_for(family), batch(family, [[5, WIDE, 6]], [[7]])
    planned(model, inputs, targets)
    inputs["input_ids"][0, 3] = 5
    with pytest.raises(ValueError, match=r"placeholder|do not match"):
        planned(model, inputs, targets)


def test_batch_normalisation_keeps_every_image(journal):
    model = model_for("llava")
    model.model.multi_modal_projector.act = torch.nn.BatchNorm1d(9).to(DEVICE)
    with pytest.warns(patchkit.PatchkitWarning, match="BatchNorm1d"):
        assert_as_stock(model, *batch("llava", PROMPTS, COMPLETIONS))
    assert IMAGES not in packing(journal)


def test_pixels_that_want_a_gradient_get_it(journal):
    model, (inputs, targets) = model_for("llava"), batch("llava", PROMPTS, COMPLETIONS)
    values = inputs["pixel_values"].requires_grad_()
    with pytest.warns(patchkit.PatchkitWarning, match="image-layout"):
        ours = planned(model, inputs, targets)
    found = (torch.autograd.grad(each.sum(), values) for each in (ours, padded(model, inputs, targets)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_a_hook_on_the_tower_sees_every_image(journal):
    model, seen = model_for("llava"), []
    model.model.multi_modal_projector.register_forward_hook(lambda _m, _a, out: seen.append(len(out)))
    with pytest.warns(patchkit.PatchkitWarning, match="foreign-layers"):
        assert_as_stock(model, *batch("llava", PROMPTS, COMPLETIONS))
    assert seen == [7, 7]


def test_a_model_whose_text_attends_both_ways_stays_padded(journal):
    text = tiny._COMMON | {"model_type": "gemma", "head_dim": 16, "vocab_size": vision.VOCABULARY}
    tower = vision.FAMILIES["gemma3"][2] | {"patch_size": 4}
    config = transformers.PaliGemmaConfig(
        text_config=text, vision_config=tower, image_token_index=vision.IMAGE, projection_dim=text["hidden_size"]
    )
    model = transformers.PaliGemmaForConditionalGeneration(config).to(DEVICE).eval()
    inputs, targets = batch("llava", [[WIDE, 5, 6]] * 2, COMPLETIONS[:2])
    inputs["token_type_ids"] = (torch.arange(14, device=DEVICE) > 10) * inputs["attention_mask"]
    with pytest.warns(patchkit.PatchkitWarning, match="without packing"):
        assert_as_stock(model, inputs, targets)
    assert IMAGES not in packing(journal)
