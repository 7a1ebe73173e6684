"""GRPO with a temperature and truncation, in the dtype that the argument names."""

import sys

import torch
import trl

from tests.trainers import tiny

config = trl.GRPOConfig(
    "out",
    per_device_train_batch_size=16,
    num_generations=4,
    max_completion_length=24,
    temperature=0.7,
    top_p=0.95,
    bf16=sys.argv[1] == "bfloat16",
    use_cpu=not torch.cuda.is_available(),
    report_to="none",
)
model = tiny.model("llama").to(getattr(torch, sys.argv[1]))
trl.GRPOTrainer(model, tiny.reward, config, tiny.dataset("GRPO", 32), processing_class=tiny.tokenizer()).train()
