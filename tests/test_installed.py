"""The commands of the guide's first page, read from it, in a new environment outside the checkout."""

import json
import os
import re
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.test_examples import FENCED, GRPO
from tests.trainers import tiny

PAGE = (ROOT / "docs" / "guide" / "start.md").read_text()
BLOCKS = FENCED.findall(PAGE)


def block(language):
    return "".join(text for each, text in BLOCKS if each == language)


@pytest.fixture
def shell(tmp_path):
    """It borrows the packages of this environment, apart from patchkit."""
    venv.create(tmp_path / "env", with_pip=True, symlinks=True)
    (borrowed := tmp_path / "site-packages").mkdir()  # under another name, dill would pickle its modules whole
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "patchkit" not in path.name:
            (borrowed / path.name).symlink_to(path)
    (next(tmp_path.glob("env/lib/*/site-packages")) / "borrowed.pth").write_text(str(borrowed))
    (tmp_path / "work").mkdir()
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "TRITON"))}
    variables |= {"PATH": f"{tmp_path / 'env' / 'bin'}{os.pathsep}{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    variables |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "home")}

    def run(command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        result = subprocess.run(command, shell=True, cwd=tmp_path / "work", env=variables, **pipes)
        assert result.returncode == 0, f"{command}\n{result.stdout}"
        return result.stdout

    return run


def bring_a_readers_files(folder):
    """Folders stand in for the Hub's model and data, under the same names."""
    (folder / "train.py").write_text(GRPO.read_text().replace("patchkit.patch_all()", ""))
    (folder / "sft.yaml").write_text(block("yaml"))
    for part in tiny.tokenizer(), tiny.model("llama"):
        part.save_pretrained(folder / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    (data := folder / "trl-lib" / "Capybara").mkdir(parents=True)
    (data / "train.jsonl").write_text("\n".join(map(json.dumps, tiny.dataset("GKD", 80))))


@pytest.mark.extended
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_guides_commands_work_as_written(source, shell, tmp_path):
    for command in re.findall(r"`(pip [^`]+)`", re.search(rf"^\| A {source}.*", PAGE, re.MULTILINE)[0]):
        shell(command.replace("URL", ROOT.as_uri()).replace("--no-deps .", f"--no-deps {ROOT}"))
    found = shell("command -v patchkit && python -c 'import patchkit; print(patchkit.__file__)'").splitlines()
    assert [path.startswith(str(tmp_path / "env")) for path in found] == [True, True]

    bring_a_readers_files(tmp_path / "work")
    commands = [*block("sh").splitlines(), *re.findall(r"^\$ (.*)", block("diff"), re.MULTILINE)]
    outputs = {command: shell(command) for command in [*commands, *re.findall(r"`(patchkit check)`", PAGE)]}

    def output_of(start):
        found = [output for command, output in outputs.items() if command.startswith(f"patchkit {start}")]
        assert found
        return found

    assert all("GiB" in output for output in output_of("explain"))
    assert all("PASSED" in output for output in output_of("verify"))
    assert all(re.search(r"sampling +GRPOTrainer +sampling +ran", output) for output in output_of("run --report"))
    assert all(block("text") in output for output in output_of("run --report"))
    assert all(re.search("patchkit: SFTTrainer .* On: fused head, packing", output) for output in output_of("run trl"))
    assert (tmp_path / "work" / "sft" / "model.safetensors").is_file()
    shown = [line for line in block("diff").splitlines() if line[0] in "+-"]
    assert set(shown) <= set(output_of("diff")[0].splitlines())
    assert "applied" in output_of("check")[0]
