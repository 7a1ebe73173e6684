"""Explain scenarios in this process, each told as a user would tell it: a config.json and a YAML file.

python -m tests.trainers.explainer explained OUTPUT_FOLDER SCENARIO...
"""

import copy
import json
import os
import sys
import tempfile
from pathlib import Path

from patchkit.cli.explain import answer_to
from patchkit.cli.explanation import process
from patchkit.cli.explanation.job import InputError

process.isolate()

import peft  # noqa: E402
import torch  # noqa: E402
import trl  # noqa: E402
import yaml  # noqa: E402

from tests.trainers import tiny  # noqa: E402
from tests.trainers.factory import WITH_TEACHER  # noqa: E402
from tests.trainers.scenarios import SAMPLERS, SCENARIOS  # noqa: E402

# LoRA's options that TRL's ModelConfig has. A scenario with others is told as an adapter's folder.
LORA = {name: f"lora_{name}" for name in ("r", "target_modules", "modules_to_save", "task_type")}
LORA |= {name: name for name in ("lora_alpha", "use_dora", "use_rslora")}


def told(scenario, folder):
    """The model's folder and the fields, which are those that `factory.build` sets."""
    model, is_reward = folder / "model", scenario.trainer == "Reward"
    tiny.model(scenario.model, reward=is_reward).config.save_pretrained(model)
    fields = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "eval_strategy": "epoch"}
    fields |= {"bf16": scenario.precision == "bf16", "fp16": scenario.precision == "fp16"}
    fields |= {"dtype": "bfloat16" if fields["bf16"] else "float32", "attn_implementation": scenario.attention}
    if scenario.trainer in SAMPLERS:
        fields["max_new_tokens" if scenario.trainer in ("GKD", "OnlineDPO") else "max_completion_length"] = 8
    if scenario.trainer in ("GRPO", "RLOO"):
        fields |= {"num_generations": 4, "generation_kwargs": {"sequence_bias": [[[tiny.EOS], 1.5]]}}
    if scenario.trainer in WITH_TEACHER:
        tiny.model("tied", hidden_size=48, num_hidden_layers=1).config.save_pretrained(folder / "teacher")
        fields["teacher_model_name_or_path"] = str(folder / "teacher")
    if scenario.lora is not None:
        lora = {"r": 4, "target_modules": ["q_proj", "v_proj", "down_proj"]}
        lora |= {"task_type": "SEQ_CLS" if is_reward else "CAUSAL_LM"} | scenario.lora
        if lora.keys() <= LORA.keys():
            fields |= {"use_peft": True, "lora_dropout": 0.0} | {LORA[name]: value for name, value in lora.items()}
        else:
            peft.LoraConfig(**lora, base_model_name_or_path=str(model)).save_pretrained(model := folder / "adapter")
    return model, fields | copy.deepcopy(scenario.config)


def explained(scenario, folder):
    model, fields = told(scenario, folder)
    (config := folder / "config.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(fields))))
    trainer = "Trainer" if scenario.twist == "plain_trainer" else scenario.trainer
    try:
        with process.quiet():
            answer = answer_to(str(model), {}, trainer, config, os.environ["EXPLAINED_GPU"], 80, prompt_length=9)
    except InputError as error:
        return {"error": str(error)}
    return {"paths": [(p.feature, p.stage, p.status, p.backend or p.code) for p in answer.paths]}


if __name__ == "__main__":
    for name in sys.argv[3:]:
        with tempfile.TemporaryDirectory() as scratch:
            result = explained(SCENARIOS[name], Path(scratch)) | {"trl": trl.__version__}
        torch.save(result, Path(sys.argv[2], f"{name}.0.pt"))
