"""`worker`, with GRPO and RLOO scenarios whose micro-batches differ widely in their token counts."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

from packaging.version import Version

from tests.trainers import worker  # isort: skip - it patches before anything imports TRL
from tests.trainers import tiny, twists
from tests.trainers.scenarios import ONLINE

POSITIONS = []
SKIPPED = None if Version(worker.trl.__version__) >= Version("1.20") else -4.0  # older releases need a log-prob
SETTINGS = ONLINE | {"gradient_accumulation_steps": 4, "mask_truncated_completions": True, "epsilon": 0.02}
SAMPLER = {"vllm_importance_sampling_mode": "token_truncate", "vllm_importance_sampling_clip_max": 1.2}
CHANGES = {
    "tokens": {},
    "sequences": {"importance_sampling_level": "sequence", "vllm_importance_sampling_mode": "sequence_mask"},
    "cispo": {"loss_type": "cispo", "epsilon_high": 0.9},
    "vespo": {"loss_type": "vespo"},
    "padded": {"pad_to_multiple_of": 4},
    "two-steps": {"steps_per_generation": 8},
}


def uneven(setup):
    """Over half the completions have one token or are masked, some by the group, and the sampler skips some tokens."""

    def generate(prompts, **_):
        rank, rows = int(os.environ.get("RANK", "0")), []
        for row, prompt in enumerate(prompts):
            length = 0 if row // 4 == 1 + rank or row % 3 == 1 else (sum(prompt) + 3 * row + rank) % 7
            rows.append([3 + (5 * row + 7 * i) % 40 for i in range(length)] + [9 if row % 5 == 2 else tiny.EOS])
        logprobs = [[[SKIPPED if token % 6 == 0 else -4.5 - token % 5 / 4] for token in row] for row in rows]
        return (prompts, rows, logprobs, None, None)[: len(sampler(prompts))]

    def build(**arguments):
        nonlocal sampler
        trainer = stock_class(**arguments)
        sampler, trainer.vllm_generation.generate = trainer.vllm_generation.generate, generate
        if not worker.PATCHED:
            embeddings = trainer.model.get_input_embeddings()
            embeddings.register_forward_pre_hook(lambda _, inputs: POSITIONS.append(inputs[0].numel()))
        return trainer

    twists.vllm(setup)
    stock_class, setup["class"], sampler = setup["class"], build, None


def uneven_with_a_rank_in_place(setup):
    class Subclass(setup["class"]):
        def training_step(self, *arguments):
            return super().training_step(*arguments)

    if os.environ["RANK"] == "0":
        setup["class"] = Subclass
    uneven(setup)


def train(scenario, folder, train=worker.train):
    POSITIONS.clear()
    return train(scenario, folder) | {"positions": sum(POSITIONS)}


if __name__ == "__main__":
    twists.uneven, twists.uneven_with_a_rank_in_place, worker.train = uneven, uneven_with_a_rank_in_place, train
    configs = {name: ("grpo-lora", SETTINGS | SAMPLER | changes) for name, changes in CHANGES.items()}
    for name, (base, config) in (configs | {"rloo": ("rloo-lora", SETTINGS)}).items():
        for suffix, twist in ("", "uneven"), ("-one-rank", "uneven_with_a_rank_in_place"):
            worker.SCENARIOS[name + suffix] = replace(worker.SCENARIOS[base], config=config, twist=twist)
    with tempfile.TemporaryDirectory() as folder:
        worker.main(Path(folder))
