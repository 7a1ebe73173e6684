"""What a user is told: the start line, and the warnings."""

import re

import pytest

import patchkit
from patchkit.patcher.report import PathOutcome
from patchkit.replacements.reasons import Why
from patchkit.replacements.start_line import start_line
from tests.support import RELEASES, extended, python, runnable

OPENING = """
    import logging, sys
    import patchkit
    patchkit.patch_all()
    import trl
    from tests.trainers import tiny

    base = dict(output_dir=".", max_steps=2, bf16=False, use_cpu=True, report_to="none", save_strategy="no")
    def data(kind):
        return dict(train_dataset=tiny.dataset(kind, 8), processing_class=tiny.tokenizer())
    def train(name, trainer):
        print(f"\\n== {name}", file=sys.stderr)
        trainer.train()
"""
NO_GPU = "fused layers (they need a GPU with Triton)"


def told(code, folder, release=RELEASES[0]):
    """For each call of `train`, the lines of standard error that mention patchkit."""
    errors = python(OPENING + code, *runnable(release), cwd=folder, forked=True).stderr
    parts = [part.splitlines() for part in errors.split("\n== ")[1:]]
    return {name: [line for line in lines if "patchkit" in line] for name, *lines in parts}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    code = """
    args = trl.GRPOConfig(**base, num_generations=4, per_device_train_batch_size=4, max_completion_length=4, beta=0)
    trainer = trl.GRPOTrainer(tiny.model("llama"), tiny.reward, args, **data("GRPO"))
    train("plain", trainer)
    patchkit.patch_all(only="sampling")
    train("only sampling", trainer)
    patchkit.patch_all()
    trainer.model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output * 2)
    train("hooked", trainer)
    logging.getLogger("patchkit").setLevel(logging.WARNING)
    train("silenced", trainer)
    logging.getLogger("patchkit").setLevel(logging.INFO)
    logging.basicConfig(format="mine: %(message)s")
    train("configured", trainer)
    logging.root.handlers.clear()

    from trl.trainer.async_grpo_trainer import AsyncGRPOTrainer
    from transformers import Trainer, TrainingArguments
    import torch

    # Its real constructor needs a vLLM server.
    class Serverless(AsyncGRPOTrainer):
        __init__, get_train_dataloader, log = Trainer.__init__, Trainer.get_train_dataloader, Trainer.log
        _inner_training_loop, training_step = Trainer._inner_training_loop, Trainer.training_step
        _set_signature_columns_if_needed, _run_epoch = Trainer._set_signature_columns_if_needed, Trainer._run_epoch
        floating_point_ops, get_batch_samples = Trainer.floating_point_ops, Trainer.get_batch_samples
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    rows = [{"input_ids": torch.arange(3, 9), "labels": torch.arange(3, 9)}] * 8
    trainer = Serverless(tiny.model("llama"), TrainingArguments(**base), train_dataset=rows)
    train("no rule", trainer)
    train("no rule again", trainer)
    """
    return told(code, tmp_path_factory.mktemp("runs"))


def test_each_train_says_once_what_it_got(runs):
    (line,) = runs["plain"]
    assert line.startswith("patchkit: GRPOTrainer on LlamaForCausalLM. On: fused head, packing, shared prompts, zero-")
    assert line.endswith(f"fast sampler. Off: {NO_GPU}.")
    (line,) = runs["only sampling"]
    assert line.endswith("On: fast sampler. Off: fused head, packing and fused layers (switched off).")


def test_the_line_goes_through_logging(runs):
    assert runs["silenced"] == []
    (line,) = runs["configured"]
    assert line.startswith("mine: patchkit: GRPOTrainer")


def test_one_cause_is_one_warning_with_all_that_it_costs(runs):
    warning, line = runs["hooked"]
    assert re.fullmatch(
        r"<sys>:0: PatchkitWarning: patchkit: GRPOTrainer leaves sampling to .*generate, and .*without packing.* "
        r"\[foreign-layers]: the forward hook .* mark it with patchkit.tokenwise\..*",
        warning,
    )
    assert "On: fused head. Off: packing, " in line and "fast sampler (see the warning [foreign-layers])" in line


def test_a_trainer_with_no_rule_says_so_once(runs):
    warning, line = runs["no rule"]
    assert "[no-rule]: patchkit has no rule for AsyncGRPOTrainer's loss. It still gets the kernels" in warning
    assert "On: nothing. Off: fused head and packing (see the warning [no-rule]" in line
    assert runs["no rule again"] == [line]


@pytest.mark.extended
def test_a_subclass_that_goes_past_its_parents_rules(tmp_path):
    code = """
    from tests.trainers.factory import build, save_model
    from tests.trainers.scenarios import SCENARIOS
    from pathlib import Path
    save_model(SCENARIOS["gold"], Path("gold"))
    scenario = SCENARIOS["gold"]
    scenario.config.update(gradient_accumulation_steps=1, max_steps=1)
    train("gold", build(scenario, Path("gold")))
    """
    warning, line = told(code, tmp_path)["gold"]
    assert "no rule for GOLDTrainer's loss. It still gets the fast sampler" in warning
    assert "fast sampler" in line.partition("Off:")[0]


@pytest.mark.parametrize("release", [extended("1.9.2"), extended("0.24.0")])
def test_a_trainer_with_a_loop_of_its_own(release, tmp_path):
    code = """
    from datasets import Dataset
    ppo = trl if trl.__version__ < "1" else __import__("trl.experimental.ppo").experimental.ppo
    del base["max_steps"]
    args = ppo.PPOConfig(
        **base, total_episodes=8, per_device_train_batch_size=4, response_length=4, num_sample_generations=0
    )
    models = [tiny.model("llama", reward=is_reward) for is_reward in (False, False, True, True)]
    rows = Dataset.from_list([{"input_ids": [3, 4, 5]}] * 8)
    named = dict(zip(("model", "ref_model", "reward_model", "value_model"), models))
    train("ppo", ppo.PPOTrainer(args, tiny.tokenizer(), **named, train_dataset=rows, eval_dataset=rows))
    """
    warning, line = told(code, tmp_path, release)["ppo"]
    assert "no rule for PPOTrainer's loss" in warning and "On: nothing" in line


def row(feature, outcome, stage="training"):
    if isinstance(outcome, str):
        return PathOutcome(feature, "T", stage, "ran", outcome, "", "", 1)
    status = "not-needed" if outcome.expected else "declined"
    return PathOutcome(feature, "T", stage, status, "", outcome.code, outcome.text, 1)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (
            [row("layers", "fused layer, as a CUDA graph"), row("skip-zero", Why.NO_IDLE_ROWS())],
            "On: zero-gradient skipping (nothing to save yet), fused layers with CUDA graphs.",
        ),
        (
            [row("layers", "fused gated MLP"), row("layers", Why.TRAINED_ANGLES())],
            "On: fused layers (in part: see the warning [trained-angles]).",
        ),
        (
            [row("head", "triton"), row("packing", Why.LAYERDROP()), row("shared-prompt", Why.PADDED())],
            "Off: packing, shared prompts and fused layers (LayerDrop leaves out the same layers for a whole batch",
        ),
        ([row("head", "triton"), row("head", Why.HEAD_WEIGHT(), "no-grad")], "On: fused head."),
        (
            [row("sampling", "fused layer", "sampling"), row("layers", Why.TRAINED_ANGLES(), "sampling")],
            "On: fast sampler (in part: ",
        ),
    ],
)
def test_the_line_for_rows_that_need_a_gpu(rows, expected):
    assert expected in start_line("T", "M", rows, {})


def test_a_decline_has_its_remedy_in_the_warning_the_error_and_the_report(journal):
    reason = Why.SPLIT_MODEL()
    with pytest.warns(patchkit.PatchkitWarning) as caught:
        for feature in "sampling", "head":
            journal.record(feature, "T", "training", reason)
    (warning,) = caught
    assert "fused head" in str(warning.message) and str(warning.message).endswith(reason.remedy)
    assert {path.remedy for path in journal.paths()} == {reason.remedy}
    assert re.search(r"\nsplit-model +Load it on one device", repr(patchkit.report()))
    journal.strict = True
    with pytest.raises(patchkit.PatchkitError, match=r"\[split-model].*Load it on one device"):
        journal.record("head", "T", "training", reason)


def test_ranks_do_not_repeat_each_other(tmp_path):
    code = """
        import os
        import torch.distributed as dist
        import torch.multiprocessing
        from patchkit.patcher.report import JOURNAL
        from patchkit.replacements import ranks

        def work(rank):
            os.environ["LOCAL_RANK"] = str(rank)
            JOURNAL.warn("early, on both")
            JOURNAL.warn(f"early, on {rank}")
            dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
            ranks.share_early_warnings()
            JOURNAL.warn("late, on both")
            JOURNAL.warn(f"late, on {rank}")
            dist.barrier()
            ranks.show_held_warnings()
            dist.barrier()

        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """
    shown = re.findall(r"patchkit: (\w+, on \w+)", python(code, cwd=tmp_path, forked=True).stderr)
    assert sorted(shown) == [f"{when}, on {where}" for when in ("early", "late") for where in ("0", "1", "both")]
