"""The training runs that are compared with stock."""

from dataclasses import dataclass, field, replace

import torch

from tests.support import RELEASES

NEW, OLD = RELEASES
TRAINERS = ("GRPO", "RLOO", "DPO", "SFT")
PRECISIONS = ("bf16", "fp16") if torch.cuda.is_available() else ("bf16",)


@dataclass(frozen=True)
class Scenario:
    trainer: str
    config: dict = field(default_factory=dict)
    model: str = "llama"
    lora: dict | None = None
    precision: str | None = None  # with one, completions are replayed and the weights are exact in bfloat16
    twist: str | None = None  # a function of the worker's that alters the set-up
    releases: tuple = RELEASES
    differs_from: str | None = None  # the scenario whose gradient this one's options must move
    stock_runs: dict = field(default_factory=dict)  # by release: the status and reason for which the head must not run


def declined(reason, releases=RELEASES, status="declined"):
    return dict.fromkeys(releases, (status, reason))


SCENARIOS = {}


def vary(base, name, config=None, moves=True, **changes):
    original = SCENARIOS[base]
    SCENARIOS[f"{base}-{name}"] = replace(
        original, config=original.config | (config or {}), differs_from=base if moves else None, **changes
    )


# Two iterations and a KL term bring in the old-policy and reference passes.
ONLINE = {"beta": 0.1, "num_iterations": 2, "temperature": 0.7}
for trainer in TRAINERS:
    name = trainer.lower()
    SCENARIOS[name] = Scenario(trainer, ONLINE if trainer in ("GRPO", "RLOO") else {})
    vary(name, "lora", moves=False, lora={})
    for base in name, f"{name}-lora":
        for precision in "fp32", *PRECISIONS:
            vary(base, precision, moves=False, precision=precision)
    vary(name, "capped", moves=False, model="capped")
    vary(name, "moe", {"router_aux_loss_coef": 0.5}, moves=False, model="moe")

for model in "tied", "multiplied", "biased", "dropout":
    for name in "grpo", "sft":
        vary(name, model, moves=False, model=model)
vary("dpo", "divided", moves=False, model="divided")
vary("sft", "divided", moves=False, model="divided", stock_runs=declined("probably wrong", [OLD]))
vary("dpo", "unused-scale", moves=False, model="unused-scale", stock_runs=declined("probably wrong", [NEW]))
vary("sft", "bare-decoder", moves=False, model="bare-decoder")
vary("sft-lora", "tied", moves=False, model="tied")

for loss_type in "grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo":
    vary("grpo", f"loss-{loss_type}", {"loss_type": loss_type})
vary("grpo", "on-policy", {"beta": 0.0, "num_iterations": 1})
# Training is the first call here, so it shares an autocast region with the probe.
vary("grpo-on-policy", "lora", moves=False, lora={})
for precision in "fp32", *PRECISIONS:
    vary("grpo-on-policy-lora", precision, moves=False, precision=precision)
vary("grpo", "sequence-level", {"importance_sampling_level": "sequence"})
vary("grpo", "entropy-quantile", {"top_entropy_quantile": 0.5})
vary("grpo", "entropy-bonus", {"entropy_coef": 0.2})
vary("grpo-lora", "entropy-bonus", {"entropy_coef": 0.2})
vary("grpo", "mask-truncated", {"mask_truncated_completions": True})
vary("grpo", "all-masked", {"mask_truncated_completions": True, "generation_kwargs": {"suppress_tokens": [0, 1]}})
vary("grpo", "long-generation-batch", {"steps_per_generation": 4})
vary("grpo", "no-checkpointing", {"gradient_checkpointing": False}, moves=False)
vary("grpo-lora", "reentrant", {"gradient_checkpointing_kwargs": {"use_reentrant": True}}, moves=False)
vary("grpo", "float32-head", {"cast_lm_head_to_fp32": True}, moves=False)
vary("grpo-bf16", "float32-head", {"cast_lm_head_to_fp32": True}, moves=False)
vary("grpo", "subclass", twist="loss_reads_padding")
vary("grpo", "hooked", twist="hook_on_head", moves=False, stock_runs=declined("the head has hooks"))
vary("grpo", "odd-tail", twist="unknown_transform", moves=False, stock_runs=declined("does more to its logits"))
vary("grpo", "sampling-mask", twist="sampling_mask", releases=(NEW,), stock_runs=declined("support_ids"))
vary(
    "grpo-lora",
    "on-head",
    moves=False,
    lora={"target_modules": ["q_proj", "lm_head"]},
    releases=(OLD,),
    stock_runs=declined("not a plain nn.Linear"),
)

vary("dpo", "sft-loss", {"loss_type": ["sigmoid", "sft"]})
vary("dpo", "weighting", {"use_weighting": True})
vary("dpo", "ld", {"ld_alpha": 0.5})
vary("dpo", "ipo", {"loss_type": ["ipo"]})
vary("dpo", "precomputed", {"precompute_ref_log_probs": True}, moves=False)
vary("dpo-lora", "precomputed", {"precompute_ref_log_probs": True}, moves=False)
for base in "dpo-sft-loss", "dpo-weighting":
    vary(base, "hooked", moves=False, twist="hook_on_head", stock_runs=declined("the head has hooks"))
vary("dpo", "metrics", twist="compute_metrics", moves=False, stock_runs=declined("logits", [OLD], "not-needed"))

vary("sft", "whole-text", {"completion_only_loss": False})
vary("sft", "packed", {"packing": True, "max_length": 32})
vary("sft", "dft", {"loss_type": "dft"}, stock_runs=declined("reads the logits", [OLD]))
vary("sft", "nll", {"loss_type": "nll"}, moves=False, stock_runs=declined("reads the logits", [OLD]))
vary("sft", "smoothed", {"label_smoothing_factor": 0.2}, releases=(NEW,))
vary("sft", "metrics", twist="compute_metrics", moves=False, releases=(NEW,))
vary("sft", "prompt-tuning", twist="prompt_tuning", moves=False, stock_runs=declined("virtual tokens"))
vary("sft-lora", "saved-head", moves=False, lora={"modules_to_save": ["lm_head"]}, stock_runs=declined("ModulesToSave"))
