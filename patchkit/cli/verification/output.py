"""What `verify` prints."""

from collections.abc import Iterator, Sequence

from tabulate import tabulate

from patchkit.cli.verification.agreement import Agreement
from patchkit.cli.verification.contract import OF_ITS_NORM, OF_THE_WHOLE, TIMES_STOCKS, Comparison, Verdict
from patchkit.cli.verification.costs import costs
from patchkit.cli.verification.expectation import MEAN, SCALE, SPREAD, Expectation
from patchkit.cli.verification.records import Run

_CHECKS = {MEAN: "distance of the means", SCALE: "size along the gradient", SPREAD: "spread between draws"}


def findings(stock: Run, patched: Run, verdict: Verdict) -> str:
    """Everything but the verdict's own line."""
    parts = [patched.report]
    if verdict.steps:
        parts.append(_differences(stock.precision, verdict.steps))
    if verdict.sampling:
        parts.append(_samples(verdict.sampling))
    if verdict.dropout:
        parts.append(_dropout(stock, patched, verdict.dropout))
    if verdict.steps:
        parts.append(costs(stock, patched, by_sampler=bool(verdict.sampling and verdict.sampling.by_sampler)))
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
    title = f"generate: {found.by_sampler} of {found.calls} calls by the sampler"
    return tabulate(rows, [title, "stock", "patched", "bound", "result"], disable_numparse=True)


def _dropout(stock: Run, patched: Run, found: Expectation) -> str:
    lines = [f"Dropout was off in the steps and their times, since it may draw other numbers: {stock.dropout}."]
    if found.untried:
        return f"{lines[0]}\nIt was NOT tried in expectation: {found.untried}."
    lines.append(f"It was then tried in expectation, on one micro-batch, with {len(stock.draws.drawn)} draws a side.")
    if stock.samples:
        lines.append("Sampling under dropout was not tried.")
    lines += (f"With dropout on, a real run saves less than the times show. {each}." for each in patched.draws.lost)
    rows = []
    for check in found.checks:
        figures = [f"{value:.3g}" for value in (check.stock, check.patched, check.bound)]
        figures[0] = "" if check.name == MEAN else figures[0]
        rows.append([_CHECKS[check.name], *figures, check.parameters, "ok" if check.within_bound else "OVER"])
    headers = [
        "under dropout, over the gradient's size",
        "stock",
        "patched",
        "allowed gap",
        "worst parameters",
        "result",
    ]
    return "\n".join([*lines, "", tabulate(rows, headers, disable_numparse=True)])
