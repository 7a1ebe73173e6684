"""Saved, adapted and noisy embeddings and heads, under the fused layers, against the model's own padded forward."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.neftune import activate_neftune

import patchkit
from patchkit.engine.model.rows import random_state
from patchkit.engine.request import IGNORED, Request
from patchkit.replacements.scoring.calls import score
from tests.support import extended

from . import tiny
from .test_fused_layer import assert_fused, assert_like_stock, build, gradients, patched, stock_code  # noqa: F401
from .test_planner import DEVICE, TRAINER, outcomes, padded, planned, random_batch

pytestmark = pytest.mark.usefixtures("planner")
SAVED, ON_HEAD = {"modules_to_save": ["embed_tokens", "lm_head"]}, {"target_modules": ["q_proj", "lm_head"]}
HEADS = {
    "lora": ("biased", ON_HEAD),
    "tied tokens": ("tied", {"trainable_token_indices": [6, 1, 40]}),
    "saved and tied": ("tied", SAVED | {"ensure_weight_tying": True}),
    "saved": ("tied", SAVED),
    "tied lora": ("tied", {"target_modules": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}),
    "many tokens": ("tied", {"trainable_token_indices": list(range(40))}),
    "capped lora": ("capped", ON_HEAD | {"use_rslora": True}),
}
CASES = [*list(HEADS)[:2], *map(extended, list(HEADS)[2:])]


def adapted(case, **options):
    name, lora = HEADS[case]
    model = build(name, lora=lora, num_hidden_layers=1, **options)
    for parameter in model.parameters():  # a copy starts as its original
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    return model


@pytest.mark.parametrize("case", CASES)
def test_with_the_adapter_on_and_off(case, journal):
    model, (inputs, targets, _) = adapted(case), random_batch(5)
    with torch.no_grad(), model.disable_adapter():
        reference = planned(model, inputs, targets)
        torch.testing.assert_close(reference, padded(model, inputs, targets), rtol=1e-4, atol=1e-4)
    assert_like_stock(model, seeds=[5])
    assert not torch.allclose(reference, padded(model, inputs, targets), atol=1e-2)
    assert outcomes(journal, "head") == outcomes(journal, "packing") == {("ran", "")}
    if HEADS[case][0] != "biased":  # whose layers have no fused form
        assert_fused(journal)


@pytest.mark.extended
def test_two_adapters_and_one_that_is_idle():
    model = adapted("lora")
    for name in "second", "idle":
        model.add_adapter(name, model.peft_config["default"])
    model.base_model.set_adapter(["default", "second"])
    assert_like_stock(model, seeds=[5])
    inputs, targets, idle = random_batch(5)
    model.get_output_embeddings().lora_B["idle"].weight.requires_grad_()
    (planned(model, inputs, targets, torch.ones_like(idle)) * 0).sum().backward()
    reached = {
        name.split(".")[-2] for name, p in model.get_output_embeddings().named_parameters() if p.grad is not None
    }
    assert reached == {"default", "second"}


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if "mm" in operation.__name__:
            self.shapes.add(tuple(result.shape))
        return result


@pytest.mark.parametrize("mean_loss", [False, True])
def test_only_the_adapters_columns_get_a_gradient(mean_loss, monkeypatch):
    monkeypatch.setattr("patchkit.engine.provenance.hooks.global_watcher", lambda: None)
    monkeypatch.setattr("patchkit.engine.run.steps.fuses", lambda *_: False)
    model, (inputs, targets, _) = adapted("lora"), random_batch(5)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected = torch.autograd.grad(padded(model, inputs, targets).sum(), trained)
    with Products() as products:
        scored = score(TRAINER, model, Request(inputs, targets, mean_loss=mean_loss))
        found = torch.autograd.grad(scored.tokens.logprobs.sum(), trained)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert {shape for shape in products.shapes if shape[0] == tiny.VOCABULARY} == {(tiny.VOCABULARY, 64)}


@pytest.mark.parametrize("autocast", [extended(False), True])
def test_in_bfloat16_the_gradient_is_as_near_to_float32_as_stocks(autocast):
    model, (inputs, targets, idle) = adapted("capped lora").bfloat16().float(), random_batch(5)
    idle = torch.zeros_like(idle)

    def gradient(run, enabled):
        with torch.autocast(DEVICE, torch.bfloat16, enabled):
            scores = run(model, inputs, targets).float()
        return torch.cat([each.flatten() for each in gradients(model, scores, idle)])

    with stock_code():
        exact = gradient(padded, False)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else torch.bfloat16)
        theirs = gradient(padded, autocast)
    assert 0 < (gradient(planned, autocast) - exact).norm() <= 1.5 * (theirs - exact).norm()


def test_the_heads_dropout_is_on_in_training_alone():
    model = build("llama", lora={"target_modules": ["lm_head"], "lora_dropout": 0.5}, num_hidden_layers=1)
    inputs, targets, _ = random_batch(5)
    for is_training in True, False:
        with torch.no_grad():
            first, second = (planned(model.train(is_training), inputs, targets) for _ in range(2))
        assert torch.equal(first, second) != is_training


@pytest.mark.parametrize(
    ("lora", "change", "code"),
    [
        ({"use_dora": True}, lambda _: None, "head-class"),
        ({"lora_bias": True}, lambda _: None, "head-class"),
        ({}, lambda head: head.merge(), "head-class"),
        ({}, lambda head: head.lora_A["default"].register_forward_hook(lambda *_: None), "foreign-head"),
        ({}, lambda head: torch.nn.utils.parametrizations.weight_norm(head.base_layer), "head-weight"),
        ({}, lambda _: None, "head-bypassed"),
    ],
)
def test_what_is_left_to_stock(lora, change, code):
    model, (inputs, targets, _) = build("biased", lora=ON_HEAD | lora, num_hidden_layers=1), random_batch(5)
    change(model.get_output_embeddings())
    with pytest.warns(patchkit.PatchkitWarning, match=f"{code}]"):
        assert score(TRAINER, model, Request(inputs, targets, stock_transform=(1.0, None))) is None


@pytest.mark.parametrize("case", ["saved", extended("tied tokens")])
def test_neftune_draws_stocks_noise_for_live_and_idle_rows(case, journal):
    model, (inputs, targets, idle) = adapted(case), random_batch(5)
    quiet = padded(model, inputs, targets)
    activate_neftune(model, 5.0)
    assert 0 < sum(idle & (targets != IGNORED).any(1).cpu()) < len(idle)
    torch.manual_seed(0)
    ours, our_state = planned(model, inputs, targets, idle), random_state(targets.device)
    found = gradients(model, ours, idle)
    with stock_code():
        torch.manual_seed(0)
        theirs, their_state = padded(model, inputs, targets), random_state(targets.device)
        torch.testing.assert_close((ours, found), (theirs, gradients(model, theirs, idle)), rtol=1e-3, atol=1e-4)
    assert torch.equal(our_state, their_state) and not torch.allclose(ours, quiet, atol=1e-2)
    assert outcomes(journal, "shared-prompt") == {("not-needed", "neftune")}
    assert journal.tokens["backward"] < journal.tokens["run"] < journal.tokens["stock"]
    assert_fused(journal)
