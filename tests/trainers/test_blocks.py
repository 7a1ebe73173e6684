"""Gemma's two-way attention inside an image, in fused layers and the model's own, against stock's code."""

import pytest
import torch
from transformers import masking_utils

from patchkit.engine import attention
from patchkit.engine.layers import fusion
from patchkit.kernels.attention import tiled
from patchkit.kernels.attention.layout import TwoWay
from tests.sampler.support import assert_same_samples, ran
from tests.support import extended

from . import tiny, vision
from .test_attention_variants import FULL, SLIDING, assert_same_gradients, hook, in_half_precision
from .test_fused_layer import ATTENTION, KERNELS, details, gradients, half_errors, patched, stock_code  # noqa: F401 - a fixture
from .test_graphs import GRAPHED, assert_like_eager, replays  # noqa: F401 - a fixture
from .test_planner import DEVICE, outcomes, padded

pytestmark = pytest.mark.usefixtures("planner")
PICTURE = [vision.START, *[vision.IMAGE] * 9, vision.END]  # longer than the window
SLOW_IN_THE_INTERPRETER = pytest.mark.extended if DEVICE == "cpu" else pytest.mark.gpu


@pytest.fixture
def build(monkeypatch):
    def build(family, **changes):
        model_type, text, *rest = vision.FAMILIES[family]
        monkeypatch.setitem(vision.FAMILIES, family, (model_type, text | changes, *rest))
        model = vision.model(family).to(DEVICE)
        model.gradient_checkpointing_enable()
        return model.train()

    return build


def batch(family):
    """Three rows share an image, and the second has one more. The last two are idle, one with another image."""
    ids = torch.randint(3, tiny.VOCABULARY, (4, 27), generator=(generator := torch.Generator().manual_seed(0)))
    ids[:, :13], ids[1, 15:26] = torch.tensor([5, *PICTURE, 6]), torch.tensor(PICTURE)
    mask, pictures = torch.ones_like(ids), torch.rand(3, 3, 12, 12, generator=generator)[[0, 0, 1, 0, 2]]
    mask[[0, 2, 3], 17:] = 0
    targets = ids.masked_fill((mask == 0) | (ids >= vision.IMAGE), -100).roll(-1, 1)
    targets[:, :12] = targets[:, -1] = -100
    inputs, types = {"input_ids": ids, "attention_mask": mask}, (ids == vision.IMAGE).long()
    if family == "gemma3":
        inputs |= {"token_type_ids": types, "pixel_values": pictures}
    else:
        side = torch.arange(3 if family == "unified" else 6)
        grid = torch.cartesian_prod(side, side).repeat(5, 1, 1)
        pictures = pictures.view(5, len(side) ** 2, -1)
        inputs |= {"mm_token_type_ids": types, "pixel_values": pictures, "image_position_ids": grid}
    idle = torch.tensor([False, False, True, True])
    return {name: each.to(DEVICE) for name, each in inputs.items()}, targets.to(DEVICE), idle


def assert_fused(journal):
    found = {detail.removesuffix(", as a CUDA graph") for detail in details(journal)}
    assert found - KERNELS - {"layer_norm", fusion.SKIPPED} == {"fused layer"}


def test_how_a_mask_joins_its_blocks():
    ids, both, either = torch.zeros(1, 3), masking_utils.and_masks, masking_utils.or_masks
    causal, window = masking_utils.causal_mask_function, masking_utils.sliding_window_overlay(2)
    blocks = masking_utils.blockwise_overlay(ids)

    def read(function):
        mask = attention.Mask(None, attention._terms(function))
        return mask.unknown_terms or (mask.window, mask.two_way, mask.block_ids is ids)

    assert read(both(window, causal)) == (2, TwoWay.NEVER, False)
    assert read(either(causal, blocks)) == (None, TwoWay.WITHIN_WINDOW, True)
    assert read(both(either(causal, blocks), window)) == (2, TwoWay.WITHIN_WINDOW, True)
    assert read(either(both(window, causal), blocks)) == (2, TwoWay.BEYOND_WINDOW, True)
    assert read(either(either(causal, blocks), blocks)) == ["or_masks"]
    assert read(both(causal, blocks)) == read(both(either(window, blocks), causal)) == ["and_masks"]
    assert read(both(either(causal, blocks), causal)) == ["and_masks"]
    assert read(both(either(both(window, causal), blocks), window)) == ["and_masks"]


@pytest.mark.parametrize("family", ["gemma3", extended("gemma4")])
def test_the_fused_layer(family, build, journal):
    """Gemma 4's full layers are causal, and its last two run on the scored tokens, with a whole image among them."""
    assert_same_gradients(build(family), *batch(family))
    assert outcomes(journal, "packing") == outcomes(journal, "shared-prompt") == {("ran", "")}
    assert (fusion.SKIPPED in details(journal)) == (family == "gemma4")
    assert_fused(journal)


@pytest.mark.parametrize(
    ("part", "is_fused"), [("self_attn.k_norm", False), extended("input_layernorm", True)], ids=["own", "fused"]
)
def test_attention_in_a_layer_that_runs_its_own_forward(part, is_fused, build, journal):
    model = build("gemma3")
    for layer in model.model.language_model.layers:
        hook(layer.get_submodule(part))
    assert_same_gradients(model, *batch("gemma3"))
    assert outcomes(journal, "packing") == {("ran", "")}
    assert (ATTENTION in details(journal)) == is_fused and "fused layer" not in details(journal)


@pytest.mark.extended
def test_blocks_that_reach_beyond_the_window(build, journal, monkeypatch):
    """As in Gemma 4's unified models, whose full layers have blocks too."""
    _, text, _, ids = vision.FAMILIES["gemma4"]
    text = {name: each for name, each in text.items() if "per_layer_input" not in name}
    tower = {"patch_size": 2, "pooling_kernel_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 9}
    monkeypatch.setitem(vision.FAMILIES, "unified", ("gemma4_unified", text, tower, ids))
    assert_same_gradients(build("unified", initializer_range=0.05), *batch("unified"))
    assert outcomes(journal, "packing") == {("ran", "")}
    assert_fused(journal)


@pytest.mark.extended
def test_a_model_goes_from_images_to_text_and_back(build, journal):
    model, (inputs, targets, idle) = build("gemma3"), batch("gemma3")
    text = {"input_ids": inputs["input_ids"].clamp(max=tiny.VOCABULARY - 1), "attention_mask": inputs["attention_mask"]}
    for each in text, inputs, text | {"token_type_ids": 0 * inputs["token_type_ids"]}:
        assert_same_gradients(model, each, targets, idle)
    assert_fused(journal)


@pytest.mark.extended
@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_the_sampler_reads_a_prompt_both_ways(family, build, journal):
    inputs = {name: each[:, :13] if each.ndim == 2 else each[[0, 1, 3, 4]] for name, each in batch(family)[0].items()}
    assert_same_samples(build(family).eval(), inputs, max_new_tokens=3, suppress_tokens=vision.PLACEHOLDERS)
    assert "images, each encoded once" in ran(journal)


@SLOW_IN_THE_INTERPRETER
def test_a_replay_gives_the_same_results(build, monkeypatch, journal):
    model = build("gemma3", num_hidden_layers=4, layer_types=[SLIDING, FULL] * 2)
    model.model.vision_tower.requires_grad_(False)  # its keys' bias has a gradient of rounding alone
    assert_like_eager(model if DEVICE == "cpu" else in_half_precision(model), monkeypatch, batch("gemma3"))
    assert GRAPHED in details(journal)


@SLOW_IN_THE_INTERPRETER
def test_in_half_precision_the_error_is_no_more_than_stocks(build, journal, monkeypatch):
    half = torch.float16 if DEVICE == "cpu" else torch.bfloat16  # the interpreter's attention takes only the first
    if DEVICE == "cpu":
        monkeypatch.setattr(tiled, "_is_tuned_for", lambda _: True)
    model, (inputs, targets, idle) = build("gemma3").bfloat16().float(), batch("gemma3")
    with stock_code():
        truth = gradients(model, padded(model, inputs, targets), idle)
    errors = half_errors(model, inputs, targets, idle, half, truth)
    assert errors[0] <= 1.5 * errors[1]
    assert "Triton attention" in {path.backend for path in journal.paths()}
    assert_fused(journal)
