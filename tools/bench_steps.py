"""Time whole optimizer steps of TRL's trainers under stock, the peers and patchkit, each in a process of its own.

    python tools/bench_steps.py --jobs grpo-context sft --tunes lora --profile 10
    python tools/bench_steps.py --studies all --unsloth DIR --data steps.json --plot steps.png
    python tools/bench_steps.py --studies sampling --model qwen3-30b-a3b --stacks patchkit --warm-up 1 --paths
    python tools/bench_steps.py --studies sampling --model qwen3-vl-2b --jobs grpo-images --stacks no-cudnn patchkit
    python tools/bench_steps.py --show --data steps.json --plot steps.png

A step is everything but sampling. `no-cudnn` is stock with attention kept off cuDNN, which plans anew for each length.
A stack such as `head+packing` is patchkit with only those features. With no study, it compares stock and patchkit.

peers      stock, Liger, Unsloth and patchkit
larger     a model of Qwen3-4B's shape
features   patchkit's features, added one at a time
cold       the first step, with empty patchkit and Triton caches
longest    the longest completions, eight to a micro-batch, that GRPO trains in 24 GiB
long-row   one row of 32,768 tokens with QLoRA on Llama-3.1-8B's shape, with activations offloaded
sampling   a whole GRPO step, with its sampling; `batching` is transformers' continuous batching
images     GRPO and SFT on Qwen3-VL-2B's shape, with a 768-pixel JPEG in each prompt
wrappers   one NCCL rank under DDP, FSDP2 and ZeRO, against no wrapper, and its collective calls; ZeRO needs DeepSpeed

`sft-weighted` and `sft-smoothed` take their loss from the logits. `sft-offloaded` offloads its activations.
Adapters have rank 16. On a model with experts, `lora` adapts only attention, and `expert-lora` the experts too.
"""

import argparse
import json
import sys
import tomllib
from pathlib import Path

from steps import figures, processes, studies


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--studies", nargs="+", choices=[*studies.STUDIES, "all"])
    parser.add_argument("--jobs", nargs="+", choices=[*studies.JOBS, *studies.OTHER_JOBS, *studies.IMAGE_JOBS])
    parser.add_argument("--tunes", nargs="+", choices=studies.TUNES)
    parser.add_argument("--stacks", nargs="+")
    parser.add_argument("--wrappers", nargs="+", choices=studies.WRAPPERS, help="for the study of that name")
    parser.add_argument("--model", choices=tomllib.loads(Path(__file__).with_name("shapes.toml").read_text()))
    parser.add_argument("--warm-up", type=int, choices=range(1, 10), metavar="N", help="steps that are not timed")
    parser.add_argument("--steps", type=int, help="timed, after the warm-up")
    parser.add_argument("--profile", type=int, default=0, metavar="N", help="add the N longest kernels and idle times")
    parser.add_argument("--paths", action="store_true", help="add the paths that patchkit took")
    unsloth = "folders that hold Unsloth and a TRL that it supports, if they are not installed"
    parser.add_argument("--unsloth", nargs="+", type=lambda name: Path(name).resolve(), default=[], help=unsloth)
    parser.add_argument("--data", type=Path, help="a file of records, in which each comparison replaces its last run")
    parser.add_argument("--show", action="store_true", help="measure nothing, and show the data file")
    parser.add_argument("--plot", type=Path, help="an image to draw")
    options = parser.parse_args()
    if options.show and not (options.data and options.data.exists()):
        parser.error("--show needs --data to name a file that exists")
    if options.wrappers and options.studies != ["wrappers"]:
        parser.error("--wrappers needs --studies wrappers")
    if not options.studies:
        options.studies, options.stacks = ["peers"], options.stacks or [*studies.STOCK, "patchkit"]
    return options


def main() -> None:
    options, failed = arguments(), False
    records = json.loads(options.data.read_text()) if options.data and options.data.exists() else []
    names = [] if options.show else studies.STUDIES if "all" in options.studies else options.studies
    fields = "jobs", "tunes", "stacks", "model", "warm_up", "steps", "wrappers"
    chosen = {name: getattr(options, name) for name in fields}
    comparisons = [cases for name in names for cases in studies.comparisons(name, **chosen)]
    for new in processes.run(comparisons, options.unsloth, options.profile):
        for record in new:
            if not options.paths:
                record.pop("paths", None)
            label = " ".join((*figures.key_of(record), record["stack"], record["wrapper"])).removesuffix(" none")
            print(f"{label}: {record.get('error') or record.get('each_s') or record['longest']}", file=sys.stderr)
        failed |= any("error" in record for record in new)
        if measured := [record for record in new if "error" not in record]:
            records = [old for old in records if figures.key_of(old) != figures.key_of(new[0])] + measured
        if options.data:
            options.data.write_text("[\n" + ",\n".join(map(json.dumps, records)) + "\n]\n")
    print(*figures.sections(records), sep="\n\n")
    if options.plot:
        figures.plot(records, options.plot)
    sys.exit(failed)


if __name__ == "__main__":
    main()
