"""The engine on live models, against each model's own logits."""

import types

import pytest
import torch
import transformers

import patchkit
from patchkit.engine.request import IGNORED, Request, next_tokens
from patchkit.replacements.scoring.calls import score

from . import tiny
from .test_planner import DESCRIPTION

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TRAINER = types.SimpleNamespace()


def request(**options):
    ids = torch.randint(3, tiny.VOCABULARY, (2, 5), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    return Request({"input_ids": ids}, next_tokens(ids), **options)


def transformed(transform):
    model = tiny.model("llama").to(DEVICE)

    @patchkit.tokenwise
    class Altered(type(model)):
        def forward(self, **inputs):
            outputs = super().forward(**inputs)
            outputs.logits = transform(outputs.logits)
            return outputs

    model.__class__ = Altered
    return model


def assert_scores_like_its_forward(model, asked=None):
    asked = asked or request(temperature=0.7)
    actual = score(TRAINER, model.eval(), asked).tokens.logprobs
    logits = model(**asked.inputs).logits.transpose(1, 2) / 0.7
    torch.testing.assert_close(actual, -torch.nn.functional.cross_entropy(logits, asked.targets, reduction="none"))


@pytest.mark.parametrize("name", tiny.MODELS)
def test_the_transform_is_the_forwards(name, journal):
    assert_scores_like_its_forward(tiny.model(name).to(DEVICE))
    assert journal.tokens == {"stock": 10, "run": 10, "backward": 10, "projected": 8}


@pytest.mark.parametrize(
    "transform",
    [lambda x: x.mul_(0.5), lambda x: 3 * (x / 7).tanh(), lambda x: -x.double().float(), lambda x: x[..., :67]],
    ids=["in-place", "scale-and-cap", "negated", "whole-slice"],
)
def test_a_transform_that_no_config_names(transform):
    assert_scores_like_its_forward(transformed(transform))


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (lambda x: x.clamp(-30, 30), "logit-transform]"),
        (lambda x: x[..., :60], "logit-transform]"),
        (lambda x: x.index_fill(2, torch.tensor([9], device=DEVICE), -1e9), "logit-transform]"),
        (lambda x: x * torch.ones((), device=DEVICE, requires_grad=True), "logit-transform]"),
        (lambda x: x.view(2, 5, -1), "probe-failed]"),
    ],
    ids=["clamped", "cut", "one-token-banned", "trained-scale", "reshaped"],
)
def test_an_unknown_transform_declines(transform, reason):
    with pytest.warns(patchkit.PatchkitWarning, match=reason):
        assert score(TRAINER, transformed(transform), request()) is None
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda model: model.double(), "head-dtype]"),
        (torch.nn.DataParallel, "wrapped].*DataParallel"),
        (lambda model: torch.compile(model, backend="eager"), "wrapped].*OptimizedModule"),
        (lambda model: (setattr(model.lm_head, "forward", torch.relu), model)[1], "head-forward]"),
        (lambda model: (model.register_forward_hook(print), model)[1], "foreign-head].* print on the model"),
        (lambda model: (torch.nn.utils.parametrizations.weight_norm(model.lm_head), model)[1], "head-weight]"),
    ],
)
def test_a_decline_warns_once_or_under_strict_raises(alter, reason, journal):
    model = alter(tiny.model("llama").to(DEVICE))
    with pytest.warns(patchkit.PatchkitWarning, match=reason) as caught:
        assert [score(TRAINER, model, request()) for _ in range(2)] == [None, None]
    assert len(caught) == 1
    assert [(path.status, path.calls) for path in journal.paths()] == [("declined", 2)]
    journal.strict = True
    with pytest.raises(patchkit.PatchkitError, match=reason):
        score(TRAINER, model, request())


def test_a_batch_with_images():
    vision = {"model_type": "clip_vision_model", "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 2, "image_size": 4, "patch_size": 4}
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny.model("llama").config, image_token_index=2)
    asked = request(temperature=0.7)
    asked.inputs["input_ids"][:, 0] = 2
    asked.inputs["pixel_values"] = torch.randn(2, 3, 4, 4, device=DEVICE)
    assert_scores_like_its_forward(transformers.LlavaForConditionalGeneration(config).to(DEVICE), asked)


def test_a_changed_setting_is_noticed():
    model = tiny.model("capped").to(DEVICE)
    for cap in 1.5, 0.5, None:
        model.config.final_logit_softcapping = cap
        assert_scores_like_its_forward(model)


def test_the_model_is_left_as_it_was_even_after_an_error(monkeypatch):
    model = tiny.model("dropout").to(DEVICE).train()
    model.transformer.h[0].eval()

    def state():
        return [(m.training, set(vars(m)) - {DESCRIPTION}, len(m._forward_hooks)) for m in model.modules()]

    model(**request().inputs)
    before = state()
    score(TRAINER, model, request())
    monkeypatch.setitem(patchkit.RL_REPLACEMENTS, "linear_logprobs", lambda *args, **options: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        score(TRAINER, model, request())
    assert state() == before


def test_a_label_outside_the_vocabulary_is_named():
    asked = request()
    asked.targets[0, 1] = 67
    with pytest.raises(ValueError, match=rf"labels must be in \[0, 67\).* or {IGNORED}; one is 67"):
        score(TRAINER, tiny.model("llama").to(DEVICE), asked)
