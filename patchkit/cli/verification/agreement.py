"""Whether the patched run samples as stock does. Errors are against float32: the third run, or else stock itself."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from patchkit.cli.verification.records import Sample

# What float32's own rounding may do: to a log-prob on average, and the share of tokens that it tips at a near-tie.
LOGPROB_FLOOR = NEAR_TIES = 1e-4
# For chance. The square root of a count of rare events varies by 0.5, and in half precision stock's count varies too.
_ROOTS_IN_FLOAT32, _ROOTS_IN_HALF = 1, 3
_OF_A_MEAN = 3  # standard errors. A few tokens may hold most of the error, as when a near-tie picks another expert.


class _Call(NamedTuple):
    number: int
    stock: Sample
    patched: Sample
    exact: Sample


class Figures(NamedTuple):
    stock: float
    patched: float
    bound: float

    @property
    def within_bound(self) -> bool:
        return self.patched <= self.bound


@dataclass(frozen=True)
class Agreement:
    rows: int  # that differ from each other
    parted: Figures  # how many of those leave float32's tokens
    tokens: int
    errors: Figures  # the mean error of their log-probs
    ending: str  # how a call ended otherwise than stock's
    calls: int
    by_sampler: int  # of those

    def faults(self) -> Iterator[str]:
        if not (errors := self.errors).within_bound:
            yield f"the log-probs are {errors.patched:.1e} from float32's, where the bound is {errors.bound:.1e}"
        if not (parted := self.parted).within_bound:
            yield f"{parted.patched} of {self.rows} rows leave float32's tokens, where rounding explains {parted.bound}"
        if self.ending:
            yield self.ending


def agreement(
    stock: Sequence[Sample | None],
    patched: Sequence[Sample | None],
    exact: Sequence[Sample | None] | None,
    times: float,
) -> Agreement | None:
    """In half precision the patched errors may be `times` stock's. None if no call can be compared."""
    sides = enumerate(zip(stock, patched, stock if exact is None else exact, strict=False), 1)
    calls = [_Call(number, a, b, c) for number, (a, b, c) in sides if a and b and c]
    if not calls:
        return None
    alike = list(_begun_alike(calls))
    _, theirs, their_tokens = np.sum([_partings(call.stock, call.exact) for call in alike], 0).tolist()
    rows, ours, our_tokens = np.sum([_partings(call.patched, call.exact) for call in alike], 0).tolist()
    expected = our_tokens * (times * theirs / max(their_tokens, 1) + NEAR_TIES)
    allowed = int((math.sqrt(expected) + (_ROOTS_IN_FLOAT32 if exact is None else _ROOTS_IN_HALF)) ** 2)
    return Agreement(
        rows,
        Figures(theirs, ours, allowed),
        *_errors(calls, times),
        next(filter(None, map(_ending, alike)), ""),
        len(calls),
        sum(call.patched.by_sampler for call in calls),
    )


def _begun_alike(calls: Sequence[_Call]) -> Iterator[_Call]:
    """A processor or criterion of the script's may remember, so once it has seen other tokens it may act otherwise."""
    has_parted = False
    for call in calls:
        if not (call.stock.has_callbacks and has_parted):
            yield call
        if call.stock.has_callbacks:
            has_parted |= not all(np.array_equal(call.stock.tokens, side.tokens) for side in (call.patched, call.exact))


def _partings(side: Sample, exact: Sample) -> tuple[int, int, int]:
    """The rows, those that part, and the tokens up to there. Equal rows, as greedy decoding gives, count once."""
    width = min(side.tokens.shape[1], exact.tokens.shape[1])
    pairs = np.unique(np.stack([side.tokens[:, :width], exact.tokens[:, :width]], 1), axis=0)
    together = np.logical_and.accumulate(pairs[:, 0] == pairs[:, 1], 1)
    parted = int((~together[:, -1]).sum())
    return len(pairs), parted, parted + int((together & (pairs[:, 1] != exact.pad))[:, exact.start :].sum())


def _ending(call: _Call) -> str:
    theirs, ours = call.stock.tokens, call.patched.tokens
    width = min(theirs.shape[1], ours.shape[1])
    is_same = np.array_equal(theirs[:, :width], ours[:, :width])
    if theirs.shape != ours.shape:
        return f"call {call.number} gave {ours.shape[1]} columns, and stock's {theirs.shape[1]}" if is_same else ""
    if call.patched.state != call.stock.state and (is_same or not call.stock.has_callbacks):
        return f"call {call.number} left torch's generator in another state than stock's"
    return ""


def _errors(calls: Sequence[_Call], times: float) -> tuple[int, Figures]:
    parts: list[np.ndarray] = [np.zeros((3, 0), np.float32)]
    for _, stock, patched, exact in calls:
        if stock.logprobs is not None and patched.logprobs is not None and exact.logprobs is not None:
            width = min(each.shape[1] for each in (stock.logprobs, patched.logprobs, exact.logprobs))
            sides = np.stack([each[:, :width] for each in (stock.logprobs, patched.logprobs, exact.logprobs)])
            is_real = stock.tokens[:, stock.start : stock.start + width] != stock.pad
            parts.append(sides[:, is_real & np.isfinite(sides[[0, 2]]).all(0)])
    logprobs = np.unique(np.concatenate(parts, 1), axis=1)
    if not (count := logprobs.shape[1]):
        return 0, Figures(0, 0, LOGPROB_FLOOR)
    theirs, ours = np.abs(logprobs[:2] - logprobs[2])
    chance = _OF_A_MEAN * float(np.linalg.norm(ours[np.isfinite(ours)])) / count
    return count, Figures(
        float(theirs.mean()), float(ours.mean()), times * float(theirs.mean()) + LOGPROB_FLOOR + chance
    )
