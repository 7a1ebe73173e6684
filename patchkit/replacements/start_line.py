"""The report's rows for one optimizer step, as one line. Imports no torch."""

from collections.abc import Collection, Sequence

from patchkit.patcher.report import PathOutcome
from patchkit.patcher.wording import SAVINGS, listed
from patchkit.replacements.reasons import Why

_OF_THE_UPDATE = ("training", "regrouping", "head")
_BY_CHANCE = (Why.NO_SHARED_PREFIX.code, Why.NO_IDLE_ROWS.code)  # the next batch may differ


def start_line(
    trainer: str, model: str, rows: Sequence[PathOutcome], active: Collection[str], has_kernels: bool, sampler: str
) -> str:
    """`sampler` says why the step may have no row for sampling."""
    on, off = list[str](), dict[str, list[str]]()
    unpacked = ""  # why, since that also costs the savings that build on packing
    for feature, name in SAVINGS.items():
        own = [row for row in rows if _feature_of(row) == feature and row.code != Why.PADDED.code]
        ran = [row.backend for row in own if row.status == "ran"]
        why = "; ".join(dict.fromkeys(_why(row) for row in own if row.code and row.code not in _BY_CHANCE))
        if ran or (own and not why):
            graphs = " with CUDA graphs" * any("CUDA graph" in backend for backend in ran)
            on.append(name + graphs + (f" (in part: {why})" if why else "" if ran else " (nothing to save yet)"))
            unpacked = "" if feature == "packing" else unpacked
            continue
        if feature not in active:
            why = (
                "switched off"
                if feature in ("head", "packing", "layers") or (feature == "sampling" and sampler)
                else ""
            )
        elif feature == "layers" and not has_kernels:
            why = "they need a GPU with Triton"
        elif feature == "sampling":
            why = why or sampler
        elif feature in ("packing", "layers") or any(row.feature == feature for row in rows):
            why = why or unpacked
        if feature in ("head", "packing"):
            unpacked = why
        if why:
            off.setdefault(why, []).append(name)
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
