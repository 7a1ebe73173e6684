"""Teach a small chat model to add, with GRPO. Apart from the report at the end, patchkit is the first two lines."""

import patchkit

patchkit.patch_all()

import argparse
import random
import re
import sys
import tempfile
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.trainer_callback import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


def sums(count: int) -> Dataset:
    rng = random.Random(0)
    pairs = [(rng.randint(1, 20), rng.randint(1, 20)) for _ in range(count)]
    questions = [f"What is {a} + {b}? Answer with the number only." for a, b in pairs]
    prompts = [[{"role": "user", "content": question}] for question in questions]
    return Dataset.from_dict({"prompt": prompts, "answer": [a + b for a, b in pairs]})


def correct(completions: list[list[dict[str, str]]], answer: list[int], **_: Any) -> list[float]:
    """1 if the last number in the reply is the sum."""
    numbers = [re.findall(r"\d+", completion[0]["content"]) for completion in completions]
    return [float(found[-1:] == [str(total)]) for found, total in zip(numbers, answer, strict=True)]


def brief(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    """Up to 0.2 for saying little else."""
    return [0.2 / (1 + len(completion[0]["content"]) / 50) for completion in completions]


class Progress(TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "reward" in logs:
            figures = f"reward {logs['reward']:.2f}  correct {logs['rewards/correct/mean']:4.0%}"
            print(
                f"step {state.global_step:3}/{state.max_steps}  {figures}  grad norm {logs['grad_norm']:.2f}",
                flush=True,
            )


def train(arguments: list[str], *callbacks: TrainerCallback) -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a local folder")
    parser.add_argument("--steps", type=int, default=60 if on_gpu else 16, help="default: 60 on a GPU, 16 on a CPU")
    parser.add_argument("--save", metavar="FOLDER", help="keep the trained model here")
    args = parser.parse_args(arguments)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {args.model}. With no network, give a local folder with --model.\n{error}")
    if tokenizer.chat_template is None:
        parser.error(f"{args.model} has no chat template; choose an instruction-tuned model")

    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            output_dir=scratch,
            max_steps=args.steps,
            per_device_train_batch_size=64 if on_gpu else 16,
            num_generations=8,
            max_completion_length=64 if on_gpu else 16,
            learning_rate=1e-5,
            bf16=on_gpu and torch.cuda.is_bf16_supported(),
            use_cpu=not on_gpu,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            model=model,
            args=config,
            reward_funcs=[correct, brief],
            train_dataset=sums(512),
            processing_class=tokenizer,
            callbacks=[Progress(), *callbacks],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        if args.save:
            trainer.save_model(args.save)


if __name__ == "__main__":
    train(sys.argv[1:])
    print(f"\n{patchkit.report()}")
