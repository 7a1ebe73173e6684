"""QLoRA: teach a 4-bit chat model to turn orders into JSON. It needs peft and bitsandbytes."""

import patchkit

patchkit.patch_all()

import argparse
import itertools
import json

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="Qwen/Qwen3-4B-Instruct-2507", help="a Hub name or a local folder")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--output", default="qlora-sft", help="the folder for the adapter")
args = parser.parse_args()

rows = [
    {
        "prompt": [{"role": "user", "content": f"Please send {count} {item} to our office in {city}."}],
        "completion": [{"role": "assistant", "content": json.dumps({"item": item, "count": count, "city": city})}],
    }
    for count, item, city in itertools.product(
        range(2, 30), ["chairs", "desk lamps", "boxes of printer paper"], ["Oslo", "Buenos Aires", "Nairobi"]
    )
]

on_gpu = torch.cuda.is_available()
bf16 = on_gpu and torch.cuda.is_bf16_supported()
dtype = torch.bfloat16 if bf16 else torch.float32
four_bit = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
)
try:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, quantization_config=four_bit)
except (ImportError, OSError, ValueError) as error:
    parser.error(f"cannot load {args.model}: {error}")

trainer = SFTTrainer(
    model=model,
    args=SFTConfig(
        output_dir=args.output,
        max_steps=args.steps,
        per_device_train_batch_size=8,
        learning_rate=2e-4,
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
