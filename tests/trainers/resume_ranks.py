"""One rank of `resume`, under a wrapper. It trains each scenario, and resumes each from the runs that are named.

python -m tests.trainers.resume_ranks stock|patched OUTPUT_FOLDER [SCENARIO | SCENARIO=RUN_TO_RESUME]...
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

if PATCHED := sys.argv[1] == "patched":
    import patchkit

    patchkit.patch_all(strict=True)

import torch
from accelerate.state import AcceleratorState

from tests.trainers import ranks, zero
from tests.trainers.factory import build, save_model
from tests.trainers.resume import CONFIG
from tests.trainers.setups import SCENARIOS


def trained(model):
    found = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            with zero.editable(parameter):
                found[name] = ranks.gathered(parameter)
    return found


def train(name, models, folder, checkpoint):
    AcceleratorState._reset_state()
    os.environ.pop("ACCELERATE_USE_FSDP", None)
    zero.forget_deepspeed()
    config = SCENARIOS[name].config | CONFIG | {"save_strategy": "steps", "output_dir": str(folder)}
    trainer = build(replace(SCENARIOS[name], config=config), models)
    before, tokens = trained(trainer.model), PATCHED and patchkit.report().tokens.get("backward", 0)
    trainer.train(resume_from_checkpoint=checkpoint)
    assert not PATCHED or patchkit.report().tokens["backward"] > tokens
    change = {key: value - before[key] for key, value in trained(trainer.model).items()}
    torch.save((type(trainer.model_wrapped).__name__, change), folder / f"change.{os.environ['RANK']}.pt")


if __name__ == "__main__":
    ranks.allow_fsdp_on_cpus()
    ranks.allow_gloo()
    zero.allow_deepspeed()
    output, jobs = Path(sys.argv[2]), [each.partition("=")[::2] for each in sys.argv[3:]]
    models = output / f"models.{os.environ['RANK']}"
    for name, _ in jobs:  # first, because only rank 0 saves once a process group exists
        save_model(SCENARIOS[name], models / name)
    for name, other in jobs:
        (folder := output / ("resumed" if other else "unbroken") / name).mkdir(parents=True, exist_ok=True)
        train(name, models / name, folder, str(Path(other, "unbroken", name, "checkpoint-2")) if other else None)
