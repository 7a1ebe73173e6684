"""transformers' own Trainer: who gets logits, and what it does between micro-batches. test_parity has whole runs."""

import math

import pytest
import torch
import transformers

import patchkit

from . import tiny
from .test_planner import DEVICE

IDS = torch.randint(3, tiny.VOCABULARY, (4, 6), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": IDS.to(DEVICE), "labels": IDS.to(DEVICE)}


@pytest.fixture(autouse=True)
def patched(monkeypatch):
    if DEVICE == "cpu":  # the interpreter has nothing to add here
        for module in "kernels.head.products", "engine.run.steps", "replacements.operations":
            monkeypatch.setattr(f"patchkit.{module}.backend_for", lambda _: "torch")
    patchkit.patch_all()
    yield
    patchkit.patch_all(only=())


@pytest.fixture
def build(tmp_path):
    def build(model=None, kind=transformers.Trainer, options=None, **setup):
        fixed = {"use_cpu": DEVICE == "cpu", "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        args = transformers.TrainingArguments(str(tmp_path), **fixed | (options or {}))
        rows = [{"input_ids": row, "labels": row} for row in IDS]
        return kind(model or tiny.model("llama"), args, train_dataset=rows, eval_dataset=rows, **setup)

    return build


def statuses(journal):
    return {path.status for path in journal.paths() if path.feature == "head"}


def test_a_caller_that_asks_for_outputs_gets_real_logits(build, journal):
    trainer = build()
    loss, outputs = trainer.compute_loss(trainer.model, dict(BATCH), return_outputs=True)
    assert outputs.logits.shape == (*IDS.shape, tiny.VOCABULARY) and statuses(journal) == {"not-needed"}
    torch.testing.assert_close(trainer.compute_loss(trainer.model, dict(BATCH)), loss)
    assert "ran" in statuses(journal)


def test_evaluation_builds_logits_only_for_metrics_or_predictions(build, journal):
    fused = build().evaluate()["eval_loss"]
    assert statuses(journal) == {"ran"}
    metrics = build(compute_metrics=lambda prediction: {"size": prediction.predictions.shape[-1]}).evaluate()
    assert metrics["eval_size"] == tiny.VOCABULARY and metrics["eval_loss"] == pytest.approx(fused, rel=1e-5)
    trainer = build()
    assert trainer.predict(trainer.eval_dataset).predictions.shape == (*IDS.shape, tiny.VOCABULARY)


class ReadsLogits(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = loss + outputs.logits.square().mean()
        return (loss, outputs) if return_outputs else loss


def with_its_own_loss():
    model = tiny.model("llama")
    model.loss_function = lambda logits, **_: logits.square().mean()
    return model


@pytest.mark.parametrize(
    "setup",
    [
        lambda: {"kind": ReadsLogits},
        lambda: {"options": {"label_smoothing_factor": 0.3}},
        lambda: {"compute_loss_func": lambda outputs, *_, **__: outputs.logits.square().mean()},
        lambda: {"model": with_its_own_loss()},
    ],
)
def test_a_loss_that_needs_the_logits_is_stocks(setup, build, journal):
    trainer = build(**setup())
    ours = trainer.compute_loss(trainer.model, dict(BATCH)), trainer.evaluate()["eval_loss"]
    assert statuses(journal) == {"not-needed"}
    patchkit.patch_all(only=())
    torch.testing.assert_close(
        ours, (trainer.compute_loss(trainer.model, dict(BATCH)), trainer.evaluate()["eval_loss"])
    )


class Regularised(transformers.LlamaForCausalLM):
    def forward(self, **inputs):
        outputs = super().forward(**inputs)
        outputs.loss += self.training * outputs.logits.square().mean()
        return outputs


def test_a_forward_or_a_column_that_may_add_to_the_loss_is_left_alone(build, journal):
    trainer = build()
    trainer.compute_loss(trainer.model, BATCH | {"weights": torch.ones(4)})
    assert statuses(journal) == {"not-needed"}
    trainer = build(Regularised(trainer.model.config).train())
    with pytest.warns(patchkit.PatchkitWarning, match="foreign-head].*Regularised.forward"):
        torch.testing.assert_close(trainer.compute_loss(trainer.model, dict(BATCH)), trainer.model(**BATCH).loss)


def test_a_loss_that_goes_round_every_rewrite_has_a_row_in_the_report(build, journal):
    class OnLogits(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["input_ids"]).logits.square().mean()

    build(kind=OnLogits, options={"max_steps": 1}).train()
    (path,) = [path for path in journal.paths() if path.feature == "head"]
    assert (path.status, path.code) == ("not-needed", "loss-on-logits") and "OnLogits.compute_loss" in path.reason


def test_a_classifier_is_no_news(build, journal):
    trainer = build(transformers.AutoModelForSequenceClassification.from_config(tiny.model("llama").config))
    assert trainer.compute_loss(trainer.model, BATCH | {"labels": BATCH["labels"][:, 0] % 2}).isfinite()
    assert not statuses(journal)


@pytest.mark.parametrize("filtered", [True, False])
def test_a_loss_that_is_not_finite_is_logged_as_stock_logs_it(filtered, build):
    def logged():
        losses = iter([1.0, 3.0, math.nan, 5.0, math.inf, 2.0, 4.0, 6.0])

        class Scripted(transformers.Trainer):
            def training_step(self, *_):
                return torch.tensor(next(losses), device=DEVICE)

        sizes = {"max_steps": 4, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "logging_steps": 2}
        trainer = build(kind=Scripted, options=sizes | {"logging_nan_inf_filter": filtered})
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    ours = logged()
    patchkit.patch_all(only=())
    assert ours == pytest.approx(logged(), nan_ok=True) and all(map(math.isfinite, ours)) == filtered


def test_a_loss_worked_out_by_hand(build, journal):
    trainer = build()
    trainer.model.lm_head.weight.data.zero_()
    loss = trainer.compute_loss(trainer.model, dict(BATCH), num_items_in_batch=torch.tensor(50))
    assert loss.item() == pytest.approx(20 * math.log(tiny.VOCABULARY) / 50) and statuses(journal) == {"ran"}


@pytest.mark.filterwarnings("ignore::patchkit.PatchkitWarning")
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_a_flattened_batch_with_and_without_a_cache(attention, use_cache, build, journal):
    trainer = build(tiny.model("llama", attention))
    rows = [{"input_ids": ids} for ids in ([5, 6, 7], [8], [9, 10, tiny.EOS, 11])]
    batch = trainer._prepare_inputs(transformers.DataCollatorWithFlattening()(rows) | {"use_cache": use_cache})
    torch.testing.assert_close(trainer.compute_loss(trainer.model, dict(batch)), trainer.model(**batch).loss)
    assert statuses(journal) == {"declined" if use_cache else "ran"}
