"""The report's rows for one optimizer step, as one line. Imports no torch."""

from collections.abc import Mapping, Sequence

from patchkit.patcher.report import PathOutcome
from patchkit.patcher.wording import SAVINGS, listed
from patchkit.replacements.reasons import Why

_OF_THE_UPDATE = ("training", "regrouping", "head")
BY_CHANCE = (Why.NO_SHARED_PREFIX.code, Why.NO_IDLE_ROWS.code)  # the next batch may differ
_NO_CAUSE = (*BY_CHANCE, Why.PADDED.code)


def start_line(trainer: str, model: str, rows: Sequence[PathOutcome], absences: Mapping[str, str]) -> str:
    """`absences` says why a feature may have no row."""
    on, off = list[str](), dict[str, list[str]]()
    unpacked = ""  # why there is no head or no packing, which costs the savings that build on those
    for feature, name in SAVINGS.items():
        own = [row for row in rows if _feature_of(row) == feature]
        ran = [row.backend for row in own if row.status == "ran"]
        why = "; ".join(dict.fromkeys(_why(row) for row in own if row.code and row.code not in _NO_CAUSE))
        if ran or (not why and any(row.code in BY_CHANCE for row in own)):
            graphs = " with CUDA graphs" * any("CUDA graph" in backend for backend in ran)
            on.append(name + graphs + (f" (in part: {why})" if why else "" if ran else " (nothing to save yet)"))
        elif why := why or absences.get(feature) or unpacked * bool(own or feature in ("packing", "layers")):
            off.setdefault(why, []).append(name)
        if feature in ("head", "packing"):
            unpacked = "" if ran else why
    if any(row.trainer == "any" for row in rows) and not any(each.startswith(SAVINGS["layers"]) for each in on):
        on.append("single Triton kernels")
    line = f"patchkit: {trainer} on {model}. On: {', '.join(on) or 'nothing'}."
    if off:
        line += f" Off: {'; '.join(f'{listed(names)} ({why})' for why, names in off.items())}."
    has_remedies = any(row.code and f"[{row.code}]" in line for row in rows)
    return line + " For remedies, print(patchkit.report())." * has_remedies


def _feature_of(row: PathOutcome) -> str | None:
    """Evaluation and the reference passes are left out, and an unfused layer in sampling counts against the sampler."""
    return "sampling" if row.stage == "sampling" else row.feature if row.stage in _OF_THE_UPDATE else None


def _why(row: PathOutcome) -> str:
    """A decline has had its own warning."""
    return f"see the warning [{row.code}]" if row.status == "declined" else f"{row.reason} [{row.code}]"
