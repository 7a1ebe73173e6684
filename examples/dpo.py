"""DPO with LoRA: teach a chat model to prefer the answer that comes to the point. It needs peft."""

import patchkit

patchkit.patch_all()

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="Qwen/Qwen3-0.6B", help="a Hub name or a local folder")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--output", default="dpo", help="the folder for the adapter")
args = parser.parse_args()

PADDING = "What a great question! Time can be measured in many units, and I would be delighted to help. It is"
rows = [
    {
        "prompt": [{"role": "user", "content": f"How many {small} are there in {count} {large}?"}],
        "chosen": [{"role": "assistant", "content": f"{count * factor} {small}."}],
        "rejected": [{"role": "assistant", "content": f"{PADDING} {count * factor} {small}."}],
    }
    for count in range(2, 80)
    for small, large, factor in [("minutes", "hours", 60), ("days", "weeks", 7), ("months", "years", 12)]
]

on_gpu = torch.cuda.is_available()
bf16 = on_gpu and torch.cuda.is_bf16_supported()
try:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16 if bf16 else torch.float32)
except (OSError, ValueError) as error:
    parser.error(f"cannot load {args.model}: {error}")

trainer = DPOTrainer(
    model=model,  # with its adapter switched off, it is also the reference
    args=DPOConfig(
        output_dir=args.output,
        max_steps=args.steps,
        per_device_train_batch_size=8,
        learning_rate=2e-5,
        bf16=bf16,
        use_cpu=not on_gpu,
        logging_steps=5,
        report_to="none",
    ),
    train_dataset=Dataset.from_list(rows),
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
print(patchkit.report())
