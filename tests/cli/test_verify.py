"""The whole command. Each run of a script that imports TRL is slow, so one test checks many things."""

import re
import textwrap
from pathlib import Path

import pytest
import torch

from tests.support import ROOT, extended, run

EXAMPLES, SCRIPTS = ROOT / "examples", Path(__file__).parent / "scripts"


@pytest.fixture
def verify(tmp_path, tmp_path_factory):
    """Runs in `tmp_path`. Gives the result and the verdict's line, and checks that its own folder is gone."""

    def verify(*arguments, status=0, **variables):
        temporary = tmp_path_factory.mktemp("t")
        command = ["-m", "patchkit", "verify", *arguments]
        result = run(command, status=status, cwd=tmp_path, TMPDIR=temporary, **variables)
        assert not list(temporary.glob("patchkit-*"))
        return result, result.stdout.splitlines()[-1]

    return verify


def results(output):
    """The last column of the table of steps."""
    return re.findall(r"^\d+ .*  (ok|OVER|skipped.*)$", output, re.MULTILINE)


@pytest.mark.extended
def test_the_grpo_example(verify, model_folder, tmp_path):
    result, verdict = verify(EXAMPLES / "grpo_sums.py", "--model", model_folder, "--save", "saved")
    assert verdict.startswith("PASSED") and "head" in verdict and "shared-prompt" in verdict
    assert results(result.stdout) == ["ok"] * 5 and "ropout" not in result.stdout + result.stderr
    assert "sampling" in verdict and "5 of 5 calls by the sampler" in result.stdout
    assert all(words in result.stdout for words in ("grpo-fused", "whole step", "peak memory", "were replayed"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("script", "rules"),
    [("custom_rule/main.py", "rule my-loop-head"), extended("custom_grpo/train.py", "rule my-logprobs, rule my-loss")],
)
def test_the_examples_with_loops_of_their_own(verify, script, rules):
    _, verdict = verify("--steps", 2, EXAMPLES / script, TORCHDYNAMO_DISABLE=1)  # test_examples.py compiles it
    assert verdict.startswith("PASSED: the contract holds at every step") and verdict.endswith(f"{rules}.")


@pytest.mark.extended
def test_a_wrong_replacement_fails(verify, sft, tmp_path):
    result, verdict = verify("--rules", SCRIPTS / "wrong_head.py", *sft, "--max_grad_norm", "0.001", status=1)
    assert verdict.startswith("MISMATCH: at step 1, the gradient of ")
    assert float(re.search(r"by (\S+) times", verdict)[1]) == pytest.approx(100, rel=0.02)
    assert results(result.stdout) == ["OVER"] * 2
    assert "Training ended after 2 of the 5 steps" in result.stdout
    assert not list(tmp_path.iterdir())


def test_a_careless_script_passes_and_leaves_nothing(verify, tmp_path):
    (tmp_path / "out").mkdir()
    result, verdict = verify("--steps", 3, "--draws", 16, SCRIPTS / "careless_grpo.py", "--steps", "--help")
    assert verdict.startswith("PASSED") and results(result.stdout) == ["ok"] * 3
    assert "sampling" in verdict and "2 of 2 calls by the sampler" in result.stdout
    assert re.search(r"regrouping +ran", result.stdout) and "declined" not in result.stdout
    assert all(words in result.stdout for words in ("bound in bfloat16", "lora_dropout 0.3", "LoRA's B"))
    assert re.search("spread between draws .* ok", result.stdout) and "not tried" not in verdict
    assert ("the CUDA stream" in result.stdout) == torch.cuda.is_available()
    assert all(re.search(f"^{row} .* s .* s ", result.stdout, re.MULTILINE) for row in ("sampling", "update", "whole"))
    for side in "stock", "patched", "float32":
        said = re.findall(rf"^\[ ?\d+:\d\d\] {side}: (.*)(?<!still running)$", result.stderr, re.MULTILINE)
        assert said[:4] == ["loading", "step 1 of 3", "step 2 of 3", "step 3 of 3"]
        assert ("dropout, draws 9 to 16 of 16" in said) == (side != "float32")
    assert [path.name for path in tmp_path.rglob("*")] == ["out"]


@pytest.mark.extended
@pytest.mark.parametrize(
    "script",
    [("plain_grpo.py", "float32"), ("plain_grpo.py", "bfloat16"), ("sampling_loop.py",)],
    ids=["float32", "bfloat16", "own-loop"],
)
def test_the_sampler_alone_passes_and_claims_no_faster_update(verify, script):
    result, verdict = verify("--steps", 3, "--only", "sampling", SCRIPTS / script[0], *script[1:])
    assert verdict == "PASSED: the contract holds at every step, with sampling."
    assert all(words in result.stdout for words in ("3 of 3 calls by the sampler", "log-prob error", "whole step"))
    assert re.search("^update .* not patched$", result.stdout, re.MULTILINE)
    assert "decoding-strategy" not in result.stdout and "ropout" not in result.stdout + result.stderr


@pytest.mark.extended
def test_without_the_sampler_generate_is_compared_but_claims_no_speed_up(verify):
    result, verdict = verify("--skip", "sampling", SCRIPTS / "plain_grpo.py", "float32")
    assert verdict.startswith("PASSED") and "head" in verdict and "sampling" not in verdict
    assert "0 of 5 calls by the sampler" in result.stdout
    assert re.search("^sampling .* not patched$", result.stdout, re.MULTILINE)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("fault", "script", "reason"),
    [
        ("temperature", ("plain_grpo.py", "bfloat16"), "rows leave float32's tokens"),
        ("positions", ("sampling_loop.py",), "the log-probs are"),
        ("draw", ("sampling_loop.py",), "call 1 left torch's generator in another state"),
    ],
    ids=["temperature", "positions", "draw"],
)
def test_a_wrong_sampler_fails(verify, fault, script, reason):
    arguments = "--only", "sampling", "--rules", SCRIPTS / "wrong_samplers.py", SCRIPTS / script[0], *script[1:]
    result, verdict = verify(*arguments, status=1, SAMPLER_FAULT=fault)
    assert verdict.startswith("MISMATCH: in sampling, ") and reason in verdict
    assert results(result.stdout) == ["ok"] * 5


@pytest.mark.extended
@pytest.mark.parametrize(
    ("kinds", "named"),
    [
        ("lora neftune", "lora_dropout 0.05"),
        ("attention", "attention_dropout 0.1"),
        ("residual", "resid_dropout 0.1"),
        ("jitter", "jitter_noise 0.05"),
    ],
)
def test_dropout_and_noise_are_tried(verify, kinds, named):
    result, verdict = verify(SCRIPTS / "noisy_sft.py", *kinds.split())
    assert verdict.startswith("PASSED") and "not tried" not in verdict
    assert named in result.stdout and re.search("spread between draws .* ok", result.stdout)
    assert ("NEFTune was on" in result.stdout) == ("neftune" in kinds)


@pytest.mark.extended
@pytest.mark.parametrize("factor", [0, 2], ids=["missing", "doubled"])
def test_a_wrong_dropout_fails(verify, factor):
    arguments = "--draws", 64, "--rules", SCRIPTS / "wrong_dropout.py", SCRIPTS / "noisy_sft.py", "attention"
    result, verdict = verify(*arguments, status=1, DROPOUT_FACTOR=factor)
    assert verdict.startswith("MISMATCH: under dropout, ") and results(result.stdout) == ["ok"] * 2


@pytest.mark.extended
def test_a_step_that_overflows_is_made_up_for(verify):
    result, verdict = verify("--steps", 2, "--rules", EXAMPLES / "custom_rule/my_rules.py", SCRIPTS / "scaled_loop.py")
    assert "bound in float16" in result.stdout
    assert results(result.stdout) == ["skipped: the loss scale overflowed", "ok", "ok"]
    assert verdict.startswith("PASSED: the contract holds at 2 of 3 steps")


@pytest.mark.parametrize(
    ("source", "reason", "output"),
    [
        ("import broken", "the stock run exited with status 1", "KeyError: 'column'"),
        ("print('all done')", "ended before its first optimizer step", "all done"),
        extended(
            """
            import torch
            torch.seed()
            layer = torch.nn.Linear(4, 1)
            optimizer = torch.optim.SGD(layer.parameters())
            layer(torch.ones(4)).backward()
            optimizer.step()
            """,
            "does not repeat: a second stock run had other weights",
            "as stock again",
        ),
    ],
    ids=["crash", "no-step", "unrepeatable"],
)
def test_what_proves_nothing_does_not_pass(verify, tmp_path, source, reason, output):
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    (tmp_path / "broken.py").write_text("raise KeyError('column')")
    result, verdict = verify("train.py", status=2)
    assert verdict.startswith("INCONCLUSIVE") and reason in verdict
    assert output in result.stderr and "hooks.py" not in result.stderr


PROMPT_TUNING = """
    import peft, trl
    from tests.trainers import tiny

    args = trl.SFTConfig("out", max_steps=2, bf16=False, use_cpu=True, report_to="none")
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, data, tokenizer = tiny.model("llama"), tiny.dataset("SFT", 16), tiny.tokenizer()
    trl.SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer, peft_config=tuning).train()
"""


@pytest.mark.extended
@pytest.mark.parametrize(
    ("options", "status", "expected"),
    [
        ([], 2, "INCONCLUSIVE: the training pass ran as stock: .*virtual tokens.* Only dataset ran"),
        (["--strict"], 2, "INCONCLUSIVE: .* strict mode stopped the patched run, because .*virtual tokens"),
        (["--only", "dataset"], 0, "PASSED: .* with dataset"),
    ],
    ids=["plain", "strict", "only-dataset"],
)
def test_a_training_pass_that_runs_as_stock_claims_no_speed_up(verify, tmp_path, options, status, expected):
    (tmp_path / "train.py").write_text(textwrap.dedent(PROMPT_TUNING))
    result, verdict = verify(*options, "train.py", status=status)
    assert re.match(expected, verdict) and "patched is" not in result.stdout


ONE_STEP = """
    import torch
    layer = torch.nn.Linear(4, 1)
    layer.noise = torch.nn.Dropout(0.2)
    optimizer = torch.optim.SGD(layer.parameters())
    import loop
    loop.loss(layer).backward()
    optimizer.step()
"""
RULE = """
import patchkit
rule = patchkit.Rule(name="mine", feature="mine", module="loop", function="loss", patch="- {}\\n+ {}")
patchkit.RL_REPLACEMENTS.add_rule(rule)
"""


@pytest.mark.parametrize(
    ("rules", "status", "expected"),
    [
        (RULE.format("$x.sum()", "$x.mean()"), 1, "MISMATCH: at step 1, the gradient of weight"),
        extended(RULE.format("$x.sum()", "$x.sum(1).sum()"), 0, "PASSED: .* rule mine. Dropout was not tried."),
        extended(RULE.format("$x.mean()", "$x.sum()"), 2, "INCONCLUSIVE: .* because rule mine does not apply"),
        extended(RULE.format("$x.sum()", "$x.total()"), 1, "MISMATCH: the patched run exited with status 1"),
        extended("\nimport absent", 2, "Error: cannot load --rules .*mine.py, line 2: ModuleNotFoundError"),
    ],
    ids=["wrong", "right", "declined", "crash", "broken"],
)
def test_only_a_fault_of_the_training_is_a_mismatch(tmp_path, rules, status, expected):
    files = {"train.py": ONE_STEP, "mine.py": rules, "loop.py": "def loss(layer):\n    return layer.weight.sum()\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(textwrap.dedent(text))
    result = run(
        ["-m", "patchkit", "verify", "--strict", "--rules", "mine.py", "train.py"], status=status, cwd=tmp_path
    )
    assert re.match(expected, (result.stdout or result.stderr).splitlines()[-1])
