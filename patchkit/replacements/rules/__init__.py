"""The rules: one file for each shape in which a trainer scores tokens, the planner's, and the layers'.

docs/rules.md has the language.
"""

GRPO = "trl.trainer.grpo_trainer"
RLOO = "trl.trainer.rloo_trainer"
DPO = "trl.trainer.dpo_trainer"
SFT = "trl.trainer.sft_trainer"

# A function either has this or not, so every release needs exactly one of its two rules.
FUSED_CALL = "$_($$_, fused_lm_head=True)"
