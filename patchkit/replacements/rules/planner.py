"""What plans need beyond `score`: GRPO's and RLOO's micro-batches and advantages, and Reward's model call."""

from patchkit.patcher.registry import Rule, Sign, VariantRule
from patchkit.replacements.rules import GRPO, REWARD, RLOO, RLOO_SCORES

# Rows move only between micro-batches that are all taken in turn. RLOO in TRL 0.26 takes every other one.
COUNTS_ONCE = (
    Sign("self._step += 1", True, "this trainer does not count its micro-batches in `_step`"),
    Sign("self._step += 1", False, "this trainer counts each micro-batch twice, and so skips some", times=2),
)

_PREPARE = """
def f(self, batch):
    if self.due:
        batch = shuffle_sequence_dict(self.generate(batch))
        parts = split_tensor_dict(batch, self.args.steps_per_generation)
        self._buffered_inputs = [restore(part) for part in parts]
    return self._buffered_inputs[self._step % self.args.steps_per_generation]
"""

_TRIMMED = _PREPARE.replace(
    "    return",
    """\
        for part in self._buffered_inputs:
            used = part["completion_mask"].any(dim=0).nonzero()
            n = int(used[-1]) + 1 if len(used) else 1
            n = -(-n // self.pad_to_multiple_of) * self.pad_to_multiple_of
    return""",
)

_LOSS = """
def f(self, model, inputs):
    lp, *_ = self._get_per_token_logps_and_entropies(model, ids, mask, width, compute_entropy=True)
    gain = inputs["advantages"]
    return -(lp.exp() * gain).mean()
"""


def _rules(name: str, module: str, trainer: str, *signs: Sign) -> tuple[Rule, Rule]:
    regroup = VariantRule(
        name=f"{name}-regroup",
        feature="shared-prompt",
        module=module,
        function=f"{trainer}._prepare_inputs",
        signs=(*signs, *COUNTS_ONCE),
        uses=("regroup_rows", "count_micro_batch", "least_width"),
        patch="""
            (
            - $parts = split_tensor_dict($batch, self.args.steps_per_generation)
            + $parts = split_tensor_dict(regroup_rows(self, $batch, trimmed=True), self.args.steps_per_generation)

            = $used = $_["completion_mask"].any(dim=0).nonzero()
            - $width = int($used[-1]) + 1 if len($used) else 1
            + $width = max(int($used[-1]) + 1 if len($used) else 1, least_width(self))

            = $width = -(-$width // self.pad_to_multiple_of) * self.pad_to_multiple_of
            |
            - $parts = split_tensor_dict($batch, self.args.steps_per_generation)
            + $parts = split_tensor_dict(regroup_rows(self, $batch), self.args.steps_per_generation)
            ~ "completion_mask"
            )

            - self._buffered_inputs[self._step % self.args.steps_per_generation]
            + count_micro_batch(self, self._buffered_inputs[self._step % self.args.steps_per_generation])

            ! $parts = $_
        """,
        matches=(_PREPARE, _TRIMMED),
        near_misses=(
            _TRIMMED.replace("+ 1 if", "+ 2 if"),
            _PREPARE.replace("batch, self.args.steps_per_generation", "batch, self.parts"),
            _PREPARE.replace("self._step %", "self.order %"),
            _PREPARE.replace("        self._buffered", "        parts = parts[::-1]\n        self._buffered"),
        ),
    )
    zero_rows = VariantRule(
        name=f"{name}-zero-rows",
        feature="skip-zero",
        module=module,
        function=f"{trainer}._compute_loss",
        signs=signs,
        uses=("score_policy",),
        patch="""
            - self._get_per_token_logps_and_entropies($$arguments)
            + score_policy(self, inputs, $$arguments)

            = $advantages = inputs["advantages"]

            ? $advantages = $advantages.unsqueeze(1)
            ! $advantages = $_
        """,
        matches=(_LOSS, _LOSS.replace("    return", "    gain = gain.unsqueeze(1)\n    return")),
        near_misses=(
            _LOSS.replace("    return", "    gain = gain - gain.mean()\n    return"),
            _LOSS.replace('inputs["advantages"]', 'inputs["advantages"] + 1'),
            _LOSS.replace("    gain =", "    self._get_per_token_logps_and_entropies(model, ids)\n    gain ="),
        ),
    )
    return regroup, zero_rows


_REWARD = """
def f(self, model, inputs, return_outputs):
    out = model(**inputs)
    good, bad = out.logits.chunk(2)
    return (loss, out) if return_outputs else loss
"""

RULES = (
    *_rules("grpo", GRPO, "GRPOTrainer"),
    *_rules("rloo", RLOO, "RLOOTrainer", RLOO_SCORES),
    Rule(
        name="reward-packing",
        feature="packing",
        module=REWARD,
        function="RewardTrainer.compute_loss",
        uses=("score_rewards",),
        patch="""
            (
            - $outputs = model(**inputs)
            + $outputs = score_rewards(self, model, inputs)

            ? $outputs.logits
            ? return ($_, $outputs) if return_outputs else $_
            ! $outputs
            |
            @ 2
            - model(return_dict=True, $$columns)["logits"]
            + score_rewards(self, model, dict(return_dict=True, $$columns))["logits"]
            )
        """,
        matches=(_REWARD,),
        near_misses=(_REWARD.replace("out.logits", "out.hidden_states"), _REWARD.replace("**inputs", "ids")),
    ),
)
