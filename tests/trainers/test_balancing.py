"""A balancing loss beside rows that need no gradient, against each model's own padded forward."""

import types

import peft
import pytest
import torch
from transformers.models.mixtral import modeling_mixtral

import patchkit
from patchkit.engine import context
from patchkit.engine.model import balancing
from patchkit.engine.model.describe import describe
from patchkit.engine.model.routers import balances_as_usual, trains_routing
from patchkit.engine.request import Request
from patchkit.replacements.scoring.calls import score

from . import tiny
from .test_planner import DEVICE, outcomes, random_batch

pytestmark = pytest.mark.usefixtures("planner")
USUAL = modeling_mixtral.load_balancing_loss_func
LONGROPE = tiny.MODELS["longrope"][1]["rope_parameters"] | {"original_max_position_embeddings": 9}


def training(part, reentrant=False, **changes):
    model = tiny.model("moe", **changes).to(DEVICE).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(part in name)
    return model


@pytest.mark.parametrize(
    ("part", "reentrant", "trains"),
    [
        ("lm_head", False, False),
        ("layers.1.mlp.experts", False, False),
        ("layers.0.mlp.experts", False, True),
        ("layers.1.mlp.gate", False, True),
        ("layers.1.post_attention_layernorm", False, True),
        ("embed_tokens", False, True),
        ("", True, False),
    ],
)
def test_what_it_trains(part, reentrant, trains):
    model = training(part, reentrant)
    assert trains_routing(describe(model)) == trains
    if (loss := model(**random_batch(5)[0], output_router_logits=True).aux_loss).requires_grad:
        loss.backward()
    assert any(each.grad is not None for each in model.parameters()) == trains


def test_checkpointing_that_is_switched_off_and_on_costs_no_new_probe(monkeypatch):
    model = training("layers.1.mlp.gate")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert trains_routing(describe(model))
    monkeypatch.setattr("patchkit.engine.model.routers._reaches", lambda *_: False)
    model.gradient_checkpointing_disable()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert trains_routing(describe(model))


def test_the_answer_follows_the_model():
    model = training("lm_head")
    assert not trains_routing(describe(model))
    model.model.layers[0].requires_grad_()
    assert trains_routing(describe(model))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert not trains_routing(describe(model))
    model.model.layers[0].register_forward_hook(patchkit.tokenwise(lambda *_: None))
    assert trains_routing(describe(model))
    (tied := training("lm_head", tie_word_embeddings=True)).lm_head.requires_grad_()
    assert trains_routing(describe(tied))
    adapted = peft.get_peft_model(training(""), peft.LoraConfig(target_modules=["v_proj"]))
    assert trains_routing(describe(adapted))


@pytest.mark.parametrize(
    ("part", "weight", "changes", "skips"),
    [
        ("", 0.5, {}, False),
        ("", 0.0, {}, True),
        ("layers.1.mlp.experts", 0.5, {}, True),
        ("lm_head", 0.5, {"rope_parameters": LONGROPE}, True),  # each pass then ends in a token of its own
    ],
)
@pytest.mark.parametrize("packs", [True, False])
def test_idle_rows_count_in_it(part, weight, changes, skips, packs, journal, monkeypatch):
    if not packs:
        monkeypatch.setattr("patchkit.replacements.scoring.calls.ACTIVE", {"skip-zero"})
    model, trainer = (
        training(part, **changes),
        types.SimpleNamespace(aux_loss_enabled=True, router_aux_loss_coef=weight),
    )
    parameters = [each for each in model.parameters() if each.requires_grad]
    for seed in range(8):
        inputs, targets, idle = random_batch(seed)
        inputs["output_router_logits"], idle = True, idle.to(DEVICE)
        with context.using(idle_rows=idle):
            scored = score(trainer, model, Request(inputs, targets))
        stock = model(**inputs, use_cache=False)
        logprobs = -torch.nn.functional.cross_entropy(stock.logits.mT, targets, reduction="none")
        torch.testing.assert_close(scored.tokens.logprobs, logprobs, rtol=1e-4, atol=1e-4)
        balance, by_rows = scored.routing.loss(USUAL, 2), balancing.loss_from(scored.routing.row_sums(2).sum(0))
        for value in scored.outputs.aux_loss, balance, by_rows:
            torch.testing.assert_close(value, stock.aux_loss)
        ours, theirs = (
            torch.autograd.grad((each * ~idle[:, None]).sum() + weight * term, parameters)
            for each, term in ((scored.tokens.logprobs, balance), (logprobs, stock.aux_loss))
        )
        floor = 1e-6 * torch.nn.utils.get_total_norm(theirs)
        assert all((x - y).norm() <= 1e-4 * y.norm() + floor for x, y in zip(ours, theirs, strict=True))
    assert (journal.tokens["backward"] < journal.tokens["run"]) == skips
    assert (("not-needed", "every-row") in outcomes(journal, "skip-zero")) != skips
    assert any(path.stage == "head" for path in journal.paths()) != skips
    assert all("router_aux_loss_coef=0" in path.reason for path in journal.paths() if path.code == "every-row")


def test_a_gradient_for_a_spared_row_is_an_error():
    (inputs, targets, idle), trainer = random_batch(5), types.SimpleNamespace(aux_loss_enabled=True)
    with context.using(idle_rows=torch.ones_like(idle, device=DEVICE)):
        scored = score(trainer, training(""), Request(inputs | {"output_router_logits": True}, targets))
    with pytest.raises(patchkit.PatchkitError, match="advantage is 0"):
        scored.tokens.logprobs.sum().backward()


def test_a_replaced_function_gets_stocks_arguments():
    model, (inputs, targets, _), seen = training(""), random_batch(5), []
    inputs["output_router_logits"] = True
    routing = score(types.SimpleNamespace(), model, Request(inputs, targets)).routing
    routing.loss(lambda *arguments: seen.append(arguments) or USUAL(*arguments), 2)
    ((logits, _, _, mask),) = seen
    assert [each.shape for each in logits] == [(targets.numel(), 4)] * 2 and mask is inputs["attention_mask"]


def test_a_model_with_another_formula_is_noticed():
    assert balances_as_usual(describe(training("")))
    (model := training("")).num_experts_per_tok = 1
    assert not balances_as_usual(describe(model))
