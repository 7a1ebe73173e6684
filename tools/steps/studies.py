"""What to measure. A comparison is the stacks of one job, which run one after the other on one machine."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

Record = dict[str, Any]  # a case, and what was measured
STOCK = ("stock", "no-cudnn")
PEERS = ("liger", "unsloth")
BATCHING = "batching"  # stock, sampling by transformers' continuous batching
JOBS = ("grpo-math", "grpo-context", "dpo", "sft")
OTHER_JOBS = ("grpo-long", "sft-weighted", "sft-smoothed", "sft-offloaded", "sft-long", "orpo", "cpo", "gkd")
IMAGE_JOBS = ("grpo-images", "sft-images")
TUNES = ("full", "lora", "qlora", "expert-lora")
WRAPPERS = {
    "none": 1.0,
    "ddp": 1.15,
    "fsdp2": 1.15,
    "zero1": 1.15,
    "zero2": 1.15,
    "zero3": 1.3,
}  # the most time for each
_FEATURES = ("head", "packing", "shared-prompt", "skip-zero")


@dataclass(frozen=True)
class Study:
    stacks: Sequence[str]
    jobs: Sequence[str] = JOBS
    tunes: Sequence[str] = ("full", "lora")
    model: str = "qwen3-1.7b"
    warm_up: int = 2
    steps: int = 4
    wrappers: Sequence[str] = ("none",)


STUDIES = {
    "peers": Study((*STOCK, *PEERS, "patchkit")),
    "larger": Study((*STOCK, "patchkit"), model="qwen3-4b"),
    "features": Study(("stock", *itertools.accumulate(_FEATURES, "{}+{}".format), "patchkit"), tunes=["lora"], steps=3),
    "cold": Study(("stock", "patchkit"), ["grpo-math"], warm_up=0, steps=1),
    "longest": Study(("stock", "patchkit"), ["grpo-math"], ["lora"], warm_up=0, steps=2),
    "long-row": Study(("unsloth", "patchkit"), ["sft-long"], ["qlora"], "llama3.1-8b", warm_up=1, steps=1),
    "sampling": Study(("no-cudnn", BATCHING, "unsloth", "patchkit"), ["grpo-math"], ["lora"], steps=1),
    "images": Study((*STOCK, *PEERS, "patchkit"), IMAGE_JOBS, ["lora"], "qwen3-vl-2b"),
    "wrappers": Study(["patchkit"], ["grpo-math", "sft"], wrappers=tuple(WRAPPERS)),
}


@dataclass(frozen=True)
class Case:
    study: str
    model: str
    job: str
    tune: str
    stack: str
    warm_up: int
    steps: int
    wrapper: str = "none"

    @property
    def is_patched(self) -> bool:
        return self.stack not in (*STOCK, *PEERS, BATCHING)

    @property
    def may_use_cudnn(self) -> bool:
        return self.stack not in ("no-cudnn", "liger", BATCHING)


def comparisons(name: str, **chosen: object) -> list[list[Case]]:
    """`chosen` narrows or changes the study. Unsloth is compared with LoRA only."""
    study = replace(STUDIES[name], **{key: value for key, value in chosen.items() if value})  # type: ignore[arg-type]
    found = []
    for job, tune in itertools.product(study.jobs, study.tunes):
        stacks = [stack for stack in study.stacks if (stack, tune) != ("unsloth", "full")]
        pairs = itertools.product(stacks, study.wrappers)
        found.append([Case(name, study.model, job, tune, x, study.warm_up, study.steps, y) for x, y in pairs])
    return [cases for cases in found if cases]
