"""Teach a tiny LLaVA to name the colour of a square, with GRPO. It runs on a CPU, and downloads nothing."""

import patchkit

patchkit.patch_all()

import argparse
import random
import tempfile
from typing import Any

import tokenizers
import transformers
from datasets import Dataset
from PIL import Image
from transformers.trainer_callback import PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

COLOURS = ["red", "green", "blue", "yellow"]
QUESTION = "what colour is the square"
WORDS = ["<pad>", "<eos>", "<image>", *QUESTION.split(), *COLOURS]
SIDE, PATCH = 32, 8  # so a picture is 16 tokens
TEMPLATE = "{% for m in messages %}{% for part in m.content %}{{ part.text or '<image>' }} {% endfor %}{% endfor %}"


def squares(count: int) -> Dataset:
    """Every prompt has the same text, so only its picture tells the answer."""
    rng, rows = random.Random(0), []
    for colour in rng.choices(COLOURS, k=count):
        picture, left, top = Image.new("RGB", (SIDE, SIDE), "grey"), rng.randrange(12), rng.randrange(12)
        picture.paste(colour, (left, top, left + 20, top + 20))
        rows.append({"prompt": [{"role": "user", "content": QUESTION}], "image": picture, "answer": colour})
    return Dataset.from_list(rows)


def correct(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    return [float(each[0]["content"] == colour) for each, colour in zip(completions, answer, strict=True)]


def new_processor() -> Any:
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "<eos>", "extra_special_tokens": {"image_token": "<image>"}}
    return transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size=SIDE, crop_size=SIDE),
        transformers.PreTrainedTokenizerFast(tokenizer_object=core, padding_side="left", **special),
        patch_size=PATCH,
        chat_template=TEMPLATE,
    )


def new_model() -> Any:
    transformers.set_seed(0)
    sizes: dict[str, float] = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    sizes |= {"initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(
        "llava",
        text_config=sizes | {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1},
        vision_config=sizes | {"image_size": SIDE, "patch_size": PATCH},
        image_token_index=WORDS.index("<image>"),
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


class Progress(TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if "reward" in logs:
            print(f"step {state.global_step:3}/{state.max_steps}  correct {logs['reward']:4.0%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30, help="default: 30")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            output_dir=scratch,
            max_steps=args.steps,
            per_device_train_batch_size=32,
            gradient_accumulation_steps=2,
            num_generations=8,
            max_completion_length=1,
            learning_rate=1e-3,
            bf16=False,
            use_cpu=True,
            logging_steps=min(10, args.steps),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            model=new_model(),
            args=config,
            reward_funcs=correct,
            train_dataset=squares(512),
            processing_class=new_processor(),
            callbacks=[Progress()],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    print(f"\n{patchkit.report()}")


if __name__ == "__main__":
    main()
