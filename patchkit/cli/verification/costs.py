"""The table of times and memory. The sides trained on the same batches, so each step is one pair."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tabulate import tabulate

from patchkit.cli.verification.chance import DRIFT, FEWEST_PAIRS, side_of
from patchkit.cli.verification.records import Cost, Run

Pair = tuple[float, float]  # stock's figure, and the patched run's

_TOO_FEW, _NO_DIFFERENCE, _NOT_PATCHED = "too few steps", "no measurable difference", "not patched"
_TIME, _MEMORY = ("faster", "slower"), ("less", "more")


class _Row(NamedTuple):
    name: str
    stock: str
    patched: str
    finding: str = ""


def costs(stock: Run, patched: Run, *, by_sampler: bool) -> str:
    """Empty if nothing within a step was patched: then any difference is the machine's."""
    has_update = patched.changed_steps and not patched.as_stock
    if not (has_update or by_sampler):
        return ""
    steps = [(theirs.cost, ours.cost) for theirs, ours in zip(stock.steps, patched.steps, strict=True)]
    later, rounds = steps[1:], _rounds(steps)
    busy = [_share_queued(side) for side in zip(*later, strict=True)] or [0.0, 0.0]
    drift = DRIFT * (1 - min(busy)) / (1 - max(busy))  # as far as the load alone would part equal sides

    rows = []
    update = [(theirs.seconds["update"], ours.seconds["update"]) for theirs, ours in later]
    if is_split := any(_samples(theirs) for theirs, _ in steps):
        sampling = [_mean([_sampling(*step) for step in each]) for each in rounds]
        replayed = [_mean([(theirs.seconds["replayed"],) * 2 for theirs, _ in each]) for each in rounds]
        updates = [_mean([(a.seconds["update"], b.seconds["update"]) for a, b in each]) for each in rounds]
        whole = [(sum(x for x, _ in y), sum(x for _, x in y)) for y in zip(sampling, replayed, updates, strict=True)]
        if any(theirs.seconds["sampling"] for theirs, _ in steps):
            rows.append(_times("sampling", [pair for pair in sampling if all(pair)], drift, is_patched=by_sampler))
        if any(theirs.seconds["replayed"] for theirs, _ in steps):
            rows.append(_times("rewards and other replayed calls", replayed, drift, is_patched=False))
            rows[-1] = rows[-1]._replace(finding="timed in stock only")
        rows += _times("update", update, drift, is_patched=has_update), _times("whole step", whole, drift)
    else:
        rows.append(_times("whole step, all update", update, drift))
    first = [
        x.seconds["sampling"] + x.seconds["update"] + x.compiling + steps[0][0].seconds["replayed"] for x in steps[0]
    ]
    rows.append(_Row("left out: step 1, the warm-up", *map(_seconds, first)))
    if any(compiling := [sum(cost.compiling for cost in side) for side in zip(*later, strict=True)]):
        rows.append(_Row("left out: later compilation", *map(_seconds, compiling)))
    if all(cost.peak_bytes for step in steps for cost in step):
        rows.append(_memory(stock.device, [(theirs.peak_bytes, ours.peak_bytes) for theirs, ours in steps]))

    table = tabulate(rows, [f"on {stock.device}", "stock", "patched", "patched is"], disable_numparse=True)
    period = len(rounds[0]) if is_split and rounds else len(steps) if is_split else 1
    return "\n".join([table, "", *_remarks(rows, steps, period, busy)]).rstrip()


def _remarks(
    rows: Sequence[_Row], steps: Sequence[tuple[Cost, Cost]], period: int, busy: Sequence[float]
) -> Iterator[str]:
    """`period` is the number of steps from one that samples to the next, or the least that it can be."""
    found = {row.finding for row in rows}
    if len(steps) > 1:
        yield f"Times are means for one step, after the first of {len(steps)}."
    if _TOO_FEW in found:
        yield f"A ratio needs at least --steps {FEWEST_PAIRS * period + 1}, and a script that trains for as long."
    elif _NO_DIFFERENCE in found:
        more = f"More steps, such as --steps {4 * len(steps)}, may show a difference of over {DRIFT - 1:.0%}."
        yield f"Where none is measurable, it is within the noise of these steps. {more}"
    if max(busy) > DRIFT - 1:
        shares = f"stock waited for a core for {busy[0]:.0%} of its time, and patched for {busy[1]:.0%}"
        yield f"The machine was busy: {shares}. The gap counts as noise."
    if any(_sampling(theirs, ours)[1] != ours.seconds["sampling"] for theirs, ours in steps[1:]):
        yield "The sides' completions differ in length. Where that widened the gap, the patched time was scaled."


def _samples(cost: Cost) -> bool:
    return bool(cost.seconds["sampling"] or cost.seconds["replayed"])


def _rounds(steps: Sequence[tuple[Cost, Cost]]) -> list[Sequence[tuple[Cost, Cost]]]:
    """One batch of samples may last for several steps. Each round has as many, ends in a new batch, and is warm."""
    ends = [number for number, (theirs, _) in enumerate(steps, 1) if _samples(theirs)]
    return [steps[start:end] for start, end in itertools.pairwise(ends)]


def _sampling(stock: Cost, patched: Cost) -> Pair:
    """At stock's length, the patched time would lie between its own and that scaled. This is nearest to stock's."""
    theirs, ours = stock.seconds["sampling"], patched.seconds["sampling"]
    scaled = ours if stock.columns == patched.columns else ours * stock.columns / max(patched.columns, 1)
    return theirs, statistics.median([ours, scaled, theirs])


def _share_queued(side: Sequence[Cost]) -> float:
    return min(sum(cost.queued for cost in side) / sum(sum(cost.seconds.values()) for cost in side), 0.99)


def _mean(pairs: Sequence[tuple[float, ...]]) -> Pair:
    theirs, ours = map(statistics.fmean, zip(*pairs, strict=True))
    return theirs, ours


def _times(name: str, pairs: Sequence[Pair], drift: float, *, is_patched: bool = True) -> _Row:
    if not pairs:
        return _Row(name, "-", "-", _TOO_FEW if is_patched else _NOT_PATCHED)
    means = _mean(pairs)
    finding = _finding(means, pairs, drift, _TIME) if is_patched else _NOT_PATCHED
    return _Row(name, _seconds(means[0]), _seconds(means[1]), finding)


def _memory(device: str, pairs: Sequence[Pair]) -> _Row:
    """The first step counts for the peak, but is no pair: the optimizer has no state until its end."""
    theirs, ours = map(max, zip(*pairs, strict=True))
    kind = "resident" if device in ("cpu", "mps", "xpu") else "allocated, without graph pools"
    sizes = f"{theirs / 2**30:.3g} GiB", f"{ours / 2**30:.3g} GiB"
    return _Row(f"peak memory, {kind}", *sizes, _finding((theirs, ours), pairs[1:], DRIFT, _MEMORY))


def _finding(shown: Pair, pairs: Sequence[Pair], drift: float, words: tuple[str, str]) -> str:
    """The ratio is that of the figures shown, and the range is that of the pairs."""
    if len(pairs) < FEWEST_PAIRS:
        return _TOO_FEW
    side = side_of(pairs, drift)
    if (ratio := math.pow(shown[0] / shown[1], side)) <= drift:
        return _NO_DIFFERENCE
    each = [math.pow(theirs / ours, side) for theirs, ours in pairs]
    return f"{ratio:.1f}x {words[side < 0]} ({min(each):.1f} to {max(each):.1f} by step)"


def _seconds(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 100 else f"{round(seconds, 4):.3g} s"
