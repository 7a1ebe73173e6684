"""GRPO with a tool: teach a chat model to look up what it cannot know. It needs peft and transformers 5.13."""

import patchkit

patchkit.patch_all()

import argparse
import random
import re
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import supports_tool_calling

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="Qwen/Qwen3-0.6B", help="a Hub name or a local folder")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--output", default="grpo-tools", help="the folder for the adapter")
args = parser.parse_args()

STOCK = dict(enumerate(random.Random(0).choices(range(100, 1000), k=256)))


def count_items(shelf: int) -> int:
    """Count the items on one shelf of the warehouse.

    Args:
        shelf: The shelf's number.
    """
    return STOCK[shelf]


def correct(completions: list[list[dict[str, Any]]], answer: list[int], **_: Any) -> list[float]:
    """1 if the model, and not the tool, has the last word, and its last number is the answer."""
    replies = [turns[-1].get("content") or "" if turns[-1]["role"] == "assistant" else "" for turns in completions]
    return [float(re.findall(r"\d+", text)[-1:] == [str(count)]) for text, count in zip(replies, answer, strict=True)]


def one_call(completions: list[list[dict[str, Any]]], **_: Any) -> list[float]:
    return [0.2 * (sum(turn["role"] == "tool" for turn in turns) == 1) for turns in completions]


rows = [
    {
        "prompt": [{"role": "user", "content": f"How many items will shelf {shelf} have if I take 7?"}],
        "answer": count - 7,
    }
    for shelf, count in STOCK.items()
]

on_gpu = torch.cuda.is_available()
bf16 = on_gpu and torch.cuda.is_bf16_supported()
try:
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16 if bf16 else torch.float32)
except (OSError, ValueError) as error:
    parser.error(f"cannot load {args.model}: {error}")
if not supports_tool_calling(tokenizer):
    parser.error(f"the chat template of {args.model} has no tool calls")

trainer = GRPOTrainer(
    model=model,
    args=GRPOConfig(
        output_dir=args.output,
        max_steps=args.steps,
        per_device_train_batch_size=32 if on_gpu else 8,
        num_generations=8,
        max_completion_length=128,
        max_tool_calling_iterations=2,
        chat_template_kwargs={"enable_thinking": False},
        learning_rate=2e-5,
        bf16=bf16,
        use_cpu=not on_gpu,
        logging_steps=1,
        report_to="none",
    ),
    tools=[count_items],
    reward_funcs=[correct, one_call],
    train_dataset=Dataset.from_list(rows),
    processing_class=tokenizer,
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
print(patchkit.report())
