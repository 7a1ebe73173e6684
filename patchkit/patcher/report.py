"""What applied to the source, what ran, and what was swapped at run time."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, astuple, dataclass, field
from typing import Any, Literal, Protocol

from patchkit.patcher.errors import STRICT, PatchkitError, warn
from patchkit.patcher.reasons import NOT_NEEDED, Reason
from patchkit.patcher.registry import Rule
from patchkit.patcher.rewrite import Status, Verdict
from patchkit.patcher.rule_reasons import RuleWhy
from patchkit.patcher.sources import package_of
from patchkit.patcher.wording import call_loss, explained, listed, savings

PathStatus = Literal["ran", "not-needed", "declined"]

_TOKEN_KINDS = ("stock", "run", "backward", "projected", "sampled")


@dataclass(frozen=True)
class RuleOutcome:
    rule: str
    feature: str
    package: str
    version: str
    module: str
    status: Status
    code: str
    reason: str
    remedy: str = ""

    @classmethod
    def of(cls, rule: Rule, verdict: Verdict, version: str) -> "RuleOutcome":
        return cls(rule.name, rule.feature, package_of(rule.module), version, rule.module, *verdict[1:])

    def complaint(self) -> str:
        return f"rule {self.rule} does not apply to {self.package} {self.version}: {self.reason}"


def rule_loss(declined: Sequence[RuleOutcome]) -> str:
    """One message for one module's declined rules. Those that only fall with another are left out."""
    causes: dict[Reason, list[RuleOutcome]] = {}
    for o in [o for o in declined if o.code != RuleWhy.RULE_LINKED.code] or declined:
        causes.setdefault(Reason(o.code, o.reason, remedy=o.remedy), []).append(o)
    parts = []
    for reason, (first, *others) in causes.items():
        rules = f"rules {listed(o.rule for o in (first, *others))} do" if others else f"rule {first.rule} does"
        lost = savings(o.feature for o in (first, *others))
        loss = f"{rules} not apply to {first.package} {first.version}, so {first.module} runs without {lost}"
        parts.append(explained(loss, reason))
    return " Also, ".join(parts)


@dataclass(frozen=True)
class PathOutcome:
    feature: str
    trainer: str
    stage: str
    status: PathStatus
    backend: str
    code: str
    reason: str
    calls: int
    remedy: str = ""


class SwapKind(Protocol):
    """Code that takes the place of a live object's own, which no rewrite of source shows."""

    feature: str
    replaces: str
    runs: str


@dataclass(frozen=True, order=True)
class SwapOutcome:
    feature: str
    target: str
    replaces: str
    runs: str


def _table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    from tabulate import tabulate

    widths = [None] * (len(headers) - 1) + [70]
    return tabulate(rows, headers, maxcolwidths=widths, disable_numparse=True, break_long_words=False)


def rule_table(outcomes: Iterable[RuleOutcome]) -> str:
    """A rule with one verdict on many modules takes one row."""
    modules: dict[tuple[str, ...], list[str]] = {}
    for o in outcomes:
        key = o.rule, o.feature, f"{o.package} {o.version}", o.status, o.code, o.reason
        modules.setdefault(key, []).append(o.module)
    rows = []
    for (*fields, reason), names in modules.items():
        rows.append((*fields, ": ".join(filter(None, [f"in {len(names)} modules" * (len(names) > 1), reason]))))
    return _table(("rule", "feature", "package", "status", "code", "reason"), rows)


@dataclass(frozen=True, repr=False)
class Report:
    """A snapshot. `rules` covers the modules imported so far, and `paths` the calls that reached a fast path."""

    rules: tuple[RuleOutcome, ...]
    paths: tuple[PathOutcome, ...]
    tokens: dict[str, int]
    swaps: tuple[SwapOutcome, ...] = ()
    seconds: dict[str, float] = field(default_factory=dict)

    def as_dict(self) -> dict[str, Any]:
        """Ready for `json.dumps`."""
        return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}

    def __repr__(self) -> str:
        if not self.rules and not self.paths:
            return "patchkit has changed nothing: it is off, or no module that it rewrites has been imported."
        needed = [outcome for outcome in self.rules if outcome.status != "not-needed"]
        rows = [(p.feature, p.trainer, p.stage, p.status, p.calls, p.code, p.backend or p.reason) for p in self.paths]
        headers = ("feature", "trainer", "stage", "status", "calls", "code", "backend or reason")
        parts = [rule_table(needed) if needed else "No rule was needed."]
        parts.append(_table(headers, rows) if rows else "No fast path has been reached.")
        outcomes: list[RuleOutcome | PathOutcome] = [*needed, *self.paths]
        if remedies := {o.code: o.remedy for o in outcomes if o.remedy not in ("", NOT_NEEDED)}:
            parts.append(_table(("code", "remedy"), list(remedies.items())))
        if self.swaps:
            parts.append(_table(("feature", "swapped at run time", "replaces", "runs"), list(map(astuple, self.swaps))))
        if self.tokens:
            counts = (f"{self.tokens[kind]:,} {kind}" for kind in _TOKEN_KINDS if kind in self.tokens)
            parts.append("tokens: " + ", ".join(counts))
        if "images" in self.tokens:
            parts.append(f"images: {self.tokens['images']:,} stock, {self.tokens['encoded']:,} encoded")
        if self.seconds:
            parts.append("seconds: " + ", ".join(f"{seconds:,.1f} {kind}" for kind, seconds in self.seconds.items()))
        return "\n\n".join(parts)


class Journal:
    """Where rewritten code records its choices, and where every decline becomes a warning or an error."""

    def __init__(self) -> None:
        self.strict = False
        self.show: Callable[[str], None] = warn
        self.tokens: Counter[str] = Counter()
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.swaps: set[tuple[SwapKind, str]] = set()  # each kind of swap that was made, with its target
        self._calls: Counter[tuple[str, str, str, PathStatus, str, str, str, str]] = Counter()
        self._warned: set[str] = set()

    def record(self, feature: str, trainer: str, stage: str, outcome: Reason | str) -> None:
        """`outcome` is why the feature did not run, or else how it did."""
        if isinstance(outcome, str):
            self._calls[feature, trainer, stage, "ran", outcome, "", "", ""] += 1
            return
        status: PathStatus = "not-needed" if outcome.expected else "declined"
        self._calls[feature, trainer, stage, status, "", outcome.code, outcome.text, outcome.remedy] += 1
        if status == "declined":
            self.complain(call_loss(feature, trainer, stage, outcome), f"{trainer} [{outcome.code}]: {outcome.text}")

    def count(self, feature: str, trainer: str) -> int:
        return sum(calls for key, calls in self._calls.items() if key[:2] == (feature, trainer))

    def complain(self, message: str, cause: str = "") -> None:
        if self.strict:
            raise PatchkitError(STRICT + message)
        self.warn(message, cause)

    def warn(self, message: str, cause: str = "") -> None:
        """Once for each `cause`, though it may cost several features."""
        if (cause or message) not in self._warned:
            self._warned.add(cause or message)
            self.show(f"patchkit: {message}")

    def paths(self) -> tuple[PathOutcome, ...]:
        return tuple(PathOutcome(*key[:-1], calls, key[-1]) for key, calls in self._calls.items())

    def swapped(self) -> tuple[SwapOutcome, ...]:
        return tuple(sorted(SwapOutcome(s.feature, target, s.replaces, s.runs) for s, target in self.swaps.copy()))


JOURNAL = Journal()
