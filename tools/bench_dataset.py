"""Time SFTTrainer's dataset preparation, stock and patched, each in a process of its own, and compare the results.

    python tools/bench_dataset.py --cores 2 16 --jobs chat

A process gets that many cores to itself, and thread pools to match; those that fit side by side run so. Stock takes one
row at a time on any number of cores, so for the two smaller jobs it runs only on the fewest.
"""

import argparse
import hashlib
import itertools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from tabulate import tabulate

import patchkit

ROWS = {"chat": 20_000, "prompt-completion": 10_000, "assistant-masks": 10_000}


def conversations(vocabulary: dict[str, int], count: int) -> Iterator[list[dict[str, str]]]:
    """Two to four exchanges, about 500 tokens: the tokenizer's words by Zipf's law, with numbers and compounds."""
    rng = random.Random(0)
    words = [word[1:] for word in sorted(vocabulary, key=vocabulary.__getitem__) if re.fullmatch("[Ġ▁][a-z]+", word)]
    weights = list(itertools.accumulate(1 / (rank + 3) for rank in range(len(words))))

    def sentence() -> str:
        chosen = rng.choices(words, cum_weights=weights, k=rng.randint(6, 18))
        chosen[rng.randrange(1, len(chosen))] += rng.choice([",", ",", "'s", f" {rng.randrange(200)}", chosen[0]])
        return " ".join(chosen).capitalize() + rng.choice([". ", ". ", ". ", "? ", ".\n\n"])

    def message(role: str, most: int) -> dict[str, str]:
        return {"role": role, "content": "".join(sentence() for _ in range(rng.randint(1, most))).strip()}

    for _ in range(count):
        yield [turn for _ in range(rng.randint(2, 4)) for turn in (message("user", 4), message("assistant", 14))]


def digest(dataset: Any) -> str:
    """Of the features, and of every value in order."""
    result = hashlib.sha256(repr(dataset.features).encode())
    for table in dataset.with_format("arrow").iter(1000):
        for column in table.columns:
            lists = column.combine_chunks()
            values = lists.flatten()
            result.update(lists.value_lengths().to_numpy().tobytes())
            result.update(repr(values.to_pylist()).encode() if values.type.num_fields else values.to_numpy().tobytes())
    return result.hexdigest()


def measure(options: argparse.Namespace, job: str, stack: str) -> dict[str, Any]:
    if stack == "patchkit":
        patchkit.patch_all(only="dataset", strict=True)
    import datasets
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer)
    chats = list(conversations(tokenizer.get_vocab(), options.rows or ROWS[job]))
    split = {"prompt": [chat[:-1] for chat in chats], "completion": [chat[-1:] for chat in chats]}
    dataset = datasets.Dataset.from_dict(split if job == "prompt-completion" else {"messages": chats})
    del chats, split
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), hidden_size=32, num_hidden_layers=1)
    result: dict[str, Any] = {}

    class Timed(trl.SFTTrainer):
        def _prepare_dataset(self, *args: Any) -> Any:
            print("ready", flush=True)
            sys.stdin.readline()  # nothing else is importing any more
            start, cpu = time.perf_counter(), time.process_time()
            prepared = super()._prepare_dataset(*args)
            result.update(seconds=time.perf_counter() - start, cpu=time.process_time() - cpu)
            return prepared

    with tempfile.TemporaryDirectory() as folder:
        masks = job == "assistant-masks"
        args = trl.SFTConfig(folder, use_cpu=True, bf16=False, report_to="none", assistant_only_loss=masks)
        model = transformers.LlamaForCausalLM(config)
        prepared = Timed(model, args, train_dataset=dataset, processing_class=tokenizer).train_dataset
    backends = {path.backend for path in patchkit.report().paths}
    assert backends - {"arrays"} == ({"batched tokenizer"} if stack == "patchkit" else set()), patchkit.report()
    tokens = sum(len(chunk.flatten()) for chunk in prepared.data["input_ids"].chunks)
    return result | {"rows": len(dataset), "tokens": tokens / len(dataset), "digest": digest(prepared)}


class Worker:
    """It imports and builds its data at once, on any core, and then waits to be given its own."""

    def __init__(self, job: str, stack: str, cores: int) -> None:
        self.key, self.cores = (job, stack, cores), cores
        threads = dict.fromkeys(("RAYON_NUM_THREADS", "OMP_NUM_THREADS"), str(cores))
        self.process = subprocess.Popen(
            [sys.executable, __file__, *sys.argv[1:], "--worker", job, stack],
            env=os.environ | threads | {"HF_DATASETS_DISABLE_PROGRESS_BARS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def read(self) -> str:
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise SystemExit(f"{self.key} failed")
        return line

    def start(self, cores: list[int]) -> None:
        assert self.process.stdin
        for thread in os.listdir(f"/proc/{self.process.pid}/task"):
            os.sched_setaffinity(int(thread), cores)
        print(file=self.process.stdin, flush=True)


def run(keys: list[tuple[str, str, int]], available: list[int]) -> Iterator[tuple[tuple[str, str, int], Any]]:
    waiting = [Worker(*key) for key in keys]
    for worker in waiting:
        worker.read()
    while waiting:
        running, free = [], available
        while waiting and waiting[0].cores <= len(free):
            running.append(worker := waiting.pop(0))
            worker.start(free[: worker.cores])
            free = free[worker.cores :]
        for worker in running:
            yield worker.key, json.loads(worker.read())


def main() -> None:
    available = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, help="for every job")
    parser.add_argument("--jobs", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--cores", nargs="+", type=int, default=[len(available)])
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(measure(options, *options.worker)), flush=True)
        os._exit(0)  # tearing down torch would disturb the next process
    if not all(1 <= cores <= len(available) for cores in options.cores):
        parser.error(f"--cores must be from 1 to {len(available)}")
    fewest, pairs = min(options.cores), list(itertools.product(sorted(set(options.cores)), options.jobs))
    keys = [(job, "patchkit", cores) for cores, job in reversed(pairs)]
    keys += [(job, "stock", cores) for cores, job in pairs if cores == fewest or job == "chat"]
    results, table = {}, []
    for key, result in run(keys, available):
        print(*key, result, file=sys.stderr, flush=True)
        results[key] = result
    for cores, job in pairs:
        ours, stock = results[job, "patchkit", cores], results.get((job, "stock", cores), results[job, "stock", fewest])
        assert ours["digest"] == stock["digest"], f"{job}: the prepared datasets differ"
        times = stock["seconds"], ours["seconds"], stock["seconds"] / ours["seconds"], ours["cpu"] / ours["seconds"]
        table.append((job, ours["rows"], round(ours["tokens"]), cores, *times))
    headers = "job", "rows", "tokens a row", "cores", "stock, s", "patchkit, s", "speed-up", "cores busy"
    print(tabulate(table, headers, floatfmt=".1f"))


if __name__ == "__main__":
    main()
