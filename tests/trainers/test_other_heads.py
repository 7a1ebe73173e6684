"""What the adapters for ORPO, CPO, GKD and Reward check for themselves. The parity tests cover the training."""

import types

import pytest
import torch
import transformers
from trl.experimental.gkd import GKDTrainer
from trl.experimental.orpo import ORPOTrainer

import patchkit
from patchkit.engine import context
from patchkit.engine.request import IGNORED
from patchkit.replacements.scoring import distillation, labelled
from patchkit.replacements.scoring.model_loss import score_rewards

from . import tiny

pytestmark = pytest.mark.usefixtures("planner")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IDS = torch.tensor([[5, 6, 7, 8, 9], [5, 6, 3, tiny.PAD, tiny.PAD]], device=DEVICE)
MASK = (IDS != tiny.PAD).long()
LABELS = IDS.masked_fill((MASK == 0) | (torch.arange(5, device=DEVICE) < 2), IGNORED)


def concatenated(model, labels=LABELS, for_the_loss=True):
    trainer = object.__new__(ORPOTrainer)
    trainer.model = model
    batch = {"concatenated_input_ids": IDS, "concatenated_attention_mask": MASK, "concatenated_labels": labels}
    with context.using(logits_unread=for_the_loss):
        return labelled.score_concatenated(trainer, model, batch, {}, whole_rows=1).logits


@pytest.mark.parametrize(("name", "projected"), [("biased", 5), ("multiplied", 5), ("capped", 8)])
def test_the_mean_logit_covers_the_real_tokens(name, projected, journal):
    model = tiny.model(name).to(DEVICE).eval()
    if name == "biased":
        torch.nn.init.normal_(model.lm_head.bias, mean=1.0)
    lazy, logits = concatenated(model), model(IDS, attention_mask=MASK).logits
    for rows in slice(0, 1), slice(1, 2):
        torch.testing.assert_close(lazy[rows].detach().mean(), logits[rows][MASK[rows] == 1].mean())
    assert journal.tokens == {"stock": 10, "run": 6, "backward": 6, "projected": projected}


def test_real_logits_go_to_other_callers_and_to_labels_that_differ_from_the_ids():
    model = tiny.model("llama").to(DEVICE)
    assert concatenated(model, for_the_loss=False).shape == (2, 5, tiny.VOCABULARY)
    with pytest.warns(patchkit.PatchkitWarning, match="labels-differ]"):
        assert isinstance(concatenated(model, LABELS.where(LABELS < 0, 4)), torch.Tensor)


@pytest.mark.parametrize(
    ("change", "adds_up"),
    [
        (lambda loss, student, labels: loss, True),
        (lambda loss, student, labels: loss.sqrt(), False),
        (lambda loss, student, labels: loss + 1e-2 * student.square().sum(), False),  # it covers padding
        (lambda loss, student, labels: loss if labels is None else loss * (labels.max() < 3), False),
    ],
)
def test_a_divergence_is_chunked_only_if_it_is_a_mean_over_tokens(change, adds_up):
    def divergence(student, teacher, labels=None, **options):
        return change(GKDTrainer.generalized_jsd_loss(student, teacher, labels, **options), student, labels)

    assert distillation._adds_up(divergence, False, beta=0.3) == adds_up


def rewards(model, ids=IDS):
    inputs = {"input_ids": ids, "attention_mask": MASK, "use_cache": False}
    actual = score_rewards(types.SimpleNamespace(), model, inputs).logits
    torch.testing.assert_close(actual, model(**inputs).logits)


def test_a_reward_that_is_pooled_at_a_masked_position(journal):
    """As when the collator's pad token is not the config's."""
    rewards(tiny.model("llama", reward=True).to(DEVICE), IDS.where(MASK == 1, tiny.EOS))
    assert journal.tokens["run"] == 8


def test_a_reward_model_that_pools_in_another_way_runs_as_stock(journal):
    model = tiny.model("llama", reward=True).to(DEVICE)
    hook = model.score.register_forward_hook(lambda _module, _args, scores: scores.cumsum(1).flip(1))
    with hook, pytest.warns(patchkit.PatchkitWarning, match="the forward hook .* on score"):
        rewards(model)

    class Subclass(type(model)):
        def forward(self, **inputs):
            return super().forward(**inputs)

    model.__class__ = Subclass
    with pytest.warns(patchkit.PatchkitWarning, match="Subclass.forward"):
        rewards(model)
    assert not journal.tokens


def test_an_encoder_as_reward_model_runs_as_stock(journal):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(num_labels=1, **shape))
    rewards(model.to(DEVICE).eval())
    assert [path.code for path in journal.paths()] == ["not-a-decoder"]
    assert not journal.tokens
