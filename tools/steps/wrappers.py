"""Train as the one rank of a group, under DDP, FSDP2 or ZeRO. Each has its library's default settings."""

import os
import sys
from pathlib import Path
from typing import Any


def join(wrapper: str) -> None:
    """Once in a process, before any trainer's config is made. The group listens on a free loopback port."""
    if wrapper == "none":
        return
    sys.path.append(str(Path(__file__).parents[2]))
    import torch

    from tests.trainers import ranks, zero

    on_cpu = {} if torch.cuda.is_available() else {"DS_ACCELERATOR": "cpu", "RANKS_BACKEND": "gloo"}
    os.environ.update({name: str(value) for name, value in ranks.ranks(1, **on_cpu)[0].items()})
    ranks.allow_ddp_on_one_gpu()
    ranks.allow_fsdp_on_cpus()
    ranks.allow_gloo()
    zero.allow_deepspeed()


def options(wrapper: str) -> dict[str, Any]:
    """For the trainer's config."""
    if wrapper == "fsdp2":
        return {"fsdp": True, "fsdp_config": {"version": 2}}
    if not wrapper.startswith("zero"):
        return {}
    automatic = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"
    config = {"zero_optimization": {"stage": int(wrapper[-1])}, "bf16": {"enabled": "auto"}}
    return {"deepspeed": config | dict.fromkeys(automatic, "auto"), "use_cpu": False}
