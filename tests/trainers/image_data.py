"""Data with pictures, and the rest of the set-up of a scenario in image_scenarios.py."""

import random
import re

import datasets
import numpy as np
import torch
from trl.trainer import sft_trainer

from tests.trainers import tiny, vision
from tests.trainers.scenarios import SAMPLERS

# The seed, and the tokens down and across. "a" has the pixel values of "A" under another grid.
PICTURES = {"A": (0, 2, 3), "a": (0, 3, 2), "B": (1, 2, 3), "C": (2, 3, 3), "D": (3, 1, 2)}
# A row is the number of its text, its pictures, and "=" if its group's rewards are tied. Four make a step of GRPO or
# RLOO, or a micro-batch of DPO or SFT. In GRPO's second step only tied groups have pictures. DPO's third has none.
MIXED = "0A 0a 0B 1B  2C= 2 3DA= 3  4AB 4AC= 5B 6B  7CC 7C 8 8D  9 10"
TABLES = dict.fromkeys(("mixed", "chats"), MIXED) | {
    "apart": "0A 0a 0B 1B  2C= 4AB 4AA 3DA  7 8 9 10",  # GRPO fails on a mix, if it calls `generate`
    "swapped": MIXED.replace("0A 0a 0B", "0B 0a 0A"),
    "one-grid": MIXED.replace("a", "A"),
    "illustrated": "0A 0a 0B 1B  2C= 2D 3DA= 3D  4AB 4AC 5B 6B  7CC 7C 8A= 8D",
    "one-each": "0A 0a 0B 1B  2C= 2D 3A= 3D  4A 4C 5B 6B",
}
EVALUATED = "0A 0B 1A 1a"
TOWER = re.compile(r"\.(visual|vision_tower|vision_model)\.(?!.*merger)")
PROJECTOR = re.compile(r"merger|multi_modal_projector|embed_vision")


def _words(seed):
    rng = random.Random(seed)
    return "".join(f" w{rng.randrange(5, tiny.VOCABULARY)}" for _ in range(rng.randint(2, 9)))


def _row(scenario, number, entry):
    text, letters, tie = re.fullmatch(r"(\d+)([a-zA-Z]*)(=?)", entry).groups()
    pictures = [vision.picture(scenario.model, *PICTURES[letter]) for letter in letters]
    content = _words(text)
    if scenario.rows in ("video", "audio"):
        frames, sound = [pictures[0], pictures[0].rotate(180)], np.resize(pictures[0], 300 * pictures[0].height) / 255
        medium = frames if scenario.rows == "video" else sound
        content = [{"type": scenario.rows, scenario.rows: medium}, {"type": "text", "text": content}]
        pictures = []
    system = [{"role": "system", "content": _words("system")}] if text in ("4", "6") else []
    row = {"prompt": [*system, {"role": "user", "content": content}], "images": pictures}
    for column in {"DPO": ("chosen", "rejected"), "SFT": ("completion",)}.get(scenario.trainer, ()):
        row[column] = [{"role": "assistant", "content": _words(f"{column} {number}")}]
    if scenario.trainer == "SFT" and scenario.rows in (
        "chats",
        "one-each",
        "video",
        "audio",
    ):  # the loss is on every token
        return {"messages": row["prompt"] + row["completion"], "images": pictures}
    return row | ({"is_tied": bool(tie)} if scenario.trainer in ("GRPO", "RLOO") else {})


def _dataset(scenario, table):
    rows = [_row(scenario, number, entry) for number, entry in enumerate(table.split())]
    if scenario.rows not in ("video", "audio"):
        return datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image()))
    numbers = datasets.Dataset.from_dict({"prompt": range(len(rows))})  # Arrow would make lists of the arrays
    return numbers.with_transform(lambda batch: {key: [rows[n][key] for n in batch["prompt"]] for key in rows[0]})


def reward(completion_ids, is_tied, **_):
    """In the first group, one row is at the mean."""
    untied = [0.0, 0.5, 0.625, 0.875] + [sum(ids) % 7 / 7 + row / 100 for row, ids in enumerate(completion_ids[4:])]
    return [0.5 if tie else value for tie, value in zip(is_tied, untied, strict=True)]


def _collator(processor, is_causal):
    collate = sft_trainer.DataCollatorForVisionLanguageModeling(processor, completion_only_loss=True)
    return lambda rows: {k: v * 0 if is_causal and "token_type" in k else v for k, v in collate(rows).items()}


def set_up(scenario, setup, config):
    torch.backends.cudnn.allow_tf32 = False  # or a patch's rounding could depend on how many images there are
    model, processor = setup["model"], vision.processor(scenario.model)
    setup["processing_class"] = processor
    if scenario.trainer in SAMPLERS and not scenario.pads_right:  # as TRL asks
        processor.tokenizer.padding_side = "left"
    if scenario.rows != "text":
        table = TABLES["one-each" if scenario.rows in ("video", "audio") else scenario.rows]
        copies = 1 if scenario.precision is None else 4  # or one row's luck decides
        setup["train_dataset"] = _dataset(scenario, " ".join([table] * copies))
        setup["eval_dataset"] = _dataset(scenario, EVALUATED)
        setup |= {"reward_funcs": reward} if "reward_funcs" in setup else {}
    if "generation_kwargs" in config:
        config["generation_kwargs"]["suppress_tokens"] = vision.PLACEHOLDERS
    for name, parameter in model.named_parameters() if scenario.frozen else ():
        if TOWER.search(name) or ("projector" in scenario.frozen and PROJECTOR.search(name)):
            parameter.requires_grad_(False)
    if scenario.is_causal or scenario.twist == "bare_trainer":
        setup["data_collator"] = _collator(processor, scenario.is_causal)
    if scenario.by_name:
        setup["model"] = model.name_or_path
