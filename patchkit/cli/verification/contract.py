"""What the runs prove: how far patchkit reached into the patched one, and whether their records keep the contract."""

import enum
import math
import statistics
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from patchkit.cli.verification.agreement import Agreement, agreement
from patchkit.cli.verification.expectation import Expectation, expectation
from patchkit.cli.verification.records import Run, Sketches, Step
from patchkit.patcher.errors import STRICT, PatchkitError
from patchkit.patcher.report import Report

OF_ITS_NORM, OF_THE_WHOLE = 1e-4, 1e-6  # float32
TIMES_STOCKS = 1.5  # bfloat16 and float16
_BY_CHANCE = 2 * TIMES_STOCKS  # how far one step may go when a few rows hold all its error
_NO_REFERENCE = 0.5  # an error of stock's against float32 that leaves room for any fault
# The contract does not bound the loss. These catch a fault that leaves the gradient alone: relative, and absolute.
_LOSS_IN_FLOAT32, _LOSS_IN_HALF = (1e-3, 1e-5), (0.05, 0.01)


class Outcome(enum.IntEnum):
    """The exit status."""

    PASSED = 0
    MISMATCH = 1
    INCONCLUSIVE = 2


@dataclass(frozen=True)
class Comparison:
    """One step. Differences and errors are relative to the whole gradient's norm."""

    stock: Step
    patched: Step
    skipped: str = ""  # why it proves nothing
    fault: str = ""  # any but the gradient's size
    difference: float = math.nan
    worst: str = ""  # the parameter that comes nearest to its float32 bound
    of_bound: float = math.nan  # its difference over that bound
    errors: tuple[float, float] | None = None  # stock's and the patched run's, against float32

    @property
    def ratio(self) -> float:
        assert self.errors is not None
        return _over(self.errors[1], self.errors[0])

    @property
    def within_bound(self) -> bool:
        """The float32 bound is always enough: with only a reward model in bfloat16, stock has no error at all."""
        return self.of_bound <= 1 or (self.errors is not None and self.ratio <= TIMES_STOCKS)


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str
    steps: tuple[Comparison, ...] = ()
    sampling: Agreement | None = None
    dropout: Expectation | None = None


def other_inputs(stock: Run, other: Run) -> str | None:
    """How a run failed to repeat stock's weights and batches, as the rest of a sentence about it."""
    for number, (ours, theirs) in enumerate(zip(other.steps, stock.steps, strict=False), 1):
        if ours.weights != theirs.weights:
            return f"had other weights at step {number}"
        if ours.batches != theirs.batches:
            return f"had other batches at step {number}"
    if other.diverged:
        return f"called {other.diverged} with other inputs at step {len(other.steps) + 1}"
    if len(other.steps) != len(stock.steps):
        return f"ended after {len(other.steps)} of {len(stock.steps)} steps"
    return None


def judge(stock: Run, patched: Run, reference: Run | None = None) -> Verdict:
    """`reference` is the float32 run, if the others were in half precision."""
    if how := other_inputs(stock, patched):
        return Verdict(Outcome.MISMATCH, f"the patched run {how}.")
    if reference is not None and (how := other_inputs(stock, reference)):
        return Verdict(Outcome.INCONCLUSIVE, f"the float32 run {how}, so it is no reference.")
    exact = [None] * len(stock.steps) if reference is None else reference.steps
    steps = tuple(map(_compare, stock.steps, patched.steps, exact))
    sampling = agreement(stock.samples, patched.samples, reference.samples if reference else None, TIMES_STOCKS)
    dropout = expectation(stock.draws, patched.draws) if stock.dropout else None
    return Verdict(*next(_findings(steps, sampling, dropout, patched)), steps, sampling, dropout)


def _findings(
    steps: tuple[Comparison, ...], sampling: Agreement | None, dropout: Expectation | None, patched: Run
) -> Iterator[tuple[Outcome, str]]:
    """The gravest first."""
    compared = {number: step for number, step in enumerate(steps, 1) if not step.skipped}
    missed = {number: step for number, step in compared.items() if not step.fault and not step.within_bound}
    ratios = [min(step.ratio, 1) if step.of_bound <= 1 else step.ratio for step in compared.values() if step.errors]
    usual = statistics.geometric_mean([max(ratio, 0.1) for ratio in ratios]) if ratios else math.nan
    for number, step in compared.items():
        if step.fault:
            yield Outcome.MISMATCH, f"at step {number}, {step.fault}."
        elif number in missed and not (step.errors and step.ratio <= _BY_CHANCE and usual <= TIMES_STOCKS):
            yield Outcome.MISMATCH, f"at step {number}, {_miss(step)}."
    if (finite := [step for step in steps if not step.stock.overflowed]) and all(s.patched.overflowed for s in finite):
        yield Outcome.MISMATCH, "the patched gradient overflowed at every step at which stock's did not."
    for fault in sampling.faults() if sampling else ():
        yield Outcome.MISMATCH, f"in sampling, {fault}."
    for fault in dropout.faults() if dropout else ():
        yield Outcome.MISMATCH, f"under dropout, {fault}."
    for number, step in missed.items():
        chance = "Rounding can do that when a few rows hold all the error; verify in float32 to settle it."
        yield Outcome.INCONCLUSIVE, f"at step {number}, {_miss(step)}, but {usual:.2f} on average. {chance}"
    if not compared:
        reasons = ", or ".join(dict.fromkeys(step.skipped for step in steps))
        yield Outcome.INCONCLUSIVE, f"no step could be compared: {reasons}. More --steps may reach one."
    if patched.as_stock:
        others = f" Only {' and '.join(patched.fast_paths)} ran." if patched.fast_paths else ""
        yield Outcome.INCONCLUSIVE, f"the training pass ran as stock: {patched.as_stock}.{others}"
    if not patched.fast_paths:
        yield Outcome.INCONCLUSIVE, "no fast path ran, so stock was compared with stock. The report says why."
    count = f"{len(compared)} of {len(steps)} steps" if len(compared) < len(steps) else "every step"
    untried = " Dropout was not tried." if dropout and dropout.untried else ""
    yield Outcome.PASSED, f"the contract holds at {count}, with {', '.join(patched.fast_paths)}.{untried}"


def _miss(step: Comparison) -> str:
    if step.errors is None:
        return f"the gradient of {step.worst} differs by {step.of_bound:,.1f} times its bound"
    return f"the gradient's error is {step.ratio:.2f} times stock's, where the bound is {TIMES_STOCKS}"


def _compare(stock: Step, patched: Step, reference: Step | None) -> Comparison:
    whole = _distance(stock.gradients, {})
    if stock.overflowed or patched.overflowed:
        return Comparison(stock, patched, skipped="the loss scale overflowed")
    if not math.isfinite(whole):
        return Comparison(stock, patched, skipped="stock's gradient is not finite")
    if not math.isfinite(ours := _distance(patched.gradients, {})):
        return Comparison(stock, patched, fault="the patched gradient is not finite")
    if lonely := sorted(stock.gradients.keys() ^ patched.gradients.keys()):
        return Comparison(stock, patched, fault=f"only one side has a gradient for {lonely[0]}")
    if not whole and not ours:
        return Comparison(stock, patched, skipped="all gradients are zero")

    shares = {
        name: _over(_norm(patched.gradients[name] - part), OF_ITS_NORM * _norm(part) + OF_THE_WHOLE * whole)
        for name, part in stock.gradients.items()
    }
    worst, errors = max(shares, key=shares.__getitem__), None
    if reference is not None:
        exact = reference.gradients
        theirs, ours = (_over(_distance(side.gradients, exact), _distance(exact, {})) for side in (stock, patched))
        errors = theirs, ours
        if not theirs <= _NO_REFERENCE and not ours > _BY_CHANCE * theirs and shares[worst] > 1:
            return Comparison(stock, patched, skipped=f"stock itself is {theirs:.0%} from float32")
    difference = _over(_distance(patched.gradients, stock.gradients), whole)
    step = Comparison(stock, patched, "", "", difference, worst, shares[worst], errors)
    if step.within_bound and not _same_loss(stock, patched, reference):
        fault = f"the loss is {sum(patched.losses):.6g}, and stock's is {sum(stock.losses):.6g}"
        return Comparison(stock, patched, "", fault, difference, worst, shares[worst], errors)
    return step


def _same_loss(stock: Step, patched: Step, reference: Step | None) -> bool:
    theirs, ours, exact = (sum(step.losses) for step in (stock, patched, reference or stock))
    relative, absolute = _LOSS_IN_FLOAT32 if reference is None else _LOSS_IN_HALF
    allowed = TIMES_STOCKS * abs(theirs - exact) + relative * sum(map(abs, stock.losses)) + absolute
    return abs(ours - exact) <= allowed or not math.isfinite(theirs)


def _norm(values: np.ndarray) -> float:
    return float(np.linalg.norm(values.astype(np.float64)))


def _distance(first: Sketches, second: Sketches) -> float:
    zero = np.zeros(1, np.float32)
    return math.hypot(*(_norm(first.get(name, zero) - second.get(name, zero)) for name in first.keys() | second.keys()))


def _over(size: float, unit: float) -> float:
    return size / unit if unit else math.inf if size else 0.0


def changed_the_steps(report: Report) -> bool:
    """Data is prepared before the first step, and sampling is timed apart."""
    return any(path.status == "ran" and path.feature != "dataset" and path.stage != "sampling" for path in report.paths)


def why_stock_trained(report: Report, active: Collection[str], *, has_trainer: bool) -> str:
    """Empty if the training pass was patchkit's, or was not asked to be. A lone kernel does not make it so."""
    passes = [path for path in report.paths if path.stage == "training"]
    if "head" not in active or any(path.status == "ran" for path in passes):
        return ""
    has_run = any(path.status == "ran" and path.feature != "dataset" for path in report.paths)
    if not passes and not has_trainer and has_run:  # a loop of one's own gets only the kernels and the sampler
        return ""
    return "; ".join(dict.fromkeys(path.reason for path in passes)) or "it never reached a fast path"


def strict_decline(error: BaseException | None) -> str:
    """The decline that `strict` raised, if that is behind `error`."""
    seen = []
    while error is not None and error not in seen:
        if isinstance(error, PatchkitError) and (reason := str(error).partition(STRICT)[2]):
            return reason
        seen.append(error)
        error = error.__cause__ or error.__context__
    return ""
