import re

import pytest

from tests.support import ROOT, extended, run
from tests.trainers import tiny

GRPO = ROOT / "examples" / "grpo_sums.py"


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    tiny.model("llama").save_pretrained(folder)
    return folder


def assert_trained(output):
    assert "step   2/2" in output
    assert "grad norm 0.00" not in output
    rows = [line.split() for line in output.splitlines() if "GRPOTrainer" in line]
    assert [row[3:5] for row in rows if row[0] in ("head", "packing")] == [["ran", "2"]] * 2


def test_grpo_on_a_local_model(model_folder, tmp_path):
    assert_trained(run([GRPO, "--model", model_folder, "--steps", 2, "--save", "saved"], cwd=tmp_path).stdout)
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
    assert (tmp_path / "saved" / "model.safetensors").is_file()


def test_grpo_names_a_model_that_it_cannot_load(tmp_path):
    assert f"cannot load {tmp_path}" in run([GRPO, "--model", tmp_path], status=2).stderr


def test_grpo_from_an_installed_wheel(model_folder, tmp_path):
    run(["-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT])
    run(["-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")])
    script = f"import patchkit, runpy; print(patchkit.__file__); runpy.run_path({str(GRPO)!r}, run_name='__main__')"
    output = run(["-c", script, "--model", model_folder, "--steps", 2], tmp_path / "site", cwd=tmp_path).stdout
    assert output.startswith(str(tmp_path / "site"))
    assert_trained(output)


def test_a_custom_rule():
    folder = ROOT / "examples" / "custom_rule"
    output = run([folder / "main.py"]).stdout
    assert 'RL_REPLACEMENTS["fused_logprobs"](head, hidden, targets)' in output
    stock, patched = (float(part.split()[-1]) for part in output.partition("loss: ")[2].splitlines()[0].split(","))
    assert patched == pytest.approx(stock, abs=2e-4)
    assert (
        "-    logits = head(hidden)"
        in run(["-m", "patchkit", "diff", "my_loop", "--rules", folder / "my_rules.py"]).stdout
    )


@pytest.mark.parametrize("compiled", [False, extended(True)])
def test_a_custom_grpo_loop_gives_trls_gradient_and_learns(compiled):
    folder = ROOT / "examples" / "custom_grpo"
    output = run([folder / "train.py"], TORCHDYNAMO_DISABLE=int(not compiled)).stdout
    assert "return grpo_compute_loss_slow(" in output
    differences = dict(re.findall(r"(\w+): the gradient differs from TRL's by (\S+)", output))
    assert list(differences) == ["grpo_compute_loss_slow", "EfficientGRPO", "grpo_accumulated_loss"]
    assert all(float(difference) < 1e-5 for difference in differences.values())
    first, last = map(float, re.findall(r"reward (\S+)", output))
    assert first < 0.7 and last > 0.9
    diff = run(["-m", "patchkit", "diff", "grpo_loop", "--rules", folder / "grpo_rules.py"]).stdout
    assert "+@torch.compile(dynamic=True)\n+def grpo_compute_loss_slow(" in diff
    assert 'RL_REPLACEMENTS["selective_log_softmax"](logits, batch["completion_ids"])' in diff
