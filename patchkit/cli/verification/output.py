"""What `verify` prints."""

import statistics
from collections.abc import Iterator, Sequence

from tabulate import tabulate

from patchkit.cli.verification.agreement import Agreement
from patchkit.cli.verification.contract import OF_ITS_NORM, OF_THE_WHOLE, TIMES_STOCKS, Comparison, Verdict
from patchkit.cli.verification.records import Run


def findings(stock: Run, patched: Run, verdict: Verdict) -> str:
    """Everything but the verdict's own line."""
    parts = [patched.report]
    if verdict.steps:
        parts.append(_differences(stock.precision, verdict.steps))
    if verdict.sampling:
        parts.append(_samples(verdict.sampling))
    costs = []  # only of what was patched: any other difference is the machine's noise
    if verdict.steps and patched.changed_steps and not patched.as_stock:
        costs += _step_costs(stock, patched)
    if verdict.sampling and verdict.sampling.by_sampler:
        costs += _times("sampling call", verdict.sampling.seconds)
    if costs:
        headers = [f"on {stock.device}", "stock", "patched", "stock / patched"]
        parts.append(tabulate(costs, headers, disable_numparse=True))
    return "\n\n".join(filter(None, [*parts, "\n".join(dict.fromkeys(stock.notes + patched.notes))]))


def _differences(precision: str, steps: Sequence[Comparison]) -> str:
    headers = ["step", "stock loss", "patched loss", "loss diff", "gradient diff"]
    if precision == "float32":
        bound = f"each parameter's gradient within {OF_ITS_NORM:.0e} of its norm plus {OF_THE_WHOLE:.0e} of the whole's"
        headers += "of bound", "worst parameter"
    else:
        bound = f"the gradient's error against float32 at most {TIMES_STOCKS} times stock's"
        headers += "stock error", "patched error", "ratio"
    rows = []
    for number, step in enumerate(steps, 1):
        cells = [str(number), *_figures(step)]
        result = (
            f"skipped: {step.skipped}" if step.skipped else "ok" if step.within_bound and not step.fault else "OVER"
        )
        rows.append([*cells, *[""] * (len(headers) - len(cells)), result])
    return f"The bound in {precision}: {bound}.\n\n{tabulate(rows, [*headers, 'result'], disable_numparse=True)}"


def _figures(step: Comparison) -> Iterator[str]:
    theirs, ours = sum(step.stock.losses), sum(step.patched.losses)
    yield from (f"{theirs:.6g}", f"{ours:.6g}", f"{abs(ours - theirs):.1e}") if step.stock.losses else ("-",) * 3
    if step.errors is not None:
        yield from (*(f"{value:.1e}" for value in (step.difference, *step.errors)), f"{step.ratio:.2f}")
    elif step.worst:
        yield from (f"{step.difference:.1e}", f"{step.of_bound:,.2f}", step.worst)


def _samples(found: Agreement) -> str:
    checks = [(f"rows that leave float32's tokens, of {found.rows:,}", found.parted, ",")]
    if found.tokens:
        checks.append((f"mean log-prob error, of {found.tokens:,} tokens", found.errors, ".1e"))
    rows = [
        [name, *(format(x, form) for x in each), "ok" if each.within_bound else "OVER"] for name, each, form in checks
    ]
    rows.append(["final width and generator state", "", "", "", "OTHER" if found.ending else "ok"])
    title = f"generate: {found.by_sampler} of {len(found.seconds)} calls by the sampler"
    return tabulate(rows, [title, "stock", "patched", "bound", "result"], disable_numparse=True)


def _times(name: str, seconds: Sequence[tuple[float, float]]) -> list[list[str]]:
    rows = [[f"first {name}, which compiles", *_pair(*seconds[0], "s")]]
    if later := seconds[1:]:
        theirs, ours = map(statistics.mean, zip(*later, strict=True))
        rows.append([f"later {name}s, mean of {len(later)}", *_pair(theirs, ours, "s")])
    return rows


def _step_costs(stock: Run, patched: Run) -> list[list[str]]:
    rows = _times("step", [(a.seconds, b.seconds) for a, b in zip(stock.steps, patched.steps, strict=True)])
    peaks = [max(step.peak_bytes or 0 for step in run.steps) / 2**30 for run in (stock, patched)]
    if all(peaks):
        kind = "resident" if stock.device in ("cpu", "mps", "xpu") else "allocated"
        rows.append([f"peak memory, {kind}", *_pair(peaks[0], peaks[1], "GiB")])
    return rows


def _pair(stock: float, patched: float, unit: str) -> list[str]:
    return [f"{stock:.3g} {unit}", f"{patched:.3g} {unit}", f"{stock / patched:.2f}x"]
