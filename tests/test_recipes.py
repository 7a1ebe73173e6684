"""The recipes and the notebook in examples/, on a tiny model."""

import importlib.resources
import importlib.util
import json
import re

import pytest
import tokenizers
import torch
import transformers

from tests.support import ROOT, installed, python, run
from tests.trainers import tiny

EXAMPLES = ROOT / "examples"
CALL = '<tool_call>\n{"name": "count_items", "arguments": {"shelf": 3}}\n</tool_call>'


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """A token a byte, and Qwen3's template. One token is a whole tool call, and the model favours that and the end."""
    folder, level = tmp_path_factory.mktemp("chat"), tokenizers.pre_tokenizers.ByteLevel
    words = ["<pad>", "<|im_end|>", *sorted(level.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(words)}, []))
    core.pre_tokenizer, core.decoder = level(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token=words[0], eos_token=words[1])
    tokenizer.add_tokens([CALL])
    tokenizer.chat_template = (importlib.resources.files("trl") / "chat_templates" / "qwen3.jinja").read_text("utf-8")
    model = tiny.model("blocks", vocab_size=len(tokenizer))
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 100.0
        model.lm_head.weight[:, 0] = 0.0
        model.lm_head.weight[[tiny.EOS, -1], 0] = 0.7
    for part in tokenizer, model:
        part.save_pretrained(folder)
    return folder


def ran(output):
    """The features that the printed report has as run, none of which may also be declined."""
    rows = re.findall(r"^([\w-]+) +\w+Trainer .*? (ran|declined) +\d", output, re.MULTILINE)
    assert not [row for row in rows if row[1] == "declined"], output
    return {feature for feature, _ in rows}


def train(recipe, model, folder, *paths):
    output = run(
        [EXAMPLES / recipe, "--model", model, "--steps", 2, "--output", "out"], *paths, cwd=folder, forked=True
    )
    assert (folder / "out" / "adapter_model.safetensors").is_file()
    return output.stdout


def test_qlora_sft(chat_model, tmp_path):
    paths = [] if importlib.util.find_spec("bitsandbytes") else [installed("bitsandbytes==0.50.2")]
    assert {"dataset", "head", "packing"} <= ran(train("qlora_sft.py", chat_model, tmp_path, *paths))


def test_dpo(chat_model, tmp_path):
    assert {"head", "packing", "shared-prompt"} <= ran(train("dpo.py", chat_model, tmp_path))


def test_grpo_with_tools(chat_model, tmp_path):
    output = train("grpo_tools.py", chat_model, tmp_path)
    assert {"head", "packing", "shared-prompt", "sampling"} <= ran(output)
    assert max(map(float, re.findall(r"'tools/call_frequency': '?([\d.]+)", output))) > 0
    assert set(map(float, re.findall(r"'tools/failure_frequency': '?([\d.]+)", output))) == {0}


@pytest.mark.extended
@pytest.mark.parametrize("recipe", ["qlora_sft.py", "dpo.py", "grpo_tools.py"])
def test_a_recipe_names_a_model_that_it_cannot_load(recipe, tmp_path):
    assert f"cannot load {tmp_path}" in run([EXAMPLES / recipe, "--model", tmp_path], status=2, forked=True).stderr


def test_the_notebook_stores_no_outputs():
    cells = json.loads((EXAMPLES / "grpo.ipynb").read_text())["cells"]
    stored = [(cell["outputs"], cell["execution_count"]) for cell in cells if cell["cell_type"] == "code"]
    assert stored and stored == [([], None)] * len(stored)


@pytest.mark.extended
def test_the_notebooks_cells_run(chat_model, tmp_path):
    program = ["import subprocess, sys"]
    for cell in json.loads((EXAMPLES / "grpo.ipynb").read_text())["cells"]:
        source = "".join(cell["source"]) if cell["cell_type"] == "code" else ""
        program.append(re.sub(r"^!(.*)", r"subprocess.run(f'{sys.executable} -m \1', shell=True, check=True)", source))
        if "parameters" in cell["metadata"].get("tags", ()):
            program.append(f"MODEL, STEPS = {str(chat_model)!r}, 2")
    output = python("\n".join(program), cwd=tmp_path).stdout
    assert {"head", "packing", "shared-prompt", "sampling"} <= ran(output.partition("Reward by step: ")[2])
    assert re.search(r"^Reward by step: \S+ \S+$", output, re.MULTILINE) and "\nReply:" in output
