"""Measure the error of the first step's whole gradient in bfloat16, stock and patched, against stock in float32.

    python tools/bench_gradients.py --jobs dpo --tunes lora

The contract allows patchkit 1.5 times stock's error. The float32 run uses TF32 products, for speed.
"""

import argparse
import gc
import json
import sys
from typing import Any

import torch
import transformers
import workloads
from accelerate.state import AcceleratorState
from torch import Tensor

import patchkit

ALLOWED = 1.5


class Recorder(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.gradients: list[Tensor] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        generator = torch.Generator().manual_seed(0)
        for name, parameter in model.named_parameters():
            if "lora_" in name:  # while B is zero, so is A's gradient
                parameter.data.copy_((torch.randn(parameter.shape, generator=generator) * 0.02).bfloat16())

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self.gradients = [parameter.grad for parameter in model.parameters() if parameter.requires_grad]


def gradient(job: str, model: str, tune: str, dtype: torch.dtype) -> list[Tensor]:
    AcceleratorState._reset_state()  # it would hold every run to the first one's precision
    gc.collect()
    torch.cuda.empty_cache()
    torch.set_float32_matmul_precision("high" if dtype == torch.float32 else "highest")
    trainer, recorder = workloads.build(job, model, tune, 1, dtype, optim="sgd", max_grad_norm=1e9), Recorder()
    trainer.add_callback(recorder)
    trainer.train()
    return recorder.gradients


def error(actual: list[Tensor], truth: list[Tensor]) -> float:
    differences = torch.stack([(a.float() - b).norm() for a, b in zip(actual, truth, strict=True)])
    return float(differences.norm() / torch.nn.utils.get_total_norm(truth))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--jobs", nargs="+", default=[x for x in workloads.JOBS if x != "sft-long"], choices=workloads.JOBS
    )
    parser.add_argument("--tunes", nargs="+", default=["full", "lora"], choices=["full", "lora"])
    parser.add_argument("--model", default="qwen3-1.7b", choices=workloads.MODELS)
    options, worst = parser.parse_args(), 0.0
    for job in options.jobs:
        for tune in options.tunes:
            patchkit.patch_all(only=())
            truth = gradient(job, options.model, tune, torch.float32)
            stock = error(gradient(job, options.model, tune, torch.bfloat16), truth)
            patchkit.patch_all(strict=True)
            patched = error(gradient(job, options.model, tune, torch.bfloat16), truth)
            del truth
            worst = max(worst, patched / stock)
            errors = {"stock": round(stock, 5), "patchkit": round(patched, 5), "ratio": round(patched / stock, 3)}
            print(json.dumps({"job": job, "tune": tune} | errors), flush=True)
    print(patchkit.report())
    sys.exit(worst > ALLOWED)


if __name__ == "__main__":
    main()
