"""How far patchkit reached into the patched run, and so what a comparison with stock can prove."""

from collections.abc import Collection

from patchkit.patcher.errors import STRICT, PatchkitError
from patchkit.patcher.report import Report


def changed_the_steps(report: Report) -> bool:
    """Data is prepared before the first step."""
    return any(path.status == "ran" and path.feature != "dataset" for path in report.paths)


def why_stock_trained(report: Report, active: Collection[str], *, has_trainer: bool) -> str:
    """Empty if the training pass was patchkit's, or was not asked to be. A lone kernel does not make it so."""
    passes = [path for path in report.paths if path.stage == "training"]
    if "head" not in active or any(path.status == "ran" for path in passes):
        return ""
    if not passes and not has_trainer and changed_the_steps(report):  # a loop of one's own gets only the kernels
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
