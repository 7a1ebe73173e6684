"""Train a small model from scratch with SFT, DPO and GRPO, and compare the curves of stock and patched runs.

    python tools/bench_curves.py train docs/data/curves.json
    python tools/bench_curves.py show docs/data/curves.json --plot docs/curves.png

The stock runs differ from each other only in rounding, so the distances between them are the yardstick.
`train` keeps the file's other runs. The plot shows each trainer's lowest seed.
"""

import argparse
import concurrent.futures
import functools
import importlib.metadata
import itertools
import json
import multiprocessing
import os
import random
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

import patchkit

CURVES = {"SFT": "loss", "DPO": "loss", "GRPO": "reward"}
STOCK = ("sdpa", "eager", "math")  # the attention, each in bfloat16
STACKS = (*STOCK, "patchkit")
WORDS, WINDOW, END = 32, 10, 50
Run = dict[str, Any]
Runs = dict[tuple[str, int], dict[str, Run]]  # by trainer and seed, and then by stack


def example(rng: random.Random, trainer: str) -> dict[str, str]:
    """The answer is the prompt's words, sorted. A rejected answer has one in three of them replaced."""
    from workloads import FIRST_WORD, text

    words = range(FIRST_WORD + 1, WORDS)
    prompt = rng.choices(words, k=rng.randint(3, 10))
    wrong = [rng.choice(words) if place % 3 == 0 else word for place, word in enumerate(sorted(prompt))]
    answers = {"SFT": {"completion": sorted(prompt)}, "DPO": {"chosen": sorted(prompt), "rejected": wrong}, "GRPO": {}}
    return {name: text(ids) for name, ids in ({"prompt": [*prompt, FIRST_WORD]} | answers[trainer]).items()}


def words_of_the_prompt(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    """GRPO's reward: full marks for three different words of the prompt."""
    pairs = zip(prompts, completions, strict=True)
    return [min(len({*prompt.split()[:-1]} & {*answer.split()}), 3) / 3 for prompt, answer in pairs]


def build(name: str, seed: int, attention: str, steps: int, folder: str) -> Any:
    import datasets
    import torch
    import transformers
    import trl
    import workloads

    shape = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 384, "vocab_size": WORDS}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    torch.manual_seed(seed)
    config = transformers.Qwen3Config(**shape, pad_token_id=workloads.PAD, eos_token_id=workloads.EOS)
    transformers.Qwen3ForCausalLM(config).save_pretrained(folder)
    model, reference = (
        transformers.Qwen3ForCausalLM.from_pretrained(folder, attn_implementation=attention) for _ in range(2)
    )
    options = {"max_steps": steps, "per_device_train_batch_size": 32, "gradient_accumulation_steps": 2}
    options |= {"warmup_steps": 20, "logging_steps": 1, "bf16": True, "use_cpu": not torch.cuda.is_available()}
    fixed: dict[str, Any] = {"output_dir": folder, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    fixed["seed"] = 42 + seed
    own: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
        "SFT": ({"learning_rate": 2e-3}, {}),
        "DPO": ({"learning_rate": 5e-4}, {"ref_model": reference}),
        "GRPO": ({"learning_rate": 5e-4, "max_completion_length": 3}, {"reward_funcs": words_of_the_prompt}),
    }
    (settings, arguments), rng = own[name], random.Random(seed)
    rows = [example(rng, name) for _ in range(steps * (8 if name == "GRPO" else 64))]
    return getattr(trl, f"{name}Trainer")(
        model=model,
        args=getattr(trl, f"{name}Config")(**options | fixed | settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=workloads.tokenizer(WORDS),
        **arguments,
    )


def train(name: str, seed: int, stack: str, steps: int) -> Run:
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1", TOKENIZERS_PARALLELISM="false")
    if stack == "patchkit":
        patchkit.patch_all(strict=True)
    import psutil
    import torch
    import transformers
    from torch.nn.attention import SDPBackend, sdpa_kernel

    memory: dict[str, list[int]] = {"allocated": [], "reserved": [], "host": []}

    class Meter(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            now = torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), psutil.Process().memory_info().rss
            for series, size in zip(memory.values(), now, strict=True):
                series.append(size // 1024)

    # Not cuDNN's attention, which plans anew for each length.
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION] * (stack != "math") + [SDPBackend.MATH]
    with tempfile.TemporaryDirectory() as folder, sdpa_kernel(backends):
        trainer = build(name, seed, "eager" if stack == "eager" else "sdpa", steps, folder)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(Meter())
        trainer.train()
    return {
        "trainer": name,
        "seed": seed,
        "stack": stack,
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
        "versions": {package: importlib.metadata.version(package) for package in ("torch", "transformers", "trl")},
        "ran": sorted({f"{p.feature}: {p.backend}" for p in patchkit.report().paths if p.status == "ran"}),
        "curve": [round(log[CURVES[name]], 6) for log in trainer.state.log_history if CURVES[name] in log],
        "kib": memory,
    }


def smoothed(run: Run) -> np.ndarray:
    return np.convolve(run["curve"], np.full(WINDOW, 1 / WINDOW), "valid")


def distance(one: Run, other: Run) -> float:
    return float(np.sqrt(np.mean((smoothed(one) - smoothed(other)) ** 2)))


def growth(series: list[int]) -> str:
    """In MiB: the most in the last sixth of the run, less the most in the second sixth."""
    sixth = len(series) // 6
    return f"{(max(series[-sixth:]) - max(series[sixth : 2 * sixth])) / 1024:+.1f}"


def table(runs: Runs) -> str:
    rows = []
    for (name, seed), stacks in runs.items():
        stock, patched = [stacks[stack] for stack in STOCK], stacks["patchkit"]
        ends = [", ".join(f"{np.mean(run['curve'][-END:]):.3f}" for run in group) for group in (stock, [patched])]
        pairs = itertools.combinations(stock, 2), itertools.product([patched], stock)
        distances = [", ".join(f"{distance(*pair):.2g}" for pair in group) for group in pairs]
        growths = [" / ".join(map(growth, run["kib"].values())) for run in (stock[0], patched)]
        rows.append([f"{name} {CURVES[name]}", seed, f"{smoothed(patched)[0]:.3f}", *ends, *distances, *growths])
    headers = ["", "Seed", "Start", "End: stock", "patchkit", "Stock to stock", "patchkit to stock"]
    return tabulate(rows, [*headers, "Growth: stock", "patchkit"], "github", disable_numparse=True)


def summary(runs: Runs) -> str:
    rows = []
    for name in dict.fromkeys(name for name, _ in runs):
        seeds = [[stacks[stack] for stack in STACKS] for (trainer, _), stacks in runs.items() if trainer == name]
        distances = np.array([[[distance(one, other) for other in seed] for one in seed] for seed in seeds])
        # For every choice of one run from each seed, their distance to the other three. The last choice is patchkit.
        apart = functools.reduce(np.add.outer, distances.sum(2)).ravel()
        ratio, chance = apart[-1] / (distances.sum() / 2 - apart[-1]), np.mean(apart >= apart[-1])
        *stock, patched = np.mean([[run["curve"][-END:] for run in seed] for seed in seeds], axis=(0, 2))
        start = np.mean([smoothed(seed[0])[0] for seed in seeds])
        ends = ", ".join(f"{end:.3f}" for end in stock), f"{patched:.3f}"
        rows.append([f"{name} {CURVES[name]}", len(seeds), f"{start:.2f}", *ends, f"{ratio:.2f}", f"{chance:.0%}"])
    headers = ["", "Seeds", "Start", "End: stock", "patchkit", "Distance ratio", "Chance"]
    return tabulate(rows, headers, "github", disable_numparse=True)


def plot(runs: Runs, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 7), layout="constrained")
    shown = {name: runs[min(key for key in runs if key[0] == name)] for name, _ in runs}
    columns = figure.subplots(3, len(shown), sharex=True, squeeze=False).T
    for (curves, gaps, memory), (name, stacks) in zip(columns, shown.items(), strict=True):
        for (stack, run), colour in zip(stacks.items(), ("0.1", "0.5", "0.75", "tab:red"), strict=True):
            label, steps = stack if stack == "patchkit" else f"stock, {stack}", range(WINDOW, len(run["curve"]) + 1)
            curves.plot(steps, smoothed(run), color=colour, linewidth=1, label=label)
            gaps.plot(steps, smoothed(run) - smoothed(stacks[STOCK[0]]), color=colour, linewidth=1)
            memory.plot(np.array(run["kib"]["allocated"]) / 1024, color=colour, linewidth=1)
        curves.set(title=name, ylabel=f"{CURVES[name]}, mean of {WINDOW} steps")
        gaps.set(ylabel=f"less stock's with {STOCK[0]}")
        memory.set(xlabel="step", ylabel="MiB allocated after the step", ylim=(0, 1.2 * memory.get_ylim()[1]))
    figure.axes[0].legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["train", "show"])
    parser.add_argument("data", type=Path, help="the file of curves, to write or to read")
    parser.add_argument("--trainers", nargs="+", default=list(CURVES), choices=list(CURVES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--stacks", nargs="+", default=STACKS, choices=STACKS)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--plot", type=Path, help="an image to draw")
    options = parser.parse_args()

    is_new = options.action == "train" and not options.data.exists()
    records = [] if is_new else json.loads(options.data.read_text())
    if options.action == "train":
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(options.processes, context, max_tasks_per_child=1) as pool:
            cases = itertools.product(options.trainers, options.seeds, options.stacks)
            futures = [pool.submit(train, name, seed, stack, options.steps) for name, seed, stack in cases]
            records += [future.result() for future in futures]
    runs: Runs = {}
    for run in records:
        runs.setdefault((run["trainer"], run["seed"]), {})[run["stack"]] = run
    if options.action == "train":
        latest = [run for stacks in runs.values() for run in stacks.values()]
        options.data.write_text(json.dumps(latest, separators=(",", ":")) + "\n")
    runs = {key: {stack: stacks[stack] for stack in STACKS} for key, stacks in runs.items() if {*STACKS} <= {*stacks}}
    print(table(runs), summary(runs), sep="\n\n")
    if options.plot:
        plot(runs, options.plot)


if __name__ == "__main__":
    main()
