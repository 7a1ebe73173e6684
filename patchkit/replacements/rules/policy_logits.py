"""GRPO and RLOO where they build full logits, up to TRL 1.14. They become lazy logits, so each use is matched."""

from patchkit.patcher.registry import Sign, VariantRule
from patchkit.replacements.rules import FUSED_CALL, GRPO, RLOO, RLOO_SCORES, either
from patchkit.replacements.rules.reductions import READERS

_TARGETS = "= $targets = $ids[:, -logits_to_keep:]"

_LOGITS = """
    (
    - $logits = model(**$inputs).logits
    + $logits = score_completions(self, model, $inputs, logits_to_keep, compute_entropy).logits
    |
    - $outputs = model(**$inputs)
    + $outputs = score_completions(self, model, $inputs, logits_to_keep, compute_entropy)
    = $logits = $outputs.logits
    )
    = $logits = $logits[:, :-1, :]
    = $logits = $logits[:, -logits_to_keep:, :]
""".strip()

_DIVIDED = f"""
    {either("= $logits.div_(self.temperature)", "= $logits = $logits / self.temperature")}
    {_TARGETS}
    - selective_log_softmax($logits, $targets)
    + read_logprobs($logits, $targets)
    (

    @ *
    - entropy_from_logits($logits)
    + read_entropy($logits)
    |
    )
""".strip()

_MASKED = """
    = $mask = $attention[:, -logits_to_keep:]

    - selective_log_softmax_and_entropy($logits, $targets, temperature=self.temperature, row_mask=$mask, $$gradient)
    + read_logprobs_and_entropy($logits, $targets, temperature=self.temperature, row_mask=$mask, $$gradient)

    - selective_log_softmax($logits, $targets, temperature=self.temperature, row_mask=$mask)
    + read_logprobs($logits, $targets, temperature=self.temperature, row_mask=$mask)
""".strip()

_PATCH = f"""
    = $inputs = {{"input_ids": $ids, "attention_mask": $attention}}
    (
    {_LOGITS}
    (
    {_DIVIDED}
    |
    {_TARGETS}
    {_MASKED}
    )
    |
    {_TARGETS}
    {_LOGITS}
    {_MASKED}
    )

    ? $outputs.aux_loss
    ! $outputs
    ! $logits
    ! $targets
    ! $inputs["input_ids"] = $_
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
    entropy = entropy_from_logits(x)
"""


def _rule(name: str, module: str, trainer: str, *signs: Sign) -> VariantRule:
    return VariantRule(
        name=name,
        feature="head",
        module=module,
        function=f"{trainer}._get_per_token_logps_and_entropies",
        renamed=f"{trainer}._full_logits_logps",
        signs=signs,
        unless=FUSED_CALL,
        uses=("score_completions", "read_entropy", *READERS),
        patch=_PATCH,
        matches=(
            _CASE,
            _CASE + "    return out.aux_loss",
            _CASE.replace("    y =", "    self.calls += 1\n    y ="),
            _CASE.replace("x.div_(self.temperature)", "x = x / self.temperature"),
        ),
        near_misses=(
            _CASE + "    return x.max()",
            _CASE + "    return out.hidden_states",
            _CASE.replace("x.div_", "if self.sample: x.div_"),
            _CASE.replace("x.div_(self.temperature)", "pass"),
            _CASE.replace("x.div_(self.temperature)", "pass") + "    x.div_(self.temperature)",
            _CASE.replace("    y =", "    x = x.clamp(max=20)\n    y ="),
            _CASE.replace("y = ids", "y = mask"),
            _CASE.replace("    x.div_", "    untempered = entropy_from_logits(x)\n    x.div_"),
        ),
    )


RULES = (_rule("grpo-logits", GRPO, "GRPOTrainer"), _rule("rloo-logits", RLOO, "RLOOTrainer", RLOO_SCORES))
