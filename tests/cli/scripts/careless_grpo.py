"""All that could spoil a comparison or leave something behind: run in bfloat16, with LoRA, off-policy."""
# ruff: noqa: E402

import atexit
import os
import random
import sys
from pathlib import Path

assert not {"torch", "huggingface_hub"} & set(sys.modules), "too late for a script to set HF_HOME or choose a GPU"
assert sys.argv[1:] == ["--steps", "--help"]

import huggingface_hub
import peft
import torch
import transformers
import trl

from patchkit.replacements.overrides import loss_overrides, micro_batch_watcher
from tests.trainers import tiny


def unrepeatable(completions, **_):
    return [random.SystemRandom().random() for _ in completions]


class Saver(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        model.save_pretrained("callback")
        torch.save(model.state_dict(), "weights.pt")
        control.should_save = True
        assert not any(loss_overrides(trainer)) and not micro_batch_watcher(trainer), "no micro-batch would start early"


class Tracker(transformers.integrations.TensorBoardCallback):
    def __init__(self):
        Path("tracked").touch()


atexit.register(Path("at-exit").touch)
tokenizer = tiny.tokenizer()
tokenizer.save_pretrained("out")
assert huggingface_hub.create_repo("someone/model").repo_id == "someone/model"  # offline, a real call would raise
huggingface_hub.upload_folder(repo_id="someone/model", folder_path="out")
model = transformers.AutoModelForCausalLM.from_config(tiny.model("llama").config, dtype=torch.bfloat16)
config = trl.GRPOConfig(
    "out",
    per_device_train_batch_size=16,
    gradient_accumulation_steps=2,
    num_generations=4,
    num_iterations=2,
    max_completion_length=8,
    epsilon=1.0,  # a clip that rounding can tip a token over makes the error a matter of luck
    beta=0.1,
    warmup_steps=10,
    bf16=True,
    use_cpu=not torch.cuda.is_available(),
    logging_steps=1,
    save_steps=1,
    log_completions=True,
    push_to_hub=True,
    report_to="tensorboard",
)
trainer = trl.GRPOTrainer(
    model,
    unrepeatable,
    config,
    tiny.dataset("GRPO", 32).shuffle(),
    processing_class=tokenizer,
    peft_config=peft.LoraConfig(r=4, lora_dropout=0.3, target_modules="all-linear"),
    callbacks=[Saver(), Tracker],
)
try:
    trainer.train()
finally:
    os.mkdir("finally")
