"""An answer, for people."""

import textwrap
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from patchkit.cli.explanation.answer import Answer
from patchkit.cli.explanation.memory import Estimate
from patchkit.patcher.report import PathOutcome, rule_table
from patchkit.replacements import FEATURES
from patchkit.replacements.reasons import TrainerWhy
from patchkit.replacements.start_line import BY_CHANCE

_WIDTH = 100
_SAMPLERS = {"patchkit": "patchkit's", "generate": "transformers' generate"}
_FITS = {"yes": "It fits", "no": "It does not fit", "unless rows are long": "Unless rows are long, it fits"}


def _listed(heading: str, items: Iterable[str]) -> str:
    lines = [textwrap.fill(each, _WIDTH, initial_indent="- ", subsequent_indent="  ") for each in items]
    return "\n".join([heading, *lines]) if lines else ""


def _joined(names: Iterable[str], separator: str = ", ") -> str:
    return separator.join(dict.fromkeys(names))


def _losses(paths: Sequence[PathOutcome]) -> list[PathOutcome]:
    """Without those of a made-up batch that offered nothing, where another did."""
    ran = {each.feature for each in paths if each.status == "ran"}
    return [each for each in paths if each.status != "ran" and not (each.code in BY_CHANCE and each.feature in ran)]


def _savings(paths: Sequence[PathOutcome]) -> str:
    rows, losses = [], _losses(paths)
    for feature in FEATURES:
        ran = [each for each in paths if (each.feature, each.status) == (feature, "ran")]
        codes = _joined(f"[{each.code}]" for each in losses if each.feature == feature)
        ways = [each.backend for each in ran if each.trainer != "any"]
        kernels = _joined(each.stage for each in ran if each.trainer == "any")
        how = _joined(ways or ([f"single kernels: {kernels}"] if kernels else []), "; ")
        if ran or codes:
            verdict = "no" if not ran else "yes" if ways and not codes else "in part"
            rows.append((feature, verdict, " ".join(filter(None, (how, codes)))))
    table = tabulate(rows, ("saving", "runs", "how, or why not"), maxcolwidths=[None, None, 72]) if rows else ""
    return table or "No saving would run."


def _reasons(paths: Sequence[PathOutcome]) -> str:
    groups: dict[tuple[str, str, str], list[PathOutcome]] = {}
    for each in _losses(paths):
        groups.setdefault((each.code, each.reason, each.remedy), []).append(each)
    items = []
    for (code, reason, remedy), lost in groups.items():
        where = f"{_joined(each.feature for each in lost)} ({_joined(each.stage for each in lost)})"
        items.append(f"[{code}] {where}: {reason.removesuffix('.')}. {remedy}")
    return _listed("Why not, and what to change:", items)


def _memory(answer: Answer, estimate: Estimate) -> str:
    names = dict.fromkeys(name for parts in estimate.phases.values() for name in parts)
    rows = [(name, *(parts.get(name) for parts in estimate.phases.values())) for name in names]
    rows.append(("total", *(sum(parts.values()) for parts in estimate.phases.values())))
    verdict = f"Peak memory: about {estimate.peak_gib:.1f} GiB."
    verdict += f" The smallest GPU that would do has {estimate.needed_gib:.1f} GiB."
    if answer.gpu and estimate.fits:
        verdict += f"\n{_FITS[estimate.fits]} in {answer.gpu.gib:.0f} GiB."
    return f"{verdict}\n\n{tabulate(rows, ('GiB', *estimate.phases), floatfmt='.2f')}"


def text_of(answer: Answer) -> str:
    if answer.estimate is None:
        at_most = "the fast sampler where it calls generate, and the kernels for norms, RoPE and MLPs"
        reason = TrainerWhy.NO_RULE(trainer=answer.trainer, gets=f"at most {at_most}")
        return textwrap.fill(f"[{reason.code}] {reason.text}. {reason.remedy}", _WIDTH)
    gpu = answer.gpu.name if answer.gpu else "a GPU such as an H100 (name yours with --gpu)"
    parts = (
        f"{answer.trainer} with {answer.model}, on {gpu}",
        _savings(answer.paths),
        answer.sampler and f"Sampler: {_SAMPLERS.get(answer.sampler, answer.sampler)}",
        _reasons(answer.paths),
        answer.rules and f"Rules that do not fit the installed source:\n{rule_table(answer.rules)}",
        _memory(answer, answer.estimate),
        _listed("The estimate assumes:", answer.estimate.assumptions),
        _listed("Not tried:", answer.untried),
    )
    return "\n\n".join(each for each in parts if each)
