"""Compare tiny models of transformers' architectures with stock, under Triton's interpreter. Needs no GPU.

    python tools/check_models.py llama gemma4/31b qwen2_vl/image
    python tools/check_models.py --write docs/reference/models.md

Each model's float32 loss and gradients are taken twice, from a plain call and from `Trainer.compute_loss`, in a stock
process and in a patched one. So are the logits of three steps of sampling. Exits with 1 if any breaks the contract.
"""

import argparse
import gc
import importlib.metadata
import multiprocessing
import os
import runpy
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from tabulate import tabulate

import patchkit

KERNELS = {"rms_norm": "RMSNorm", "layer_norm": "LayerNorm", "rope": "RoPE", "glu": "GLU"}
PAGE = """\
# Models

No code in patchkit names a model, so this list is not a limit. It is what `python tools/check_models.py --write
docs/reference/models.md` found on transformers {version}: {summary}.

No checkpoint is loaded: every model is made narrow and given random weights. A row that names a checkpoint has
[that checkpoint's structure](#checkpoints). Any other is transformers' default config for the architecture, with the
fewest layers, two to eight, that keep every class of module and type of layer in that config. Where a family has kinds
of layer that this leaves out, they are [put in](#default-configs). A checkpoint with other kinds, or with fewer, may
take another path, which its [report](api.md#report) shows.

A family that takes images is built as its `...ForConditionalGeneration` class, as TRL builds it from a name, and gets
text alone. `emu3`, and each name that ends in `_text`, is a class for text. A name that ends in `/image` had an image
in its training batch, and was sampled on text.

Each model runs in float32 under Triton's interpreter. Its loss and every parameter's gradient are compared with stock's
under the [contract](contract.md), once from a plain call and once from `Trainer.compute_loss`. So are the sampler's
logits for three tokens, from a padded batch of text with a repeated prompt. The columns say what ran.

| Column | Says |
|---|---|
| Kernels | Which single kernels a plain call ran |
| Head | That training used the fused head |
| Packed | That training ran no padding |
| Shared | That two rows which begin alike ran those tokens once |
| Fused | "yes" if each layer ran as one fused function, and "in part" if only some layers or some of their parts did |
| Sampled | "fused" if each layer had a fused decode step, and "own modules" if the sampler ran any layer's own |

{table}

## Checkpoints

`tools/checkpoints.toml` has these configs. Each keeps its checkpoint's kinds of layer, ratios of heads, rotary share,
biases, multipliers and switches, and cuts down widths, windows and counts. The values are from public copies and
excerpts of the checkpoints' configs, and have not been compared with the Hub's files. Vision and audio towers are
transformers' defaults, shrunk.

{checkpoints}

## Default configs

Put into the default config:

{added}

Not compared, because the stock model does not run at that size: {unbuilt}.
"""


def start(patched: bool) -> None:
    os.environ.update(
        TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", TRANSFORMERS_VERBOSITY="error"
    )
    warnings.simplefilter("ignore")
    os.environ["PATCHKIT_DISABLE"] = str(int(not patched))
    gc.set_threshold(100_000, 50, 100)
    patchkit.patch_all()
    if patched:
        runpy.run_path(str(Path(__file__).parent.parent / "tests" / "interpreter.py"))["tune"]()


def model_types() -> list[str]:
    import tiny_models

    return tiny_models.model_types()


def calls() -> Counter[tuple[str, str]]:
    counts = Counter[tuple[str, str]]()
    for path in patchkit.report().paths:
        keys = (path.stage, path.backend) if path.status == "ran" else (f"not in {path.stage}",)
        counts.update({(path.feature, key): path.calls for key in keys})
    return counts


def sample(model: Any) -> dict[str, Any]:
    """Each step's logits. At this size some stock models cannot generate, and then there is nothing to compare."""
    import torch

    ids = torch.tensor([[0, 0, 11, 12, 13], [11, 12, 20, 21, 22], [0, 0, 11, 12, 13]])
    options = {"do_sample": True, "min_new_tokens": 3, "max_new_tokens": 3, "pad_token_id": 0, "use_cache": True}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    torch.manual_seed(0)
    try:
        logits = patchkit.generate(model, ids, (ids != 0).long(), **options).logits
    except Exception:  # noqa: BLE001 - if only the patched process fails, its logits are missed
        return {}
    return {f"logits of step {step}": each.numpy() for step, each in enumerate(logits)}


def run(model_type: str, samples: bool) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """The loss and the gradients from each kind of call, and the table's row."""
    import tiny_models
    import torch
    import transformers

    model = tiny_models.build(model_type, tiny_models.depth(model_type)).float().eval()
    inputs = tiny_models.batch(model_type)
    for parameter in model.parameters():  # norms start at 1 or 0, and biases at 0
        if parameter.ndim == 1 or not parameter.any():
            parameter.data += 0.1 * torch.randn_like(parameter)
    inputs["use_cache"] = False
    with tempfile.TemporaryDirectory() as folder:
        trainer = transformers.Trainer(model, transformers.TrainingArguments(folder, use_cpu=True, report_to="none"))
    results, counts = [], [calls()]
    for call in lambda: model(**inputs).loss, lambda: trainer.compute_loss(model, dict(inputs)):
        model.zero_grad()
        (loss := call()).backward()
        gradients = {name: p.grad.numpy() for name, p in model.named_parameters() if p.grad is not None}
        results.append(gradients | {"loss": loss.detach().numpy()})
        counts.append(calls())
    plain, trained = counts[1] - counts[0], counts[2] - counts[1]
    followed, structure = tiny_models.checkpoint(model_type) or ("", "")
    row = {"Model": f"`{model_type}`", "Checkpoint": followed}
    row["Kernels"] = ", ".join(title for name, title in KERNELS.items() if plain["layers", name])
    for title, feature in ("Head", "head"), ("Packed", "packing"), ("Shared", "shared-prompt"), ("Fused", "layers"):
        row[title] = "yes" * bool(trained[feature, "training"])
    is_whole = trained["layers", "fused layer"] and not trained["layers", "not in training"]
    row["Fused"] = "yes" if is_whole else row["Fused"] and "in part"
    results.append(sample(model) if samples else {})
    sampled = calls() - counts[2]
    row["Sampled"] = "own modules" if sampled["sampling", "the model's modules"] else ""
    row["Sampled"] = row["Sampled"] or "fused" * bool(sampled["sampling", "fused layer"])
    return results, row | {"added": tiny_models.additions(model), "structure": structure}


def attempt(model_type: str, samples: bool = True) -> tuple[list[dict[str, Any]], dict[str, str]] | str:
    try:
        return run(model_type, samples)
    except Exception as error:  # noqa: BLE001 - as text, because not every exception can be sent to another process
        return repr(error)


def differences(ours: dict[str, Any], stock: dict[str, Any]) -> list[str]:
    def norm(values: Any) -> float:
        return float((values.astype("float64") ** 2).sum() ** 0.5)

    if ours.keys() != stock.keys():
        return sorted(ours.keys() ^ stock.keys())
    floor = 1e-6 * sum(norm(values) ** 2 for name, values in stock.items() if name != "loss") ** 0.5
    return [name for name, values in stock.items() if not norm(ours[name] - values) <= 1e-4 * norm(values) + floor]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help="model types or their variants; by default, every language model")
    parser.add_argument("--jobs", type=int, default=1, help="how many patched processes run side by side")
    parser.add_argument("--write", type=Path, metavar="PAGE", help="write the table as this page of the docs")
    args, context = parser.parse_args(), multiprocessing.get_context("spawn")
    rows, unbuilt, wrong = [], [], []
    with (
        ProcessPoolExecutor(1, context, start, (False,)) as stock,
        ProcessPoolExecutor(args.jobs, context, start, (True,)) as patched,
    ):
        models, started = args.models or stock.submit(model_types).result(), []
        for name, expected in zip(models, stock.map(attempt, models), strict=True):
            if isinstance(expected, str):
                print(f"{name}: stock fails: {expected:.100}", file=sys.stderr)
                unbuilt.append(name)
            else:
                started.append((name, expected, patched.submit(attempt, name, bool(expected[0][-1]))))
        for name, expected, future in started:
            if isinstance(found := future.result(), str):
                print(f"{name}: WRONG: {found}", file=sys.stderr)
                wrong.append(name)
            else:
                results, row = found
                names = [n for pair in zip(results, expected[0], strict=True) for n in differences(*pair)]
                print(f"{name}: {'WRONG: ' + ', '.join(names) if names else 'as stock'}", file=sys.stderr)
                wrong.append(name) if names else rows.append(row)

    added = "\n".join(f"- {row['Model']}: {kinds}" for row in rows if (kinds := row.pop("added")))
    structures = {row["Checkpoint"]: structure for row in rows if (structure := row.pop("structure"))}
    table = tabulate(rows, "keys", "github")
    summary = f"{len(rows)} models match stock, and {len(wrong)} do not. The kernels ran in "
    kernels, fused = sum(bool(row["Kernels"]) for row in rows), Counter(row["Fused"] for row in rows)
    summary += f"{kernels}, the fused layer in {fused['yes']}, and some of its parts in {fused['in part']} more"
    summary += f". The sampler ran in {sum(bool(row['Sampled']) for row in rows)}"
    print(f"{table}\n\n{summary}.")
    if wrong or (args.models and unbuilt):
        sys.exit(1)
    if args.write:
        version, left = importlib.metadata.version("transformers"), ", ".join(f"`{name}`" for name in unbuilt)
        notes = {"checkpoints": tabulate(structures.items(), ["Checkpoint", "Has"], "github"), "added": added}
        page = PAGE.format(version=version, summary=summary, table=table, unbuilt=left, **notes)
        args.write.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
