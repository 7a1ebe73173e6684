"""The training runs that are compared with stock."""

from dataclasses import dataclass, field, replace
from importlib.metadata import version

import torch
from packaging.version import Version

from tests.support import RELEASES, TRAINED

NEW, OLD = RELEASES
FIRST, SECOND, _, FOURTH, _ = TRAINED
DISTILLERS = ("GKD", "Distillation")
ONLY_SAMPLE = ("GOLD", "IWOPD", "SDFT", "SDPO")  # they have no rules but the sampler's
SAMPLERS = ("GRPO", "RLOO", "OnlineDPO", *DISTILLERS, *ONLY_SAMPLE)
NO_CALL = "generate is not called"
PRECISIONS = ("bf16", "fp16") if torch.cuda.is_available() else ("bf16",)


@dataclass(frozen=True)
class Scenario:
    trainer: str
    config: dict = field(default_factory=dict)
    model: str = "llama"
    lora: dict | None = None
    precision: str | None = None  # with one, completions are replayed and the weights are exact in bfloat16
    twist: str | None = None  # a function in twists.py that alters the set-up
    releases: tuple = RELEASES
    extended: tuple = ()  # those of its releases on which it is an extended case
    differs_from: str | None = None  # the scenario whose gradient this one's options must move
    stock_runs: dict = field(default_factory=dict)  # by release: the status and code for which the head must not run
    attention: str | None = None  # stock's back end
    only: tuple | None = None  # for patch_all
    # Every saving that suits the trainer must run in training, but for these, which must give such a reason.
    unsaved: dict = field(default_factory=dict)
    zero_steps: tuple = ()  # those whose gradient is zero
    fails: str = ""  # a part of the error that stock raises
    over_padding: tuple = ()  # logged keys that stock takes over padding too
    intrusions: tuple = ()  # users' own code, from foreign.py


def declined(reason, releases=TRAINED, status="declined"):
    return dict.fromkeys(releases, (status, reason))


WANTS_LOGITS = declined("logits-wanted", TRAINED[:-1], "not-needed")  # which the newest release's own head never does
SCENARIOS = {}


def vary(base, name, config=None, moves=True, **changes):
    original = SCENARIOS[base]
    if "unsaved" in changes:
        changes["unsaved"] = original.unsaved | changes["unsaved"]
    SCENARIOS[f"{base}-{name}"] = replace(
        original, config=original.config | (config or {}), differs_from=base if moves else None, **changes
    )


def float32_twin(name):
    precision = SCENARIOS[name].precision
    return name if precision is None else name.partition(precision)[0] + "fp32"


def unsaved(skip=None, regroup=None, share=None, pack=None, sample=None):
    reasons = {"skip-zero": skip, "regrouping": regroup, "shared-prompt": share, "packing": pack, "sampling": sample}
    return {"unsaved": {saving: reason for saving, reason in reasons.items() if reason}}


# Two iterations and a KL term bring in the old-policy and reference passes.
ONLINE = {"beta": 0.1, "num_iterations": 2, "temperature": 0.7}
SCENARIOS["grpo"] = Scenario("GRPO", ONLINE, **unsaved(skip="every-row"))
SCENARIOS["rloo"] = Scenario("RLOO", ONLINE, **unsaved(skip="no-idle-rows"))
SCENARIOS["dpo"], SCENARIOS["sft"] = Scenario("DPO"), Scenario("SFT")
for name in "grpo", "rloo":
    SCENARIOS[f"{name}-plain"] = Scenario(name.upper(), ONLINE | {"beta": 0.0}, differs_from=name)
for name in "grpo", "rloo", "dpo", "sft":
    vary(name, "lora", moves=False, lora={})
    for base in name, f"{name}-lora":
        for precision in "fp32", *PRECISIONS:
            vary(base, precision, moves=False, precision=precision)
    vary(name, "capped", moves=False, model="capped")
    vary(name, "head-alone", moves=False, only=("head",))
    balanced = unsaved(skip="every-row", regroup="coupled-rows")
    vary(name, "moe", {"router_aux_loss_coef": 0.0}, moves=False, model="moe")
    vary(f"{name}-moe", "balanced", {"router_aux_loss_coef": 0.5}, **balanced)

FAMILIES = "tied", "qwen2", "mistral", "gemma2", "gemma3", "phi3", "olmo2", "multiplied", "absolute"
for name in "grpo-plain", "dpo", "sft":
    for model in FAMILIES:
        vary(name, model, moves=False, model=model)
    vary(f"{name}-mistral", "windowed", model="windowed")
    vary(f"{name}-gemma2", "softcapped", model="softcapped", attention="eager")
    vary(name, "longrope", moves=False, model="longrope", **unsaved(regroup="rope-width", sample="rope-rescales"))
    vary(name, "hybrid", moves=False, model="convolutional")
for name in "grpo", "sft":
    vary(name, "biased", moves=False, model="biased")
    vary(name, "dropout", moves=False, model="dropout", only=("head",))  # packed, it would draw other numbers
vary("grpo-plain", "moe", {"router_aux_loss_coef": 0.0}, moves=False, model="moe")
balanced_plain = unsaved(skip="every-row", regroup="coupled-rows")
vary("grpo-plain-moe", "balanced", {"router_aux_loss_coef": 0.5}, **balanced_plain)
vary("grpo-plain", "divided", moves=False, model="divided")
vary("dpo", "divided", moves=False, model="divided")
vary("sft", "divided", moves=False, model="divided", stock_runs=declined("transform-conflict", [OLD]))
vary("dpo", "unused-scale", moves=False, model="unused-scale", stock_runs=declined("transform-conflict", [NEW]))
vary("sft", "bare-decoder", moves=False, model="bare-decoder", only=("head",))
vary("sft-lora", "tied", moves=False, model="tied")

for loss_type in "grpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo":
    vary("grpo-plain", f"loss-{loss_type}", {"loss_type": loss_type})
vary("grpo-plain", "loss-bnpo", {"loss_type": "bnpo"}, **unsaved(regroup="coupled-rows"))
vary("grpo", "loss-luspo", {"loss_type": "luspo"})
vary("grpo-plain", "on-policy", {"num_iterations": 1})
# Training is the first call here, so it shares an autocast region with the probes.
vary("grpo-plain-on-policy", "lora", moves=False, lora={})
for base in "grpo-plain", "grpo-plain-on-policy-lora":
    for precision in "fp32", *PRECISIONS:
        vary(base, precision, moves=False, precision=precision)
for precision in "fp32", *PRECISIONS:  # the trained head is told its tokens' weights
    vary("grpo-plain-on-policy", precision, moves=False, precision=precision, releases=(NEW,), extended=(NEW,))
vary("grpo-plain", "wide-groups", {"num_generations": 8, "per_device_eval_batch_size": 8})
vary("grpo-plain-wide-groups", "sequence-level", {"importance_sampling_level": "sequence"})

vary("grpo-plain", "entropy-quantile", {"top_entropy_quantile": 0.5}, **unsaved(regroup="coupled-rows"))
vary("grpo-plain", "entropy-bonus", {"entropy_coef": 0.2}, **unsaved(skip="every-row", regroup="coupled-rows"))
vary("grpo-lora", "entropy-bonus", {"entropy_coef": 0.2}, **unsaved(regroup="coupled-rows"))
vary("grpo-plain", "mask-truncated", {"mask_truncated_completions": True})
never_ends = {"mask_truncated_completions": True, "generation_kwargs": {"suppress_tokens": [0, 1]}}
vary("grpo", "all-masked", never_ends, zero_steps=(0, 1, 2), **unsaved(share="no-shared-prefix"))
vary("grpo-plain", "long-generation-batch", {"steps_per_generation": 4})
vary("grpo-plain-long-generation-batch", "off-policy-mask", {"off_policy_mask_threshold": 0.01})
vary("grpo-plain", "short-generation-batch", {"gradient_accumulation_steps": 4, "steps_per_generation": 2})
vary("grpo-plain", "odd-generation-batch", {"steps_per_generation": 3}, **unsaved(regroup="spans-steps"))
# Generation batches of 2 in steps of 4, and epochs of 6: the second step is short, and TRL's counter drifts.
vary("grpo-plain-short-generation-batch", "short-epoch", {"num_iterations": 1}, twist="six_prompts")
vary("grpo-plain", "narrow-groups", {"num_generations": 2})
vary("grpo-plain-on-policy", "zero-step", twist="second_step_is_tied", zero_steps=(1,))
vary("grpo-plain", "zero-rank", moves=False, twist="second_rank_is_tied")
vary("grpo-plain", "rollout", twist="rollout", **unsaved(sample=NO_CALL))
vary("grpo-plain", "unshared", moves=False, only=("packing", "skip-zero"))
vary("grpo-plain", "unpacked", moves=False, only=("skip-zero",))
for name in "grpo-plain", "grpo-plain-zero-rank", "dpo":
    vary(name, "no-checkpointing", {"gradient_checkpointing": False}, moves=False)
reentrant = {"gradient_checkpointing_kwargs": {"use_reentrant": True}}
vary("grpo-plain-on-policy-lora", "reentrant", reentrant, moves=False)
vary("grpo", "float32-head", {"cast_lm_head_to_fp32": True}, moves=False)
ranks = {"use_rslora": True, "rank_pattern": {"k_proj": 2, "v_proj": 6}, "alpha_pattern": {"v_proj": 3, "up_proj": 5}}
for name, more in ("rslora", {}), ("dora", {"use_dora": True}):
    vary("sft", name, moves=False, lora=ranks | more | {"target_modules": "all-linear"}, releases=(NEW,))
    for precision in ("fp32", "bf16") if torch.cuda.is_available() else ():
        vary(f"sft-{name}", f"wide-{precision}", moves=False, precision=precision, model="wide-heads")
vary("grpo", "dora", moves=False, lora={"use_dora": True}, releases=(NEW,))
for base in ("grpo-lora", "dpo", "sft") if torch.cuda.is_available() else ():  # heads that Triton's attention takes
    for precision in "fp32", *PRECISIONS:
        vary(base, f"wide-{precision}", moves=False, precision=precision, model="wide-heads", releases=(NEW,))
vary("grpo-bf16", "float32-head", {"cast_lm_head_to_fp32": True}, moves=False)
vary("grpo-plain", "subclass", twist="loss_reads_padding", **unsaved(skip="overridden", regroup="overridden"))
FOREIGN_HEAD = {"moves": False, "stock_runs": declined("foreign-head"), **unsaved(sample="foreign-head")}
vary("grpo", "hooked", twist="hook_on_head", **FOREIGN_HEAD)
vary("grpo", "odd-transform", twist="unknown_transform", **FOREIGN_HEAD)

vary("dpo", "sft-loss", {"loss_type": ["sigmoid", "sft"]})
vary("dpo", "weighting", {"use_weighting": True})
vary("dpo", "ld", {"ld_alpha": 0.5})
DPO_LOSSES = "hinge ipo nca_pair bco_pair sppo_hard aot aot_unpaired apo_zero apo_down discopop sft sigmoid_norm"
vary("dpo", "steep", {"beta": 1.0})  # where the losses part ways
for loss_type in DPO_LOSSES.split():
    vary("dpo-steep", f"loss-{loss_type}", {"loss_type": [loss_type]})
for loss_type, releases in ("exo_pair", RELEASES), ("robust", RELEASES), ("udpo", (NEW,)):
    vary("dpo-steep", f"loss-{loss_type}", {"loss_type": [loss_type], "label_smoothing": 0.2}, releases=releases)
vary("dpo", "divergence", {"f_divergence_type": "js_divergence"})
vary("dpo", "keep-end", {"max_length": 12, "truncation_mode": "keep_end"})
vary("dpo", "precomputed", {"precompute_ref_log_probs": True}, moves=False)
vary("dpo-lora", "precomputed", {"precompute_ref_log_probs": True}, moves=False)
for base in "dpo-sft-loss", "dpo-weighting":
    vary(
        base,
        "hooked",
        moves=False,
        twist="hook_on_head",
        stock_runs=declined("foreign-head"),
    )
vary("dpo", "metrics", twist="compute_metrics", moves=False, stock_runs=WANTS_LOGITS)

vary("sft", "whole-text", {"completion_only_loss": False})
vary("sft", "packed", {"packing": True, "max_length": 32})
vary("sft-packed", "windowed", moves=False, model="windowed")
vary("sft", "padding-free", {"padding_free": True, "max_length": None}, moves=False)
vary("sft", "neftune", {"neftune_noise_alpha": 5.0})
vary("sft", "dft", {"loss_type": "dft"}, stock_runs=declined("loss-type-logits", TRAINED[:-1]))
vary("sft", "nll", {"loss_type": "nll"}, moves=False)
vary("sft-nll", "metrics", twist="compute_metrics", moves=False, releases=(OLD,), stock_runs=WANTS_LOGITS)
vary("sft-nll", "moe", moves=False, model="balanced-moe", releases=(OLD,))
vary("sft", "smoothed", {"label_smoothing_factor": 0.2}, releases=(NEW,))
vary("sft", "metrics", twist="compute_metrics", moves=False, releases=(NEW,))
vary("sft", "prompt-tuning", twist="prompt_tuning", moves=False, stock_runs=declined("prompt-learning"))
vary("grpo-plain", "neftune", {"neftune_noise_alpha": 5.0}, **unsaved(None, "neftune", "neftune", None, "neftune"))
vary("grpo-plain-on-policy-lora", "embeddings", moves=False, lora={"target_modules": ["q_proj", "embed_tokens"]})
vary("grpo-plain", "stream", moves=False, twist="stream")

SCENARIOS["trainer"] = Scenario("SFT", twist="plain_trainer", releases=(NEW,))
vary("trainer", "lora", moves=False, lora={})
for precision in "fp32", *PRECISIONS:
    vary("trainer", precision, moves=False, precision=precision)
for model in "capped", "divided", "gemma3", "absolute", "moe":
    vary("trainer", model, moves=False, model=model)
# A cache, which transformers 4 makes by default, lets a row's sequences attend to each other.
leaking = {"twist": "flattened", "stock_runs": declined("cache-leak"), "releases": (FIRST,)}
vary("trainer", "flattened", {"gradient_checkpointing": False}, moves=False, **leaking)
vary("trainer-moe", "balanced", twist="plain_trainer_with_router_loss")

MEAN_LOGITS = "logits/chosen", "logits/rejected", "eval_logits/chosen", "eval_logits/rejected"
ROW_SUMS = tuple(f"objective/{name}" for name in ("kl", "entropy", "non_score_reward", "rlhf_reward"))
APART, REPLAYED = unsaved(share="no-shared-prefix"), unsaved(sample="own-generate")
SCENARIOS["kto"] = Scenario("KTO", **APART)
SCENARIOS["orpo"] = Scenario("ORPO", {"beta": 1.0}, over_padding=MEAN_LOGITS)
SCENARIOS["cpo"] = Scenario("CPO", over_padding=MEAN_LOGITS)
SCENARIOS["online-dpo"] = Scenario("OnlineDPO", over_padding=ROW_SUMS)
SCENARIOS["gkd"] = Scenario("GKD")
SCENARIOS["distillation"] = Scenario("Distillation", **APART)
SCENARIOS["reward"] = Scenario("Reward")
HOOKED = FOREIGN_HEAD | {"twist": "hook_on_head", "over_padding": ()}
for name in "kto", "orpo", "cpo", "online-dpo", "gkd", "distillation", "reward":
    vary(name, "lora", moves=False, lora={})
    for precision in "fp32", *PRECISIONS:
        vary(name, precision, moves=False, precision=precision)
    vary(name, "no-checkpointing", {"gradient_checkpointing": False}, moves=False, releases=(NEW,))
    vary(name, "capped", moves=False, model="capped")
    if name != "reward":
        vary(name, "hooked", **HOOKED)
for name in "orpo", "cpo", "cpo-capped", "online-dpo":
    vary(name, "even", moves=False, twist="even_rows", over_padding=(), releases=(NEW,), **REPLAYED)
vary("cpo-even", "divided", moves=False, model="divided")
for name in "kto", "orpo", "cpo":
    vary(name, "moe", moves=False, model="balanced-moe")

vary("kto", "weights", {"desirable_weight": 2.0, "undesirable_weight": 0.5})
vary("kto", "apo", {"loss_type": "apo_zero_unpaired", "beta": 0.5})
for name in "kto", "kto-lora":
    vary(name, "precomputed", {"precompute_ref_log_probs": True}, moves=False)
vary("kto", "metrics", twist="compute_metrics", moves=False, stock_runs=WANTS_LOGITS)

# ORPO and CPO are the same in both releases.
vary("orpo", "truncated", {"max_length": 12}, releases=(NEW,))
vary("orpo", "head-alone", moves=False, only=("head",), releases=(NEW,))
for name, config in {
    "simpo": {"loss_type": "simpo", "cpo_alpha": 0.0, "beta": 2.0},
    "alphapo": {"loss_type": "alphapo", "alpha": 0.5},
    "hinge": {"loss_type": "hinge"},
    "ipo": {"loss_type": "ipo"},
    "smoothed": {"label_smoothing": 0.3},
}.items():
    vary("cpo", name, config, releases=(NEW,))
overridden = declined("overridden")
vary("cpo", "subclass", twist="own_logprobs", stock_runs=overridden, over_padding=(), releases=(NEW,))
vary(
    "orpo",
    "reads-logits",
    twist="loss_reads_logits",
    stock_runs=declined("logits-wanted", [NEW], "not-needed"),
    releases=(NEW,),
)

vary("online-dpo", "ipo", {"loss_type": "ipo"})
vary("online-dpo", "truncated", {"max_length": 16})
for name, betas in ("gkd", (0.0, 1.0)), ("distillation", (0.0, 0.5)):
    for beta in betas:
        vary(name, f"beta-{beta}", {"beta": beta})
    vary(name, "capped-teacher", twist="capped_teacher")
    vary(
        name,
        "hooked-teacher",
        twist="hook_on_teacher",
        moves=False,
        stock_runs=declined("foreign-head"),
    )
vary("gkd", "subclass", twist="own_divergence", stock_runs=overridden)
one_row = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "lmbda": 0.0}
vary("gkd", "unlabelled", one_row, twist="some_empty_answers", releases=(NEW,), **unsaved(sample=NO_CALL))
itself = {"model": "dropout", "twist": "own_teacher", "stock_runs": declined("shared-teacher"), "releases": (NEW,)}
vary("gkd", "own-teacher", {"disable_dropout": False, "gradient_checkpointing": False}, moves=False, **itself)
vary("sft", "unused-teachers", moves=False, twist="unused_teachers", releases=(NEW,))
vary("distillation", "replayed", twist="replayed", **REPLAYED)
vary("distillation-replayed", "warm", {"temperature": 2.0})  # so that only the loss can move the gradient
vary("distillation", "two-teachers", twist="two_teachers", releases=(NEW,))

vary("reward", "margins", twist="margins")
vary("reward", "centred", {"center_rewards_coefficient": 0.5})
vary("reward", "absolute", moves=False, model="absolute")
vary("reward", "windowed", moves=False, model="windowed")

# Common companions.
for name in "sft", "dpo":
    vary(name, "reentrant", reentrant, moves=False, releases=(NEW,))
BY_VLLM = unsaved(sample=NO_CALL)
vary("grpo-plain", "vllm-uncorrected", {"vllm_importance_sampling_correction": False}, twist="vllm", **BY_VLLM)
for mode in "token_truncate", "sequence_mask":
    corrected = {"vllm_importance_sampling_correction": True, "vllm_importance_sampling_mode": mode}
    vary("grpo-plain-vllm-uncorrected", mode, corrected)
vary("grpo-plain-vllm-uncorrected-token_truncate", "vespo", {"loss_type": "vespo"}, releases=(NEW,))
for base in "grpo", "grpo-plain", "grpo-plain-entropy-bonus", "grpo-capped", "grpo-biased":
    truncated = {"vllm_importance_sampling_mode": "token_truncate"}
    vary(base, "top-k", truncated, twist="vllm_with_top_k", releases=(NEW,), **BY_VLLM)
for precision in "fp32", *PRECISIONS:
    vary("grpo-plain-top-k", precision, moves=False, precision=precision)
vary("grpo-plain", "reward-model", twist="reward_model", **unsaved(skip="no-idle-rows"))
vary("sft-nll", "loss-function", twist="own_loss_function", releases=(NEW,))
vary(
    "sft-lora",
    "offloaded-head",
    moves=False,
    twist="offloaded_head",
    stock_runs=declined("split-model"),
    releases=(NEW,),
)


def newest(base, name, config=None, moves=False, **changes):
    vary(base, name, config, moves, releases=(NEW,), **changes)


# Kinds of fault that users of other accelerators have met.
for name, rows in ("sft", 8), ("sft", 1), ("trainer", 1):
    newest(name, f"{rows}-rows", {"per_device_train_batch_size": rows, "gradient_accumulation_steps": 8 // rows})
newest("trainer-1-rows", "unlabelled", moves=True, twist="unlabelled_rows")
newest("sft", "no-loss-kwargs", twist="no_loss_kwargs")
newest("trainer", "no-loss-kwargs", moves=True, twist="plain_trainer_without_loss_kwargs")
for part, is_reentrant in ("norms", True), ("head", False), ("embeddings", True), ("embeddings", False):
    checkpointing = {"gradient_checkpointing_kwargs": {"use_reentrant": is_reentrant}, "seed": 3}
    newest("grpo-plain", f"only-{part}-{is_reentrant}", checkpointing, twist=f"only_{part}")
for model in "falcon-h1", "bamba", "granite4", "nemotron-h", "latent":
    newest("grpo-plain", model, {"router_aux_loss_coef": 0.0}, model=model)
for model in "partly-rotary", "interleaved", "dynamic", "no-scale":
    newest("sft", model, model=model)
newest("trainer", "tuned-temperature", model="tuned-temperature", **unsaved(pack="mixes-tokens"))
newest("grpo-plain", "default-moe", model="moe", **balanced_plain)
newest("grpo-plain", "no-experts", model="no-experts", **unsaved(regroup="coupled-rows"))
newest("sft-packed", "pad-is-eos", twist="pad_is_eos")
newest("dpo-lora", "ref-adapter", twist="adapter_from_before")
newest("grpo-plain", "centred", moves=True, twist="centred_micro_batches", **unsaved(regroup="overridden"))
newest("grpo-plain", "own-scores", moves=True, twist="own_scores", **unsaved(skip="overridden", regroup="overridden"))
vary("sft-nll", "predicts", moves=False, twist="predicts", releases=(OLD,), stock_runs=WANTS_LOGITS)
vary("sft", "adalora", moves=False, twist="adalora", stock_runs=declined("tuner-loss", [OLD]))
vary("sft", "many-experts", moves=False, model="many-experts", releases=(FIRST,), **unsaved(pack="separate-experts"))
newest("gkd", "wider", twist="wider_teacher", fails="vocab")
newest("distillation", "narrower", twist="narrower_teacher", fails="vocab")
for base, name, config in (
    ("grpo-plain", "epsilon", {"epsilon": 0.02, "epsilon_high": 0.03}),
    ("grpo-plain", "two-sided", {"delta": 1.01}),
    ("grpo-plain", "unscaled", {"scale_rewards": "none"}),
    ("grpo", "biased-kl", {"use_bias_correction_kl": False}),
    ("grpo-plain-loss-sapo", "warm", {"sapo_temperature_pos": 5.0, "sapo_temperature_neg": 9.0}),
    ("grpo-plain-loss-vespo", "steep", {"vespo_k_pos": 5.0, "vespo_lambda_neg": 5.0}),
    (
        "grpo-plain-entropy-bonus",
        "adaptive",
        {"use_adaptive_entropy": True, "entropy_target": 9.0, "entropy_coef_delta": 0.2},
    ),
    ("dpo-sft-loss", "weights", {"loss_weights": [0.3, 2.0]}),
    ("dpo", "forward-kl", {"f_divergence_type": "forward_kl"}),
    ("dpo", "alpha", {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.3}),
    ("dpo-steep-loss-discopop", "tau", {"discopop_tau": 1.0}),
    ("cpo-simpo", "gamma", {"simpo_gamma": 3.0}),
):
    newest(base, name, config, moves=True)
normalised = {"normalize_advantages": True, "reward_clip_range": (0.1, 0.7)}
newest("rloo-plain", "normalised", normalised, moves=True, **unsaved(skip="no-idle-rows"))


def adapted(base, name, lora, config=None, release=NEW, usual=False, **changes):
    """Unless `usual`, it is an extended case."""
    vary(base, name, config, False, lora=lora, releases=(release,), extended=() if usual else (release,), **changes)


SAVED = {"modules_to_save": ["embed_tokens", "lm_head"]}
ON_HEAD = {"target_modules": ["q_proj", "embed_tokens", "lm_head"], "lora_alpha": 3}
TIED = {"ensure_weight_tying": True}
TOKENS = {"trainable_token_indices": [1, *range(20, 30)]}
adapted("sft", "saved", SAVED, usual=True)
adapted("sft", "saved-old", SAVED, release=OLD)
adapted("sft-tied", "saved", SAVED)
adapted("grpo", "saved", SAVED | TIED, model="tied", usual=True)
adapted("grpo-plain", "saved", SAVED)
adapted("grpo-float32-head", "saved", {"modules_to_save": ["lm_head"]})
adapted("dpo", "saved-before", SAVED, twist="adapter_from_before")
for name in "dpo", "rloo", "kto", "orpo", "cpo", "online-dpo", "gkd", "distillation", "trainer":
    adapted(name, "saved", SAVED)
# The newest release refuses an adapter on the head wherever it has a head of its own.
adapted("sft", "on-head", ON_HEAD, fails="lm_head")
adapted("trainer", "on-head", ON_HEAD, usual=True)
adapted("trainer", "on-tied-head", ON_HEAD | TIED, model="tied")
adapted("grpo", "on-head", ON_HEAD, release=OLD)
adapted("grpo-plain", "on-head", ON_HEAD, release=OLD)
adapted("dpo", "on-head", ON_HEAD, release=OLD)
adapted("gkd", "on-head", ON_HEAD, {"loss_type": "nll"}, release=OLD)
adapted("sft-nll", "on-head", ON_HEAD, release=OLD)
for name in "orpo", "cpo", "online-dpo":
    adapted(name, "on-head", ON_HEAD)
adapted("sft", "tokens", TOKENS, usual=True)
adapted("grpo", "tokens", TOKENS)
adapted("sft-tied", "tokens", TOKENS, fails="bias")  # which TRL reads, and PEFT's wrapper of a tied head lacks
adapted("trainer", "tied-tokens", TOKENS, model="tied", usual=True)
adapted("grpo", "tied-tokens", TOKENS, release=OLD, model="tied")
ADDED = {"trainable_token_indices": {"embed_tokens": [20, 21]}, "modules_to_save": ["lm_head"]}  # as SFT sets them
adapted("sft", "added-tokens", ADDED)
for base in "sft-saved", "trainer-on-head", "trainer-tied-tokens":
    for precision in "fp32", *PRECISIONS:
        vary(base, precision, moves=False, precision=precision, extended=(NEW,))
FSDP = {"fsdp": True, "fsdp_config": {"version": 2}}
for base in "trainer-saved", "dpo-saved", "trainer-on-head", "sft-tokens":
    vary(base, "fsdp", FSDP, moves=False, releases=())
vary("grpo-plain-saved", "zero-rank", moves=False, twist="second_rank_is_tied", releases=())
vary("trainer-on-head", "no-checkpointing", {"gradient_checkpointing": False}, moves=False, releases=())
NOISY = {"neftune_noise_alpha": 5.0}
adapted("sft-packed", "neftune", SAVED, NOISY)
adapted("dpo", "neftune", {}, NOISY, **unsaved(share="neftune"))
adapted("reward", "neftune", None, NOISY, **unsaved(share="neftune"))
adapted("grpo-plain-hybrid", "neftune", None, NOISY, **unsaved(share="neftune", regroup="neftune", sample="neftune"))
adapted("grpo-plain-unpacked", "neftune", None, NOISY, **unsaved(skip="unsplittable", sample="neftune"))

EVERY_LINEAR = {"target_modules": "all-linear"}
for model in "qwen3.5", "gemma4", "convolutional":
    for base in "grpo-plain", "dpo", "sft":
        for tune, lora in ("full", None), ("lora", EVERY_LINEAR):
            is_usual = (base, tune) in (("grpo-plain", "lora"), ("sft", "full")) and model != "convolutional"
            vary(base, f"{model}-{tune}", moves=False, model=model, lora=lora, releases=(NEW,))
            name = f"{base}-{model}-{tune}"
            SCENARIOS[name] = replace(SCENARIOS[name], extended=() if is_usual else (NEW,))
            for precision in "fp32", "bf16":  # in which GRPO's completions are replayed
                rows = {} if base == "grpo-plain" else {"per_device_train_batch_size": 11}  # or one row's luck decides
                vary(name, precision, rows, moves=False, precision=precision, extended=(NEW,))


def mixture(base, family, name, coefficient=0.0, config=None, precision=None, usual=False, trains=True, **changes):
    """With a balancing loss of that weight, which `trains` something or else costs no saving.

    Unless `usual`, it is an extended case.
    """
    name = f"moe-{family}-{name}" + "-balanced" * bool(coefficient)
    config = {"router_aux_loss_coef": coefficient} | (config or {})
    if coefficient and trains and base.startswith(("grpo", "rloo")):
        changes = balanced_plain | changes
    if precision and base in ("dpo", "sft"):
        config |= {"per_device_train_batch_size": 11}  # or one row's luck decides
    model = f"moe-{family}" + "-decisive" * bool(precision or "unused" in name)
    changes = {"model": model, "releases": (NEW,), "extended": () if usual else (NEW, OLD)} | changes
    for each in ("fp32", precision) if precision else (None,):
        vary(base, f"{name}-{each}" if each else name, config, False, precision=each, **changes)
    if precision:  # its twin is there for the truth alone
        SCENARIOS[f"{base}-{name}-fp32"] = replace(SCENARIOS[f"{base}-{name}-fp32"], releases=())


# A small scale keeps the adapters from blurring a decisive router.
ON_ATTENTION = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"], "lora_alpha": 1}
ON_EXPERTS = ON_ATTENTION | {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ON_MLP = {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}  # which PEFT turns into the experts
LATENT = {"target_modules": ["q_b_proj", "kv_b_proj", "o_proj"]}
LATELY = 0.5 * (Version(version("transformers")) >= Version("5.27"))  # 5.17 gives no router logits for some families
REPLAY = {"twist": "replayed"}
mixture("grpo-plain", "qwen3", "lora", 0.5, lora=ON_ATTENTION, usual=True, releases=RELEASES, extended=(OLD,))
mixture(
    "grpo-plain",
    "qwen3",
    "last-experts",
    0.5,
    twist="only_last_experts",
    usual=True,
    releases=RELEASES,
    extended=(OLD,),
    trains=False,
)
conflict = {"twist": "only_last_experts_with_unused_scale", "stock_runs": declined("transform-conflict")}
mixture("grpo-plain", "qwen3", "declined", 0.5, **conflict)
unwatched = {"only": ("packing", "shared-prompt"), "twist": "only_last_experts"}  # no rule then keeps the logged loss
mixture("grpo-plain", "qwen3", "no-skipping", 0.5, **unwatched)
mixture("grpo-plain", "qwen3", "unused-experts", lora=ON_EXPERTS)
mixture("dpo", "qwen3", "mlp", 0.5, lora=ON_MLP)
mixture("sft", "qwen3", "all-linear", 0.5, lora=EVERY_LINEAR)
mixture("sft", "qwen3", "unused-full")
mixture("grpo-plain", "gpt-oss", "full", 0.5)
mixture("grpo-plain", "gpt-oss", "replayed-experts", lora=ON_EXPERTS, **REPLAY, **REPLAYED)
mixture("grpo-plain", "gpt-oss", "lora", lora=ON_ATTENTION)
mixture("dpo", "gpt-oss", "unused-full")
mixture("sft", "gpt-oss", "experts", 0.5, lora=ON_EXPERTS, usual=True)
mixture("grpo-plain", "mixtral", "full")
mixture("grpo-plain", "mixtral", "replayed-reentrant", 0.5, reentrant, trains=False, **REPLAY, **REPLAYED)
mixture(
    "grpo",
    "mixtral",
    "replayed-lora",
    0.5,
    lora=ON_ATTENTION,
    **REPLAY,
    **unsaved("every-row", "coupled-rows", sample="own-generate"),
)
mixture("rloo-plain", "mixtral", "head", 0.5, twist="only_head", trains=False)
mixture("dpo", "mixtral", "unused-experts", 0.5, lora=ON_EXPERTS)
mixture("sft", "mixtral", "full", 0.5, {"gradient_checkpointing": False})
mixture("grpo-plain", "granite", "experts", LATELY, lora=ON_EXPERTS)
mixture("grpo-plain", "granite", "replayed-unused-full", **REPLAY, **REPLAYED)
mixture("dpo", "granite", "full", LATELY)
mixture("sft", "granite", "lora", lora=ON_ATTENTION)
mixture("grpo-plain", "deepseek", "full")
mixture("grpo-plain", "deepseek", "replayed-lora", lora=LATENT, **REPLAY, **REPLAYED)
mixture("dpo", "deepseek", "experts", lora=ON_EXPERTS | LATENT)
mixture("sft", "deepseek", "unused-full", LATELY)
mixture("grpo-plain", "qwen3", "lora", 0.5, precision="bf16", lora=ON_ATTENTION, usual=True)
mixture("dpo", "qwen3", "experts", precision="bf16", lora=ON_EXPERTS)
mixture("sft", "qwen3", "mixed", 0.5, precision="bf16", twist="float32_weights")
mixture("sft", "gpt-oss", "lora", 0.5, precision="bf16", lora=ON_ATTENTION)
mixture("grpo-plain", "gpt-oss", "full", precision="bf16")
mixture("dpo", "mixtral", "full", 0.5, precision="bf16")
mixture("grpo-plain", "granite", "experts", precision="bf16", lora=ON_EXPERTS)
mixture("sft", "deepseek", "full", precision="bf16")


def sampling(base, name, config=None, releases=TRAINED, usual=(NEW,), **changes):
    """On the other releases, it is an extended case."""
    extended = tuple(release for release in releases if release not in usual)
    vary(base, name, config, releases=releases, extended=extended, **changes)


FILTERS = {"temperature": 1.3, "top_k": 30, "top_p": 0.9, "min_p": 0.08, "repetition_penalty": 1.5}
BANS = {"eos_token_id": [1, *range(50, 67)], "suppress_tokens": list(range(3, 20)), "min_new_tokens": 3}
for name, usual in ("grpo-plain", (FIRST, NEW)), ("rloo-plain", ()), ("online-dpo", ()):
    sampling(name, "filtered", FILTERS | {"generation_kwargs": BANS}, usual=usual)
greedy = {"repetition_penalty": 1.5, "generation_kwargs": {"do_sample": False}}
sampling("distillation", "greedy", greedy, releases=(FOURTH, NEW))
uncached = {"gradient_checkpointing": True}  # with which GKD passes use_cache=False
sampling("gkd", "on-policy", uncached | {"lmbda": 1.0})
sampling("gkd", "seq-kd", uncached | {"lmbda": 0.0, "seq_kd": True})
calling = {"max_completion_length": 16, "generation_kwargs": {"sequence_bias": [[[1], 2.0], [[66], 3.0]]}}
sampling("grpo-plain", "tools", calling, releases=(FOURTH, NEW), twist="tools")  # older ones need jmespath
sampling("distillation", "tools", calling, releases=(NEW,), usual=(), twist="tools")
sampling("grpo-plain", "sampler-alone", moves=False, only=("sampling",))
the_rest = "head", "packing", "shared-prompt", "skip-zero", "layers"
vary("grpo-plain-on-policy-lora", "no-sampler", moves=False, only=the_rest, releases=())
# These sample in training mode, where with checkpointing, transformers 4 loses its cache and so forgets the prompt.
for name in "orpo", "cpo":
    sampling(name, "generating", {"gradient_checkpointing": False}, moves=False, twist="generates_to_log")
for name, releases, config in (
    ("GOLD", TRAINED[1:], {"lmbda": 1.0}),
    ("IWOPD", TRAINED[2:], {}),
    ("SDFT", TRAINED[2:], {"num_generations": 4, "distillation_topk": 8}),
    ("SDPO", TRAINED[2:], {"num_generations": 4, "success_reward_threshold": 0.6}),
):
    twist = "byte_level" if name == "GOLD" else None
    SCENARIOS[name.lower()] = Scenario(name, config, twist=twist, releases=releases, extended=releases[:-1])


def also(releases, names):
    for name in names.split():
        SCENARIOS[name] = replace(SCENARIOS[name], releases=(*SCENARIOS[name].releases, *releases))


# Up to TRL 1.8 KTO logs the sum of all its logits, and up to 0.28 DPO has options of its own.
vary("kto", "even", moves=False, twist="even_rows", releases=(FIRST,))
vary("kto-even", "capped", moves=False, model="capped")
vary("dpo", "rpo", {"rpo_alpha": 0.5}, releases=(FIRST,))
vary("dpo", "kept-logits", {"use_logits_to_keep": True, "rpo_alpha": 0.5}, releases=(FIRST,))
vary("dpo", "padding-free", {"padding_free": True}, moves=False, releases=(FIRST,), **APART)
# The other releases get each trainer, and the options that reach code which differs between them.
also(
    (FIRST, SECOND, FOURTH),
    """
    grpo grpo-plain grpo-plain-on-policy-lora grpo-hooked rloo-plain dpo-lora dpo-sft-loss dpo-weighting
    dpo-weighting-hooked dpo-lora-precomputed sft sft-packed kto kto-lora-precomputed kto-hooked
    orpo cpo online-dpo gkd reward
    """,
)
also((FIRST, SECOND), "dpo-keep-end sft-capped sft-nll-metrics sft-prompt-tuning")
also((SECOND,), "sft-nll-moe")
vary("sft-nll-moe", "separate", moves=False, releases=(FIRST,), **unsaved(pack="separate-experts"))
also((FIRST,), "grpo-plain-entropy-quantile grpo-plain-gemma3 dpo-ld dpo-sft-loss-hooked gkd-hooked trainer sft-bf16")
also((SECOND, FOURTH), "grpo-plain-loss-luspo")
also((FOURTH,), "grpo-plain-entropy-bonus distillation")
