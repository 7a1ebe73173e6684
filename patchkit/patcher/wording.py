"""A lost saving, as one message: what is lost, the code, why, and the remedy."""

from collections.abc import Iterable

from patchkit.patcher.reasons import Reason

SAVINGS = {
    "head": "fused head",
    "packing": "packing",
    "shared-prompt": "shared prompts",
    "skip-zero": "zero-gradient skipping",
    "layers": "fused layers",
    "sampling": "fast sampler",
}
_OF_RULES = SAVINGS | {
    "head": "the fused head and the packing that needs it",
    "layers": "some of its speed-ups for layers",
    "sampling": "the fast sampler",
    "dataset": "fast data preparation",
    "start-line": "the line that says what is on",
}
# By feature, or by stage where that loses less.
_LOSSES = {
    "sampling": "leaves sampling to transformers' slower generate",
    "head": "trains more slowly, without patchkit's fused head, packing or fused layers",
    "packing": "trains more slowly, without packing, shared prompts or fused layers",
    "shared-prompt": "runs a prompt again for each row that has it",
    "regrouping": "shares fewer prompts, as it cannot group rows by prompt",
    "skip-zero": "runs the backward pass for rows with an advantage of 0",
    "layers": "runs some or all of its layers unfused, which is slower",
    "dataset": "prepares its data at stock speed",
}


def listed(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def savings(features: Iterable[str]) -> str:
    """What a module loses with the rules of those features."""
    return listed(_OF_RULES.get(feature, f"the feature {feature}") for feature in dict.fromkeys(features))


def explained(loss: str, reason: Reason) -> str:
    return f"{loss} [{reason.code}]: {reason.text.rstrip('.')}. {reason.remedy}"


def call_loss(feature: str, trainer: str, stage: str, reason: Reason) -> str:
    lost = {stage if stage == "regrouping" else feature, reason.also_costs}
    if "head" in lost:
        lost -= {"packing", "regrouping"}
    effects = [effect for name, effect in _LOSSES.items() if name in lost] or [f"runs without {feature}"]
    return explained(f"{trainer} {', and '.join(effects)}", reason)
