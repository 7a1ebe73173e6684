"""The registry, filled: `rules` changes upstream source, which then calls `scoring`, `planning` and `layers`.

Importing this, or `rules`, imports neither torch nor TRL.
"""

from collections.abc import Iterable

from patchkit.patcher.registry import Registry
from patchkit.patcher.report import Journal
from patchkit.replacements.rules import (
    chunked_loss,
    dpo_logits,
    fused_head,
    layers,
    plain_trainer,
    planner,
    policy_logits,
    sft_dataset,
    trainer_loop,
)

PACKAGES = ("trl", "transformers")
FEATURES = ("head", "packing", "shared-prompt", "skip-zero", "layers", "dataset")
# The planner's features act behind the seam, which the head's rules put in.
NEEDS = {"packing": ("head",), "shared-prompt": ("head", "packing"), "skip-zero": ("head",)}

ACTIVE: set[str] = set()  # those of FEATURES that are on
JOURNAL = Journal()
RL_REPLACEMENTS = Registry("patchkit", "RL_REPLACEMENTS")

RL_REPLACEMENTS.add_lazy("linear_logprobs", "patchkit.kernels:linear_logprobs")
RL_REPLACEMENTS.add_lazy("score_labels", "patchkit.replacements.scoring.fused_head:score_labels")
RL_REPLACEMENTS.add_lazy("score_completions", "patchkit.replacements.scoring.full_logits:score_completions")
RL_REPLACEMENTS.add_lazy("score_pairs", "patchkit.replacements.scoring.full_logits:score_pairs")
RL_REPLACEMENTS.add_lazy("scoring_model", "patchkit.replacements.scoring.chunked_loss:scoring_model")
RL_REPLACEMENTS.add_lazy("score_policy", "patchkit.replacements.planning.zero_rows:score_policy")
RL_REPLACEMENTS.add_lazy("regroup_rows", "patchkit.replacements.planning.regroup:regroup_rows")
RL_REPLACEMENTS.add_lazy("count_micro_batch", "patchkit.replacements.planning.regroup:count_micro_batch")
RL_REPLACEMENTS.add_lazy("model_loss", "patchkit.replacements.scoring.model_loss:model_loss")
RL_REPLACEMENTS.add_lazy("evaluation_loss", "patchkit.replacements.scoring.model_loss:evaluation_loss")
RL_REPLACEMENTS.add_lazy("start_training", "patchkit.replacements.layers.loop:start_training")
RL_REPLACEMENTS.add_lazy("finite_or", "patchkit.replacements.layers.loop:finite_or")
RL_REPLACEMENTS.add_lazy("postponing", "patchkit.replacements.layers.postponing:postponing")
RL_REPLACEMENTS.add_lazy("postpone", "patchkit.replacements.layers.postponing:postpone")
RL_REPLACEMENTS["layer_calls"] = layers.CALLS
for _name in "fused_rms_norm", "fused_layer_norm", "fused_layer_norm_module", "fused_rope", "fused_glu":
    RL_REPLACEMENTS.add_lazy(_name, f"patchkit.replacements.layers.operations:{_name}")

for _name, _target in sft_dataset.FUNCTIONS.items():
    RL_REPLACEMENTS.add_lazy(_name, _target)

for _file in (
    fused_head,
    policy_logits,
    dpo_logits,
    chunked_loss,
    plain_trainer,
    planner,
    layers,
    trainer_loop,
    sft_dataset,
):
    for _rule in _file.RULES:
        RL_REPLACEMENTS.add_rule(_rule)


def named_features(argument: str, names: str | Iterable[str]) -> set[str]:
    """The features that `argument` names. Raises ValueError, listing the valid ones, if any is unknown."""
    chosen = {names} if isinstance(names, str) else set(names)
    known = dict.fromkeys([*FEATURES, *(rule.feature for rule in RL_REPLACEMENTS.rules)])
    if unknown := sorted(map(repr, chosen.difference(known))):
        raise ValueError(f"{argument} names an unknown feature: {', '.join(unknown)}. Choose from {', '.join(known)}.")
    return chosen
