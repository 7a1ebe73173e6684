"""The registry, filled: `rules` changes TRL's source, and `scoring` is what the changed source calls.

Importing this, or `rules`, imports neither torch nor TRL.
"""

from collections.abc import Iterable

from patchkit.patcher.registry import Registry
from patchkit.patcher.report import Journal
from patchkit.replacements.rules import chunked_loss, dpo_logits, fused_head, policy_logits

PACKAGES = ("trl", "transformers")
FEATURES = ("head", "packing", "shared-prompt", "skip-zero", "layers", "dataset")

JOURNAL = Journal()
RL_REPLACEMENTS = Registry("patchkit", "RL_REPLACEMENTS")

RL_REPLACEMENTS.add_lazy("linear_logprobs", "patchkit.kernels:linear_logprobs")
RL_REPLACEMENTS.add_lazy("score_labels", "patchkit.replacements.scoring.fused_head:score_labels")
RL_REPLACEMENTS.add_lazy("score_completions", "patchkit.replacements.scoring.full_logits:score_completions")
RL_REPLACEMENTS.add_lazy("score_pairs", "patchkit.replacements.scoring.full_logits:score_pairs")
RL_REPLACEMENTS.add_lazy("scoring_model", "patchkit.replacements.scoring.chunked_loss:scoring_model")

for _rule in (*fused_head.RULES, *policy_logits.RULES, *dpo_logits.RULES, *chunked_loss.RULES):
    RL_REPLACEMENTS.add_rule(_rule)


def named_features(argument: str, names: str | Iterable[str]) -> set[str]:
    """The features that `argument` names. Raises ValueError, listing the valid ones, if any is unknown."""
    chosen = {names} if isinstance(names, str) else set(names)
    known = dict.fromkeys([*FEATURES, *(rule.feature for rule in RL_REPLACEMENTS.rules)])
    if unknown := sorted(map(repr, chosen.difference(known))):
        raise ValueError(f"{argument} names an unknown feature: {', '.join(unknown)}. Choose from {', '.join(known)}.")
    return chosen
