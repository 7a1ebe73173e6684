"""Whether two sides' gradients under dropout agree in expectation, each within the draws' own standard errors."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from patchkit.cli.verification.records import Draws, Sketches

# A run makes about a hundred checks, and a right one should fail none.
_STANDARD_ERRORS = 6
_TAIL = 14  # a chance of exp(-14)
_ROUNDING, _FLOOR = 2, 1e-4  # times the sides' distance without dropout; and of the gradient's norm

MEAN, SCALE, SPREAD = "mean", "scale", "spread"


class Check(NamedTuple):
    """Its figures are relative to the size of stock's gradient for those parameters."""

    name: str
    parameters: str
    stock: float
    patched: float
    bound: float  # on their difference

    @property
    def of_bound(self) -> float:
        return abs(self.patched - self.stock) / self.bound

    @property
    def within_bound(self) -> bool:
        return self.of_bound <= 1


class Expectation(NamedTuple):
    """No checks, if it was not tried."""

    checks: tuple[Check, ...] = ()  # of each kind, the one that comes nearest to its bound
    untried: str = ""  # why

    def faults(self) -> Iterator[str]:
        for check in self.checks:
            if not check.within_bound:
                yield f"the {check.name} for {check.parameters} differs by {check.of_bound:.1f} times its bound"


def expectation(stock: Draws, patched: Draws) -> Expectation:
    if not (stock.drawn and patched.drawn):
        return Expectation(untried=stock.untried if not stock.drawn else patched.untried)
    if not stock.is_finite() or (stock.is_scaled and not patched.is_finite()):
        return Expectation(untried="a gradient overflowed")
    if not patched.is_finite():
        return Expectation((Check(MEAN, "the model", 0, math.inf, 1),))
    checks = [check for name in stock.plain for check in _checks(name, stock, patched)]
    kinds = ([check for check in checks if check.name == name] for name in (MEAN, SCALE, SPREAD))
    found = Expectation(tuple(max(kind, key=lambda check: check.of_bound) for kind in kinds if kind))
    if any(found.faults()):
        return found
    if not checks:
        return Expectation(untried="the gradient of the micro-batch was zero")
    if not patched.has_fast_path:
        return Expectation(untried="the trainer's compute_loss alone reached no fast path")
    if not any(check.name == SPREAD and check.bound < check.stock for check in checks):
        return Expectation(untried="its effect is too weak or too uneven for even its absence to show. Raise --draws")
    return found


def _checks(name: str, stock: Draws, patched: Draws) -> Iterator[Check]:
    theirs, ours, apart = (_stacked(name, each) for each in (stock.drawn, patched.drawn, patched.apart))
    plain, other = _stacked(name, [stock.plain, patched.plain])
    if not (size := float(np.linalg.norm(theirs, axis=1).mean())):
        return
    rounding = _ROUNDING * float(np.linalg.norm(plain - other)) + _FLOOR * size

    def check(kind: str, first: float, second: float, chance: float) -> Check:
        return Check(kind, name, first / size, second / size, (chance + rounding) / size)

    def of_numbers(kind: str, first: np.ndarray, second: np.ndarray) -> Check:
        error = math.sqrt(first.var(ddof=1) / len(first) + second.var(ddof=1) / len(second))
        return check(kind, first.mean(), second.mean(), _STANDARD_ERRORS * error)

    yield check(MEAN, 0, float(np.linalg.norm(theirs.mean(0) - ours.mean(0))), _distance_by_chance(theirs, ours))
    if length := np.linalg.norm(plain):  # one direction has far less noise than all of them
        yield of_numbers(SCALE, theirs @ plain / length, ours @ plain / length)
    yield of_numbers(SPREAD, _gaps(theirs), _gaps(apart))


def _stacked(name: str, draws: Sequence[Sketches]) -> np.ndarray:
    return np.stack([draw[name] for draw in draws], dtype=np.float64)


def _gaps(draws: np.ndarray) -> np.ndarray:
    """Between the draws of each pair. Unlike distances from the mean, these are independent."""
    return np.linalg.norm(draws[:-1:2] - draws[1::2], axis=1) / math.sqrt(2)


def _distance_by_chance(*sides: np.ndarray) -> float:
    """Of two means. Laurent and Massart's bound on a weighted sum of chi-squares, with the draws' own covariance."""
    deviations = np.concatenate([(x - x.mean(0)) / math.sqrt(len(x) * (len(x) - 1)) for x in sides])
    variances = np.linalg.eigvalsh(deviations @ deviations.T)
    return math.sqrt(variances.sum() + 2 * math.sqrt(_TAIL) * np.linalg.norm(variances) + 2 * _TAIL * variances.max())
