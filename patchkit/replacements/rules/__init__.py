"""The rules: one file for each shape in which a trainer scores tokens, the planner's, and the layers'.

docs/rules.md has the language.
"""

GRPO = "trl.trainer.grpo_trainer"
RLOO = "trl.trainer.rloo_trainer"
DPO = "trl.trainer.dpo_trainer"
SFT = "trl.trainer.sft_trainer"
KTO = "trl.trainer.kto_trainer"
REWARD = "trl.trainer.reward_trainer"
DISTILLATION = "trl.trainer.distillation_trainer"
EARLY_DISTILLATION = "trl.experimental.distillation.distillation_trainer"
GKD = "trl.experimental.gkd.gkd_trainer"
ORPO = "trl.experimental.orpo.orpo_trainer"
CPO = "trl.experimental.cpo.cpo_trainer"
ONLINE_DPO = "trl.experimental.online_dpo.online_dpo_trainer"
UTILS = "trl.trainer.utils"

# A function either has this or not, so every release needs exactly one of its two rules.
FUSED_CALL = "$_($$_, fused_lm_head=True)"
