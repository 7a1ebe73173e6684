import json

import pytest

from tests.trainers import tiny


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    for part in tiny.tokenizer(), tiny.model("llama"):
        part.save_pretrained(folder)
    return folder


@pytest.fixture
def sft(model_folder, tmp_path_factory, monkeypatch):
    """A command line for TRL's own SFT script, in float32."""
    data = tmp_path_factory.mktemp("data")
    (data / "train.jsonl").write_text("\n".join(map(json.dumps, tiny.dataset("SFT", 24))))
    monkeypatch.setenv("HF_HOME", str(tmp_path_factory.mktemp("home")))
    options = "--output_dir out --per_device_train_batch_size 4 --max_steps 2 --use_cpu --bf16 false --report_to none"
    return ["-m", "trl.scripts.sft", "--model_name_or_path", model_folder, "--dataset_name", data, *options.split()]
