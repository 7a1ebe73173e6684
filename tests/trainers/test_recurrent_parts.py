"""The fused recurrent mixers in live models, against the same models' stock code. The idle rows are a second pass."""

import copy

import pytest
import torch

from patchkit.engine.layers.token_mixers.convolution import ShortConvolution
from patchkit.engine.layers.token_mixers.delta_net import DeltaNet
from patchkit.engine.layers.trace import Mismatch
from patchkit.engine.provenance.origins import functions_of
from patchkit.engine.request import IGNORED, next_tokens
from tests.sampler import graphs
from tests.sampler.support import FUSED, PROCESSORS, as_ours, as_stock, assert_same_samples, prompts, ran
from tests.sampler.test_models import ON_GPU, SHORT, assert_same_logits
from tests.support import extended

from . import tiny
from .test_fused_layer import assert_fused, build, details, gradients, patched, stock_code  # noqa: F401 - a fixture
from .test_planner import DEVICE, outcomes, padded, planned

modeling_qwen3_5 = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
pytestmark = pytest.mark.usefixtures("planner")
CONV, DELTA = "convolutional", "qwen3.5"
SMALL = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}  # the interpreter takes each head in turn
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}


def hybrid(name, recurrent=1, **options):
    """Attention comes last."""
    kinds = ["linear_attention" if name == DELTA else "conv"] * recurrent + ["full_attention"]
    model = build(name, layer_types=kinds, num_hidden_layers=len(kinds), **(SMALL if name == DELTA else {}) | options)
    for label, parameter in model.named_parameters():  # a state must outlast a few tokens
        if label.endswith("A_log"):
            parameter.data -= 3
    return model


def batch(left=0):
    """Two prompts. Rows part at each of a convolution's distances, and an idle one leaves its prompt before the end."""
    rows = [[3, 4, 5, 6, 7, 8, 9, 10], [3, 4, 5, 6, 11, 12, 13], [3, 4, 5, 6, 11, 14, 15, 16], [3, 4, 5, 6, 7, 17, 18]]
    rows += [[3, 4, 19, 20, 21], [22, 23, 24]]
    ids = torch.tensor([([0] * left * (len(row) < 4) + row + [0] * 8)[:8] for row in rows], device=DEVICE)
    labels = ids.masked_fill((ids == 0) | (ids.roll(1, 1) == 0), IGNORED)
    idle = torch.tensor([False, False, False, True, True, False])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}, next_tokens(labels), idle


def both_ways(model, left=0):
    """Our scores and gradients, and stock's."""
    inputs, targets, idle = batch(left)
    ours = planned(model, inputs, targets, idle)
    found = ours, gradients(model, ours, idle)
    with stock_code():
        theirs = padded(model, inputs, targets)
        return found, (theirs, gradients(model, theirs, idle))


def assert_like_stock(model, left=0):
    (ours, mine), (theirs, expected) = both_ways(model, left)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    floor = 1e-6 * torch.nn.utils.get_total_norm(expected)
    assert floor > 0
    assert all((a - b).norm() <= 1e-4 * b.norm() + floor for a, b in zip(mine, expected, strict=True))


@pytest.mark.parametrize(
    "options",
    [
        {"name": CONV},
        {"name": "biased-convolutional", "checkpointing": False, "conv_L_cache": 4},
        {"name": DELTA},
        extended(
            {
                "name": DELTA,
                "checkpointing": False,
                "lora": {"target_modules": ["in_proj_qkv", "in_proj_a", "out_proj"]},
            }
        ),
        extended({"name": CONV, "lora": {"target_modules": "all-linear"}}),
        extended({"name": DELTA, "lora": {"target_modules": "all-linear", "use_dora": True}}),
        extended({"name": DELTA, "checkpointing": False, "linear_num_key_heads": 2, "linear_key_head_dim": 24}),
    ],
    ids=str,
)
def test_the_fused_layer(options, journal):
    assert_like_stock(hybrid(**options), left=2 * (options["name"] != "biased-convolutional"))
    assert_fused(journal)
    assert outcomes(journal, "shared-prompt") == outcomes(journal, "skip-zero") == {("ran", "")}


@pytest.mark.parametrize(
    ("name", "trained"),
    [("biased-convolutional", "conv.conv.bias"), extended(DELTA, "dt_bias"), extended(DELTA, "linear_attn.norm")],
)
def test_only_some_parameters_are_trained(name, trained, journal):
    model = hybrid(name, checkpointing=False)
    for label, parameter in model.named_parameters():
        parameter.requires_grad_(trained in label)
    assert_like_stock(model)
    assert_fused(journal)


@pytest.mark.parametrize("name", [CONV, extended(DELTA)])
@pytest.mark.parametrize(
    ("stored", "autocast"),
    [(torch.float32, torch.bfloat16), extended(torch.bfloat16, None), extended(torch.float32, torch.float16)],
    ids=str,
)
def test_half_precision_is_as_close_as_stocks(name, stored, autocast, journal):
    def flat(scores_and_gradients):
        return torch.cat([each.flatten().float() for each in scores_and_gradients[1]])

    model = hybrid(name, recurrent=2).to(stored)
    exact = flat(both_ways(copy.deepcopy(model).float())[1])
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        ours, theirs = map(flat, both_ways(model))
    assert 0 < (ours - exact).norm() <= 1.5 * (theirs - exact).norm()
    assert_fused(journal)


@pytest.mark.gpu
@pytest.mark.parametrize("values", [16, 32])
def test_heads_of_the_real_size(values, journal):
    sizes = {"linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = hybrid(DELTA, linear_num_value_heads=values, initializer_range=0.05, **sizes)
    assert_like_stock(model)
    assert_same_logits(model.eval(), (2, 1), **SHORT)
    assert ran(journal) == {FUSED, PROCESSORS}


@pytest.mark.parametrize("name", [CONV, DELTA])
def test_sampling(name, journal):
    model = hybrid(name, checkpointing=False, lora={"target_modules": ["in_proj", "in_proj_z", "in_proj_b"]})
    assert_same_logits(model, (2, 1), **SHORT)
    assert ran(journal) == {FUSED, PROCESSORS}


@pytest.mark.extended
@pytest.mark.parametrize("name", [CONV, DELTA])
def test_sampling_by_a_graph_while_rows_end(name, monkeypatch, journal):
    counts = [1] if ON_GPU else graphs.emulate(monkeypatch)
    sizes, steps = ((40, 30), 40) if ON_GPU else ((2, 2), 7)
    ids = assert_same_samples(hybrid(name, checkpointing=False), prompts(sizes), max_new_tokens=steps)
    assert sum(counts) and "fused layer, as a CUDA graph" in ran(journal) and (ids[:, -1] == tiny.PAD).any()


@pytest.mark.extended
@pytest.mark.parametrize("name", [CONV, DELTA])
def test_sampling_under_autocast(name, journal):
    model, asked = hybrid(name, checkpointing=False), prompts((2,)) | SHORT
    asked |= {"return_dict_in_generate": True, "output_logits": True}
    asked["suppress_tokens"] = [token for token in range(tiny.VOCABULARY) if token != 9]
    exact = torch.stack(as_stock(model, **asked)[0].logits)
    with torch.autocast(DEVICE, torch.bfloat16):
        ours, theirs = (torch.stack(run(model, **asked)[0].logits) - exact for run in (as_ours, as_stock))
    assert 0 < ours.norm() <= 1.5 * theirs.norm() and FUSED in ran(journal)


@pytest.mark.parametrize(
    ("name", "model_type", "changes"),
    [
        (CONV, "lfm2_moe", {"num_dense_layers": 0}),
        extended(DELTA, "qwen3_5_moe_text", {"shared_expert_intermediate_size": 16}),
    ],
)
def test_beside_experts(name, model_type, changes, monkeypatch, journal):
    monkeypatch.setitem(tiny.MODELS, name, (model_type, tiny.MODELS[name][1] | EXPERTS | changes))
    model = hybrid(name)
    assert_like_stock(model)
    assert "fused layer" in details(journal)
    assert_same_logits(model.eval(), (2, 1), **SHORT)
    assert FUSED in ran(journal)


@pytest.mark.extended
def test_interleaved_projections(monkeypatch, journal):
    changes = {"mlp_only_layers": [0, 1], "rope_parameters": None}
    monkeypatch.setitem(tiny.MODELS, DELTA, ("qwen3_next", tiny.MODELS[DELTA][1] | changes))
    model = hybrid(DELTA, linear_num_key_heads=2, linear_num_value_heads=4)
    assert_like_stock(model)
    assert_fused(journal)
    assert_same_logits(model.eval(), (2, 1), **SHORT)
    assert ran(journal) == {FUSED, PROCESSORS}


@pytest.mark.extended
def test_a_convolution_between_two_norms(monkeypatch, journal):
    pytest.importorskip("transformers.models.lfm3")
    monkeypatch.setitem(tiny.MODELS, CONV, ("lfm3", tiny.MODELS[CONV][1] | {"use_sandwich_norm": True}))
    assert_like_stock(hybrid(CONV))
    assert "fused layer" in details(journal) and "fused short convolution" not in details(journal)


def mixer_of(name):
    layer = hybrid(name).model.layers[0]
    return (DeltaNet, layer.linear_attn) if name == DELTA else (ShortConvolution, layer.conv)


def wrapped(monkeypatch, name, change):
    """The function of that name gets changed arguments."""
    stock = next(each for each in functions_of(getattr(modeling_qwen3_5, name)) if each.__code__.co_name == name)
    monkeypatch.setattr(modeling_qwen3_5, name, lambda *args, **given: stock(*args, **given | change(given)))


RULE = "torch_chunk_gated_delta_rule"
LOOK_ALIKES = {
    "a doubled beta": lambda _, patch: wrapped(patch, RULE, lambda given: {"beta": 2 * given["beta"]}),
    "a bounded decay": lambda _, patch: wrapped(patch, RULE, lambda given: {"g": given["g"].clamp(min=-1)}),
    "another epsilon": lambda _, patch: wrapped(patch, "l2norm", lambda _: {"eps": 1e-8}),
    "a sigmoid for a gate": lambda module, _: setattr(module.norm, "activation", "sigmoid"),
    "another activation": lambda module, _: setattr(module, "activation", "gelu"),
    "a parameter more": lambda module, _: module.norm.register_parameter("bias", copy.copy(module.norm.weight)),
    "mixed channels": lambda module, _: setattr(module.conv1d, "groups", 1),
}


@pytest.mark.parametrize("change", LOOK_ALIKES)
def test_a_look_alike_is_declined(change, monkeypatch):
    kind, module = mixer_of(DELTA)
    assert kind.recognise(module, None)
    LOOK_ALIKES[change](module, monkeypatch)
    with pytest.raises(Mismatch, match=r"kernels do not|has others|mixes channels"):
        kind.recognise(module, None)


@pytest.mark.extended
def test_a_look_alike_runs_itself(journal):
    model = hybrid(DELTA)
    model.model.layers[0].linear_attn.norm.activation = "sigmoid"
    assert_like_stock(model)
    assert "unfused-form" in details(journal) and "fused gated delta rule" not in details(journal)


@pytest.mark.parametrize("name", [CONV, DELTA])
def test_recognition_leaves_no_mark_and_minds_no_setting(name):
    kind, module = mixer_of(name)
    state, before = torch.get_rng_state(), copy.deepcopy(module.half().state_dict())
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
            assert kind.recognise(module, None)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert {DeltaNet, ShortConvolution}.difference([kind]).pop().recognise(module, None) is None
