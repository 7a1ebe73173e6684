"""Real logits from a packed backbone, against the same model's padded forward. test_own_loss compares whole runs."""

import contextlib
import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from trl.models import activation_offloading

import patchkit
from patchkit.engine.model.describe import describe_backbone
from patchkit.engine.request import Caller
from patchkit.engine.states import packing_calls
from patchkit.replacements import FEATURES
from tests.support import extended

from .test_fused_layer import build, details, patched, stock_code  # noqa: F401 - a fixture
from .test_planner import DEVICE, planned, random_batch

pytestmark = pytest.mark.usefixtures("planner")
MASKS = {
    "right": ["111111", "111000", "100000"],
    "left": ["111111", "000111", "000001"],
    "any": ["011010", "000000", "110011", "001100"],
    "none": ["1111", "1111"],
}


def batch(kind):
    mask = torch.tensor([list(map(int, row)) for row in MASKS[kind]], device=DEVICE)
    ids = torch.randint(3, 60, mask.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100), "use_cache": False}


def packing(model, features=FEATURES):
    caller = Caller(name="Own", stage="training", features=features)
    return packing_calls(model, lambda: caller)


def said(journal, feature):
    return {path.code or path.backend for path in journal.paths() if path.feature == feature}


def results(model, inputs):
    """The outputs, and then the gradients of a loss on the real positions, and of one on all."""
    outputs, trained = model(**inputs), [each for each in model.parameters() if each.requires_grad]
    weights = torch.randn(outputs.logits.shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    terms = (outputs.logits * weights).sum(-1) + outputs.get("aux_loss", 0)
    losses = (terms * inputs["attention_mask"]).sum(), terms.sum()
    return dict(outputs), [torch.autograd.grad(x, trained, materialize_grads=True, retain_graph=True) for x in losses]


def assert_like_stock(model, inputs, features=FEATURES):
    with packing(model, features):
        ours, mine = results(model, inputs)
    with stock_code():
        theirs, expected = results(model, inputs)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    for found, wanted in zip(mine, expected, strict=True):
        assert (floor := 1e-6 * torch.nn.utils.get_total_norm(wanted)) > 0
        assert all((a - b).norm() <= 1e-4 * b.norm() + floor for a, b in zip(found, wanted, strict=True))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("right", {"name": "tied", "lora": {}}),
        ("any", {"name": "gemma3"}),
        extended("left", {"name": "llama"}),
        extended("right", {"name": "llama", "attention": "eager"}),
        extended("any", {"name": "longrope"}),
    ],
    ids=str,
)
def test_every_position_is_stocks_and_padding_runs_backward_only_if_it_must(kind, options, journal):
    assert_like_stock(build(**options), batch(kind))
    assert said(journal, "packing") == {"dense attention"} and "fused layer" in details(journal)
    assert said(journal, "skip-zero") == {"padding forward only", "padding-gradient"}
    assert journal.tokens["backward"] < journal.tokens["run"]


@pytest.mark.parametrize(
    ("kind", "options"), [("any", {"checkpointing": False}), extended("none", {}), extended("right", {})], ids=str
)
def test_the_fused_layer_with_no_padding_spared(kind, options, journal):
    assert_like_stock(build("llama", **options), batch(kind), {*FEATURES} - {"skip-zero"})
    assert "fused layer" in details(journal) and journal.tokens["backward"] == journal.tokens["run"] > 0


@pytest.mark.parametrize(
    ("kind", "name", "attention"),
    [
        ("any", "windowed", None),
        ("any", "balanced-moe", None),
        ("left", "absolute", None),
        ("right", "softcapped", "eager"),
    ],
)
def test_a_models_own_layers(kind, name, attention, journal):
    model = build(name, attention, **({"sliding_window": 6} if attention else {}))
    with stock_code():
        assert_like_stock(model, batch(kind), {"packing"})
    assert said(journal, "packing") == {"dense attention"}


@pytest.mark.parametrize(
    ("options", "asked", "code"),
    [
        ({"attention": "eager"}, {}, "blind-padding"),
        ({"name": "windowed", "attention": "eager"}, batch("right"), "blind-padding"),
        ({}, {"output_hidden_states": True}, "layer-outputs"),
        ({"attention": "eager"}, {"output_attentions": True}, "layer-outputs"),
        ({"checkpointing": False}, {"use_cache": True}, "cache-wanted"),
        ({}, {"input_ids": None, "inputs_embeds": torch.ones(3, 6, 32, device=DEVICE)}, "unusual-call"),
    ],
)
def test_what_cannot_be_reproduced_runs_as_stock(options, asked, code, journal):
    model, inputs = build(**{"name": "llama"} | options), batch("left") | asked
    with stock_code():
        with packing(model):
            ours = model(**inputs)
        theirs = model(**inputs)
    assert ours.keys() == theirs.keys() and torch.equal(ours.logits, theirs.logits)
    assert said(journal, "packing") == {code}


def test_each_call_meets_the_model_as_it_then_stands(journal):
    model, inputs, shapes = build("llama", lora={}), batch("right"), []

    def calls():
        yield model(**inputs).logits
        with model.disable_adapter(), torch.no_grad():
            logits = model(inputs["input_ids"], use_cache=False).logits
        yield logits
        yield copy.deepcopy(model)(**inputs).logits
        with model.get_decoder().norm.register_forward_hook(lambda _m, _a, out: shapes.append(out.shape)):
            yield model(**inputs).logits

    with packing(model), pytest.warns(patchkit.PatchkitWarning, match="foreign-layers"):
        ours = list(calls())
    with stock_code():
        torch.testing.assert_close(ours, list(calls()), rtol=1e-4, atol=1e-4)
    assert shapes[0] == shapes[1] and "_call_impl" not in vars(model.get_decoder())
    assert {p.code: p.calls for p in journal.paths() if p.feature == "packing"} == {"": 2, "foreign-layers": 1}


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_call_inside_the_users_own_checkpoint_runs_as_stock(reentrant, journal):
    model, scale = build("llama", checkpointing=False), torch.ones((), device=DEVICE, requires_grad=True)
    with stock_code(), packing(model):
        checkpoint(lambda x: x * model(**batch("right")).loss, scale, use_reentrant=reentrant).backward()
    assert said(journal, "packing") == {"unusual-call"} and scale.grad > 0


def test_a_wrapper_that_copies_the_model_meets_no_swap(journal):
    model = build("llama")
    with pytest.warns(patchkit.PatchkitWarning, match="wrapped"), packing(torch.nn.DataParallel(model)):
        assert "_call_impl" not in vars(model.get_decoder())


def test_a_probe_inside_accelerates_autocast_leaves_it_off_afterwards(journal):
    model = build("llama")
    model.forward = torch.autocast(DEVICE, torch.bfloat16)(model.forward)
    with stock_code(), packing(model, {"packing"}):
        model(**batch("right"))
    assert journal.tokens["run"] and not torch.is_autocast_enabled(DEVICE)


def test_the_engines_own_calls_pass_through_and_nothing_is_probed_again(journal):
    model, (inputs, targets, _), scopes = build("llama"), random_batch(5), []
    with torch.no_grad():
        for is_packing in False, True, True, False:
            with packing(model) if is_packing else contextlib.nullcontext():
                planned(model, inputs, targets)
            scopes.append(describe_backbone(model).scope)
    assert all(each is scopes[0] for each in scopes) and journal.tokens["run"] < journal.tokens["stock"]
    assert journal.count("packing", "Own") == 0


@pytest.mark.gpu
@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("checkpointing", [True, False])
def test_half_precision_is_as_accurate_as_stocks(kind, checkpointing, journal):
    """Each column of the masks is repeated, so that rows span several tiles."""
    model = build("wide-heads", None, checkpointing, {})
    inputs = {name: x.repeat_interleave(29, 1) if torch.is_tensor(x) else x for name, x in batch(kind).items()}
    inputs["input_ids"] = torch.randint_like(inputs["input_ids"], 3, 60)

    def flat():
        outputs, gradients = results(model, inputs)
        return [outputs["logits"].float(), *(torch.cat([x.flatten() for x in each]) for each in gradients)]

    with torch.autocast(DEVICE, torch.bfloat16), packing(model):
        ours = flat()
    with stock_code():
        exact = flat()
        with torch.autocast(DEVICE, torch.bfloat16):
            theirs = flat()
    if said(journal, "packing") == {"blind-padding"}:  # then stock's own padding differs between the precisions
        assert kind in ("left", "any") and (theirs[0] - exact[0]).norm() > 0.1 * exact[0].norm()
        return
    assert said(journal, "packing") <= {"Triton attention", "flash attention"}
    assert any(detail.startswith("fused layer") for detail in details(journal))
    assert all((a - c).norm() <= 1.5 * (b - c).norm() for a, b, c in zip(ours, theirs, exact, strict=True))


def test_nothing_keeps_an_offloaded_input_of_a_layer(monkeypatch, journal):
    """The hooks are as TRL's, which need an accelerator: each saved tensor is copied, and given back once."""
    monkeypatch.setattr("patchkit.engine.model.describe.hooks.saved_tensor_watcher", lambda: None)
    model, (inputs, targets, _) = build("llama", lora={}, num_hidden_layers=3), random_batch(5)
    storages, others = [], []
    with monkeypatch.context() as patch:
        patch.setattr(activation_offloading, "OffloadActivations", mock.MagicMock())
        activation_offloading.get_act_offloading_ctx_manager(model)  # which hooks the head

    def pack(tensor):
        if tensor.ndim == 3 and not tensor.is_leaf:
            storages.append(weakref.ref(tensor.untyped_storage()))
        elif tensor.ndim == 2 and not isinstance(tensor, torch.nn.Parameter):
            others.append(tensor.shape)
        return [tensor.detach().clone()]

    for run in lambda: planned(model, inputs, targets), lambda: model(**inputs, use_cache=False).logits:
        storages.clear()
        with torch.autograd.graph.saved_tensors_hooks(pack, list.pop), packing(model):
            loss = run().sum()
        if DEVICE == "cpu":
            gc.collect()  # Triton's interpreter leaves its arguments in cycles
        assert len(storages) >= 2 and not any(each() is not None for each in storages)
        assert not others, "the head's buffers are offloaded"
        loss.backward()
    assert any(detail.startswith("fused layer") for detail in details(journal))


def test_transformers_offloading_checkpoints_keep_the_fused_layer(journal):
    model, (inputs, targets, _) = build("llama", checkpointing=False), random_batch(5)
    model.gradient_checkpointing_enable(offload=True)
    ours = planned(model, inputs, targets)
    model.gradient_checkpointing_enable()
    found = [torch.autograd.grad(x.sum(), [*model.parameters()]) for x in (ours, planned(model, inputs, targets))]
    torch.testing.assert_close(*found)
    assert "fused layer" in details(journal) and "checkpointing" not in details(journal)


def test_a_mask_for_each_type_of_layer_runs_as_stock(journal):
    model, inputs = build("tied"), batch("right")
    mask = inputs["attention_mask"].bool()[:, None, None] & torch.ones(6, 6, dtype=torch.bool, device=DEVICE).tril()
    inputs["attention_mask"] = {"full_attention": mask}
    with stock_code():
        with packing(model):
            ours = model(**inputs).logits
        assert torch.equal(ours, model(**inputs).logits) and said(journal, "packing") == {"input-shapes"}


def test_a_fraction_in_the_mask_counts_as_a_token(journal):
    inputs = batch("right")
    with stock_code():
        assert_like_stock(build("tied"), inputs | {"attention_mask": inputs["attention_mask"] * 0.5}, {"packing"})
    assert said(journal, "packing") == {"dense attention"}
