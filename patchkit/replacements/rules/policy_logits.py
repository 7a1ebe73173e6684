"""GRPO and RLOO where they build full logits, as in TRL 1.9."""

from patchkit.patcher.registry import Rule
from patchkit.replacements.rules import FUSED_CALL, GRPO, RLOO

_PATCH = """
    = $inputs = {{"input_ids": $ids, "attention_mask": $_}}
    - $outputs = model(**$inputs)
    + $outputs = score_completions(self, model, $inputs, logits_to_keep, compute_entropy)
    - $logits = $outputs.logits
    - $logits = $logits[:, :-1, :]
    - $logits = $logits[:, -logits_to_keep:, :]
    - $logits.div_(self.temperature)
    - $targets = $ids[:, -logits_to_keep:]
    - selective_log_softmax($logits, $targets)
    + $outputs.logprobs

    @ {entropy_reads}
    - entropy_from_logits($logits)
    + $outputs.entropy

    ? $outputs.aux_loss
    ! $outputs
    ! $logits
    ! $targets
"""

_CASE = """
def f(self, model, ids, mask, logits_to_keep, compute_entropy):
    batch = {"input_ids": ids, "attention_mask": mask}
    out = model(**batch)
    x = out.logits
    x = x[:, :-1, :]
    x = x[:, -logits_to_keep:, :]
    x.div_(self.temperature)
    y = ids[:, -logits_to_keep:]
    logps = selective_log_softmax(x, y)
"""


def _rule(name: str, module: str, trainer: str, entropy_reads: int) -> Rule:
    case = _CASE + "    entropy = entropy_from_logits(x)\n" * entropy_reads
    return Rule(
        name=name,
        feature="head",
        module=module,
        function=f"{trainer}._get_per_token_logps_and_entropies",
        unless=FUSED_CALL,
        uses=("score_completions",),
        patch=_PATCH.format(entropy_reads=entropy_reads),
        matches=(case, case + "    return out.aux_loss", case.replace("    y =", "    self.calls += 1\n    y =")),
        near_misses=(
            case + "    return x.max()",
            case + "    return out.hidden_states",
            case.replace("x.div_", "if self.sample: x.div_"),
            case.replace("x.div_(self.temperature)", "pass"),
            case.replace("x.div_(self.temperature)", "pass") + "    x.div_(self.temperature)",
            case.replace("    y =", "    x = x.clamp(max=20)\n    y ="),
            case.replace("y = ids", "y = mask"),
        ),
    )


RULES = (_rule("grpo-logits", GRPO, "GRPOTrainer", 2), _rule("rloo-logits", RLOO, "RLOOTrainer", 1))
