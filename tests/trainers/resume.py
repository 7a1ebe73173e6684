"""Really train for three steps, from the start or from another run's checkpoint.

python -m tests.trainers.resume stock|patched OUTPUT_FOLDER [RUN_TO_RESUME...]
"""

import sys
from dataclasses import replace
from pathlib import Path

import torch

from tests.trainers.factory import build, save_model
from tests.trainers.scenarios import SCENARIOS

NAMES = "grpo-plain-on-policy-zero-step", "dpo-lora", "sft-tied", "sft-lora-tied"
# With a small epsilon, Adam would turn a gradient that is only rounding into a whole step.
CONFIG = {"learning_rate": 0.01, "adam_epsilon": 1e-3, "weight_decay": 0.1, "save_steps": 2}


def trained(model):
    return {name: p.detach().cpu().clone() for name, p in model.named_parameters() if p.requires_grad}


def train(name, folder, checkpoint, patched):
    scenario = replace(SCENARIOS[name], config=SCENARIOS[name].config | CONFIG)
    save_model(scenario, folder)
    trainer = build(scenario, folder)
    if patched:  # so the first config and trainer are older than the patches, and the others are not
        import patchkit

        patchkit.patch_all(strict=True)
        tokens = patchkit.report().tokens.get("backward", 0)
    before = trained(trainer.model)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    assert not patched or patchkit.report().tokens["backward"] > tokens
    if checkpoint:
        assert type(torch.load(checkpoint / "training_args.bin", weights_only=False)) is type(trainer.args)
    is_tied = trainer.model.get_input_embeddings().weight is trainer.model.get_output_embeddings().weight
    assert is_tied == ("tied" in name)
    torch.save({key: value - before[key] for key, value in trained(trainer.model).items()}, folder / "change.pt")


if __name__ == "__main__":
    mode, output, *others = sys.argv[1:]
    if mode == "stock":
        sys.modules["patchkit"] = None  # as if it were not installed
    for name in NAMES:
        if not Path(output, "unbroken", name).exists():
            train(name, Path(output, "unbroken", name), None, mode == "patched")
        for other in others:
            checkpoint = Path(other, "unbroken", name, "out", "checkpoint-2")
            train(name, Path(output, "resumed", name), checkpoint, mode == "patched")
