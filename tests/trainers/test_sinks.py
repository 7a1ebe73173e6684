"""Models whose attention has sinks, against stock's code."""

import functools

import pytest
import torch
import transformers

import patchkit
from patchkit.engine.model import decoder
from patchkit.kernels.attention import tiled
from tests.support import extended

from . import test_states
from .test_allow_lists import as_its_own
from .test_attention_variants import assert_same_gradients, build, completions, hook, in_half_precision
from .test_fused_layer import (  # noqa: F401 - a fixture
    ATTENTION,
    assert_fused,
    assert_like_stock,
    details,
    gradients,
    half_errors,
    patched,
    stock_code,
)
from .test_planner import DEVICE, outcomes, padded, planned

pytestmark = pytest.mark.usefixtures("planner")
ON_ATTENTION = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
REAL_HEADS = {"head_dim": 64, "num_attention_heads": 64, "num_key_value_heads": 8, "sliding_window": 128}


@pytest.mark.parametrize("options", [{}, extended({"checkpointing": False}), extended({"lora": ON_ATTENTION})], ids=str)
def test_with_a_shared_prompt_and_an_idle_row(options, journal):
    assert_same_gradients(build("sinks", **options), *completions())
    assert_fused(journal)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["sinks", "dense-sinks"])
def test_other_batches(name, journal):
    assert_like_stock(build(name))
    assert_fused(journal)


@pytest.mark.extended
def test_in_a_layer_that_is_fused_in_part(journal):
    model = build("sinks")
    for layer in model.model.layers:
        hook(layer.input_layernorm)
    assert_same_gradients(model, *completions())
    assert ATTENTION in details(journal)


def test_through_the_models_own_attention(journal):
    model = build("sinks")
    for layer in model.model.layers:
        layer.self_attn.forward = patchkit.tokenwise(functools.partial(type(layer.self_attn).forward, layer.self_attn))
    assert_same_gradients(model, *completions())
    assert outcomes(journal, "packing") == {("ran", "")} and not {ATTENTION, "fused layer"} & details(journal)


@pytest.mark.extended
def test_a_pass_that_also_runs_its_padding(journal):
    model, inputs, found = build("sinks", sliding_window=8), test_states.batch("right"), []
    del inputs["labels"]
    for context in test_states.packing(model), stock_code():
        with context:
            states = model.model(**inputs).last_hidden_state
            found.append((states, torch.autograd.grad(states.sin().mean(), list(model.model.parameters()))))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
    assert_fused(journal)


@pytest.mark.parametrize(
    "changes", [extended({"head_dim": 16}), pytest.param(REAL_HEADS, marks=pytest.mark.gpu)], ids=str
)
def test_under_autocast_the_error_is_no_more_than_stocks(changes, journal, monkeypatch):
    """Every token takes every expert, so that no near-tie of the router's counts."""
    half = torch.float16 if DEVICE == "cpu" else torch.bfloat16  # the interpreter's attention takes only the first
    if DEVICE == "cpu":
        monkeypatch.setattr(tiled, "_is_tuned_for", lambda _: True)
    model = build("sinks", num_local_experts=2, initializer_range=0.1, **changes).bfloat16().float()
    inputs, targets, idle = completions()
    with stock_code():
        truth = gradients(model, padded(model, inputs, targets), idle)
    model = in_half_precision(model, half)
    errors = half_errors(model, inputs, targets, idle, half, truth)
    assert errors[0] <= 1.5 * errors[1]
    assert "Triton attention" in test_states.said(journal, "packing")
    assert_fused(journal)


def test_which_back_ends_may_apply_them(monkeypatch):
    names, gpu = ["eager", "flex_attention", "sdpa", "kernels-community/vllm-flash-attn3"], torch.device("cuda")
    assert [name for name in names if decoder._may_apply_sinks(name, gpu)] == names[:2]
    assert [name for name in names if decoder._may_apply_sinks(name, torch.device("cpu"))] == names[:1]
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "flex_attention", lambda *_, s_aux: None)
    assert not decoder._may_apply_sinks("flex_attention", gpu)


def respelt(monkeypatch, source):
    module = transformers.models.gpt_oss.modeling_gpt_oss
    function = as_its_own(module, source)
    monkeypatch.setattr(module, function.__name__, function)


def test_eager_attention_that_drops_them_stays_padded(monkeypatch):
    """Though the model's own sinks are too faint to show it."""
    model = build("sinks", False)
    for layer in model.model.layers:
        layer.self_attn.sinks.data -= 9
    source = "def eager_attention_forward(*args, **options): return ALL_ATTENTION_FUNCTIONS['sdpa'](*args, **options)"
    respelt(monkeypatch, source)
    with pytest.warns(patchkit.PatchkitWarning, match="not-softmax]"):
        assert_same_gradients(model, *completions())


@pytest.mark.parametrize(
    "halves",
    [
        "a * cos + b * sin, b * cos - a * sin",
        "b * cos - a * sin, a * cos + b * sin",
        "a * sin - b * cos, b * sin + a * cos",
        "a * cos - b * sin, a * cos + b * sin",
    ],
)
def test_another_mix_of_a_heads_halves_is_not_taken_for_rope(halves, journal, monkeypatch):
    """With its halves swapped, a head is rotated still, but is no longer its projection's output."""
    model, (inputs, targets, _) = build("sinks", False, layer_types=["full_attention"]), completions()
    source = f"def _apply_rotary_emb(x, cos, sin):\n    a, b = x.chunk(2, -1)\n    return torch.cat(({halves}), dim=-1)"
    respelt(monkeypatch, source)
    with torch.no_grad():
        ours = planned(model, inputs, targets)
        with stock_code():
            torch.testing.assert_close(ours, padded(model, inputs, targets), rtol=1e-4, atol=1e-4)
    assert outcomes(journal, "packing") == {("ran", "")} and not {ATTENTION, "fused layer"} & details(journal)
