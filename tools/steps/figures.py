"""Tables and plots, from the records alone."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from tabulate import tabulate

from steps.studies import STOCK, STUDIES, WRAPPERS, Record

Comparison = dict[str, Record]  # by stack
_NAMES = {
    "stock": "Stock",
    "liger": "Liger",
    "unsloth": "Unsloth",
}
_NAMES |= {"full": "full", "lora": "LoRA", "qlora": "QLoRA", "expert-lora": "LoRA on experts"}
_COLOURS = {"stock": "0.7", "liger": "tab:blue", "unsloth": "tab:green", "patchkit": "tab:red"}


def key_of(record: Record) -> tuple[str, ...]:
    return record["study"], record["model"], record["job"], record["tune"]


def _comparisons(records: list[Record], study: str) -> dict[str, Comparison]:
    """By label. In each, `stock` is the faster of stock's settings."""
    found: dict[str, Comparison] = {}
    ours = [record for record in records if record["study"] == study]
    for record in ours:
        model = f", {record['model']}" if len({each["model"] for each in ours}) > 1 else ""
        label, column = f"{record['job']}, {_NAMES[record['tune']]}{model}", record["stack"]
        label, column = (f"{label}, {column}", record["wrapper"]) if study == "wrappers" else (label, column)
        found.setdefault(label, {})[column] = record
    for label, stacks in found.items():
        if stock := [stacks.pop(stack) for stack in STOCK if stack in stacks]:
            found[label] = {"stock": min(stock, key=lambda record: record.get("step_s", 0)), **stacks}
    return found


def _speed_up(record: Record, stacks: Comparison) -> float | None:
    return stacks["stock"]["step_s"] / record["step_s"] if "stock" in stacks else None


def _seconds(record: Record, stacks: Comparison) -> str:
    gain = None if record["stack"] in STOCK else _speed_up(record, stacks)
    return f"{record['step_s']:.2f}" + (f" ({gain:.1f}x)" if gain else "")


def _memory(record: Record, less: float = 0.0) -> str:
    return f"{record['peak_gib'] - less:.1f} ({record['reserved_gib'] - less:.1f})" if record["peak_gib"] else "-"


def _sampling(record: Record, _: Comparison) -> str:
    return f"{record['sampling_s']:.2f} + {record['step_s'] - record['sampling_s']:.2f}"


def _over_unwrapped(record: Record, wrappers: Comparison) -> str:
    if record["wrapper"] == "none" or "none" not in wrappers:
        return f"{record['step_s']:.2f}"
    ratio, most = record["step_s"] / wrappers["none"]["step_s"], WRAPPERS[record["wrapper"]]
    return f"{record['step_s']:.2f} ({ratio:.2f}x" + (f", over {most})" if ratio > most else ")")


_STEPS: dict[str, Callable[[Record, Comparison], str]] = {
    "Seconds a step": _seconds,
    "Peak GiB allocated (reserved)": lambda r, _: _memory(r),
    "The same, beyond weights, gradients and optimizer": lambda r, _: _memory(r, r["resident_gib"]),
}
_TABLES: dict[str, dict[str, Callable[[Record, Comparison], str]]] = {
    "cold": {"Seconds from the start (in the first step)": lambda r, _: f"{r['from_start_s']} ({r['step_s']:.1f})"},
    "longest": {"Tokens in each completion": lambda r, _: f"{r['longest']:,}"},
    "sampling": {"Seconds: sampling + update": _sampling, "Peak GiB allocated (reserved)": lambda r, _: _memory(r)},
    "wrappers": {
        "Seconds a step (times the unwrapped)": _over_unwrapped,
        "Collective calls a step (MB)": lambda r, _: f"{r['collectives']} ({r['collective_bytes'] / 1e6:,.1f})",
        "Peak GiB allocated (reserved)": lambda r, _: _memory(r),
    },
}


def _table(comparisons: dict[str, Comparison], title: str, cell: Callable[[Record, Comparison], str]) -> str:
    columns = list(dict.fromkeys(stack for stacks in comparisons.values() for stack in stacks))
    columns.sort(key=lambda stack: stack == "patchkit")
    rows = [
        [label, *(cell(stacks[stack], stacks) if stack in stacks else "-" for stack in columns)]
        for label, stacks in comparisons.items()
    ]
    return tabulate(rows, [title, *(_NAMES.get(stack, stack) for stack in columns)], "github", disable_numparse=True)


def sections(records: list[Record]) -> Iterator[str]:
    for study in STUDIES:
        if not (comparisons := _comparisons(records, study)):
            continue
        shown = [record for stacks in comparisons.values() for record in stacks.values()]
        yield f"## {study}"
        yield from (_table(comparisons, *table) for table in _TABLES.get(study, _STEPS).items())
        described = ((r["model"], *map("{0[0]} {0[1]}".format, (r["machine"] | r["versions"]).items())) for r in shown)
        yield from dict.fromkeys(map(", ".join, described))
        for record in (record for record in shown if record.get("paths")):
            under = f", {record['wrapper']}" if study == "wrappers" else ""
            yield f"{record['job']}, {record['tune']}, {record['stack']}{under}: the paths that ran"
            yield tabulate(record["paths"], ("feature", "stage", "status", "backend or reason", "calls"))
        for record in (record for record in shown if "kernels" in record):
            busy, idle = record["gpu_s"], record["idle_s"]
            yield f"{record['job']}, {record['tune']}, {record['stack']}: busy {busy} s; profiled, idle {idle} s"
            yield tabulate(record["kernels"], ("ms a step", "calls", "kernel"))
            yield tabulate(record["calls"], ("ms a step", "calls", "on the host"))
            yield tabulate(record["idle"], ("idle ms a step", "samples", "while the host is in"))


def plot(records: list[Record], path: Path) -> None:
    """The study `peers`."""
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    if not (comparisons := {k: stacks for k, stacks in _comparisons(records, "peers").items() if "stock" in stacks}):
        raise SystemExit("There is nothing to plot: no comparison of the study `peers` includes stock.")
    figure = Figure(figsize=(10, 1.2 + 0.6 * len(comparisons)), layout="constrained")
    speed, memory = figure.subplots(1, 2, sharey=True)
    for number, (stack, colour) in enumerate(_COLOURS.items()):
        rows = [(row, stacks) for row, stacks in enumerate(comparisons.values()) if stack in stacks]
        if not rows:
            continue
        bars = partial(Axes.barh, y=[row + 0.21 * (number - 1.5) for row, _ in rows], height=0.2, color=colour)
        gains = [_speed_up(stacks[stack], stacks) or 0 for _, stacks in rows]
        speed.bar_label(bars(speed, width=gains, label=_NAMES.get(stack, stack)), fmt="%.1fx", padding=2, fontsize=7)
        shown = [stacks[stack] for _, stacks in rows]
        reserved = bars(memory, width=[record["reserved_gib"] or 0 for record in shown], alpha=0.35)
        bars(memory, width=[record["peak_gib"] or 0 for record in shown])
        memory.bar_label(reserved, list(map(_memory, shown)), padding=2, fontsize=7)
    speed.margins(x=0.1)
    memory.margins(x=0.17)
    speed.set_yticks(range(len(comparisons)), comparisons)
    speed.invert_yaxis()
    speed.set_xlabel("speed of an optimizer step, over stock's (without sampling)")
    memory.set_xlabel("peak GiB allocated (and reserved, paler)")
    speed.legend(loc="lower right")
    stock = [stacks["stock"] for stacks in comparisons.values()]
    figure.suptitle("; ".join(dict.fromkeys(f"{r['model']} on {r['machine']['device']}" for r in stock)))
    figure.savefig(path, dpi=100)
