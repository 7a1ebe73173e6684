"""Scenarios that need processes of their own: several ranks, or a library that changes the process for good."""

from dataclasses import replace

import torch

from tests.trainers import image_scenarios, intrusions
from tests.trainers.scenarios import NO_CALL, SCENARIOS, declined, unsaved, vary

__all__ = ["SCENARIOS", "image_scenarios", "intrusions"]

TUNED = "grpo-plain", "grpo-plain-on-policy-lora", "dpo", "dpo-lora", "sft", "sft-lora"


def set_up(base, name, config=None, precisions=(), **changes):
    vary(base, name, config, moves=False, releases=(), **changes)
    for precision in ("fp32", *precisions) if precisions else ():
        vary(f"{base}-{name}", precision, moves=False, precision=precision)


def sharded(**options):
    return {"fsdp": True, "fsdp_config": {"version": 2, **options}}


def zero(stage, offload=False, engine=None, **options):
    """`options` are ZeRO's, and `engine` has DeepSpeed's others. A backward pass fills several buckets."""
    small = {"reduce_bucket_size": 5000, "allgather_bucket_size": 50000, "stage3_param_persistence_threshold": 0}
    offloading = {"offload_optimizer": {"device": "cpu"}} if offload else {}
    config = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    config |= {"zero_optimization": {"stage": stage, **small, **offloading, **options}, "bf16": {"enabled": "auto"}}
    config |= {"zero_force_ds_cpu_optimizer": False}  # its own Adam needs a compiler
    return {"deepspeed": config | (engine or {}), "use_cpu": False, "optim": "adamw_torch", "save_strategy": "no"}


# With AVX-512, bitsandbytes takes the wrong scales unless a row is whole blocks of 64. On a GPU, blocks span rows.
plain, biased = ("llama", "qwen2") if torch.cuda.is_available() else ("blocks", "biased-blocks")
for name in TUNED[1::2]:
    set_up(name, "quantised", precisions=["bf16"], twist="quantised", model=plain)
for name in "grpo-plain-on-policy-lora", "dpo", "sft":
    set_up(name, "hub-kernels", twist="hub_kernels")
for name in "grpo-plain-on-policy-lora", "sft-lora":
    set_up(name, "quantised-dora", twist="quantised", lora={"use_dora": True}, model=plain)
set_up("sft-lora", "quantised-experts", twist="quantised", model="moe-blocks")
set_up("sft-moe-mixtral-full-balanced", "fsdp", sharded() | {"gradient_checkpointing": True})
set_up("sft-lora", "fp4", twist="in_fp4", model=biased)
set_up("sft-lora", "int8", precisions=["bf16"], twist="int8")
set_up("sft-lora", "int8-outliers", precisions=["bf16"], twist="int8_outliers", unsaved={"packing": "outliers"})
compiled = {"torch_compile": True, "torch_compile_backend": "inductor" if torch.cuda.is_available() else "eager"}
set_up("sft", "compiled", compiled, twist="no_tf32", stock_runs=declined("wrapped"))
for name in "sft", "dpo":
    set_up(name, "offloading", {"activation_offloading": True})
set_up("sft-offloading", "no-checkpointing", {"gradient_checkpointing": False})
set_up("reward-no-checkpointing", "offloading", {"activation_offloading": True})
set_up("sft-packed", "flex", attention="flex_attention", model="wide-heads")
for name in "sft", "dpo", "grpo-plain":
    set_up(name, "liger", {"use_liger_kernel": True})

for name in (
    *TUNED,
    "grpo",
    "grpo-lora",
    "grpo-plain-zero-rank",
    "sft-tied",
    "sft-lora-tied",
    "rloo",
    "kto",
    "orpo",
    "reward",
):
    set_up(name, "fsdp", sharded(), precisions=["bf16"])
for name in "grpo-plain-on-policy", "grpo-plain-on-policy-lora":
    set_up(name, "mostly-tied", twist="mostly_tied")
    set_up(f"{name}-mostly-tied", "fsdp", sharded(), precisions=["bf16"])
set_up("grpo-plain-on-policy-lora", "zero-rank", twist="second_rank_is_tied")
set_up("grpo-plain-on-policy-lora-zero-rank", "fsdp", sharded())
for base in "sft", "sft-fsdp":
    set_up(base, "masked-rank", twist="second_rank_has_no_labels")
    set_up(base, "watched-rank", twist="first_rank_is_watched")
set_up("sft", "saving", {"save_steps": 1})  # which changes the config on one rank alone
unchecked = {"gradient_checkpointing": False}
set_up("dpo-fsdp", "kept", sharded(reshard_after_forward=False) | unchecked)
set_up("dpo-fsdp", "wrapped", sharded(activation_checkpointing=True) | unchecked)
set_up("sft-fsdp", "finer", sharded(transformer_layer_cls_to_wrap=["LlamaMLP", "LlamaRMSNorm"]))
set_up("sft-fsdp-finer", "watched-rank", twist="first_rank_is_watched")
set_up("sft-fsdp", "offloaded", sharded(cpu_offload=True))
wrapped = sharded(activation_checkpointing=True) | unchecked
set_up("sft-lora-fsdp", "wrapped", wrapped, precisions=["bf16"])
set_up("sft-fsdp", "wrapped", wrapped | {"save_strategy": "no"})
set_up("sft-fsdp-wrapped", "watched-rank", twist="first_rank_is_watched")
set_up("sft-fsdp-wrapped", "unfused-rank", twist="first_rank_is_unfused")
set_up("sft-fsdp-wrapped", "to-host", sharded(activation_checkpointing=True, activation_checkpointing_offload=True))
for name in TUNED[1::2]:
    set_up(f"{name}-fsdp", "quantised", precisions=["bf16"], twist="quantised_in_floats", model=plain)
set_up("sft-lora-fsdp-quantised", "wrapped", wrapped, precisions=["bf16"])
set_up("sft-lora-fsdp-quantised", "watched-rank", twist="quantised_with_a_watched_rank")
set_up("sft-lora-fsdp-quantised-watched-rank", "wrapped", wrapped)
set_up("sft-lora-tied-fsdp", "watched-rank", twist="first_rank_is_watched")
set_up("sft-lora-fsdp-quantised", "bytes", twist="quantised")
for name in "gkd", "distillation":
    set_up(name, "fsdp", sharded())
# With no sampling, which fails in stock when one rank's rows all end first, and makes most of the collective calls.
set_up("gkd-fsdp", "given", {"lmbda": 0.0, "save_strategy": "no"}, **unsaved(sample=NO_CALL))
set_up("distillation-replayed", "fsdp", sharded())
for name in "gkd-fsdp-given", "distillation-replayed-fsdp":
    set_up(name, "lora", lora={})
    set_up(name, "tied", model="tied")
    set_up(name, "watched-rank", twist="first_rank_is_watched")
    set_up(name, "teacher", precisions=["bf16"], twist="sharded_teacher")
    set_up(f"{name}-teacher", "lora", lora={})
    set_up(f"{name}-teacher", "watched-rank", twist="sharded_teacher_with_a_watched_rank")
set_up("gkd-fsdp-given-teacher", "finer", sharded(transformer_layer_cls_to_wrap=["Linear"]))
set_up("sft", "fsdp1", sharded(version=1), stock_runs=declined("wrapped"))

# A weight is gathered just for its use, as in a model far larger than DeepSpeed's default distances.
LEAN = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}
PREFETCHING = LEAN | {"stage3_prefetch_bucket_size": 900}
for name in (
    *TUNED,
    *("grpo", "grpo-lora", "rloo", "rloo-lora", "kto", "orpo", "online-dpo", "gkd", "distillation", "reward"),
    *("trainer", "sft-tied", "sft-lora-tied", "sft-biased", "sft-hybrid", "sft-moe-balanced"),
    *("sft-moe-mixtral-full-balanced", "sft-masked-rank", "sft-watched-rank", "grpo-plain-zero-rank"),
    "grpo-plain-on-policy-lora-mostly-tied",
):
    set_up(name, "partitioned", zero(3, **PREFETCHING), precisions=["bf16"])
for name in "sft", "sft-lora", "dpo", "dpo-lora", "grpo":
    set_up(f"{name}-partitioned", "by-name", twist="by_name")
    set_up(f"{name}-partitioned", "unchecked", zero(3, **LEAN) | unchecked)
    set_up(f"{name}-partitioned", "reentrant", {"gradient_checkpointing_kwargs": {"use_reentrant": True}})
    set_up(f"{name}-partitioned", "offloaded", zero(3, True, offload_param={"device": "cpu"}, **PREFETCHING))
    set_up(f"{name}-partitioned", "declining", twist="first_rank_declines_once")
    set_up(f"{name}-partitioned", "unfused", twist="first_rank_is_unfused_once")
    set_up(f"{name}-partitioned", "persistent", zero(3, stage3_param_persistence_threshold=200))
    set_up(f"{name}-partitioned", "leaves", zero(3, leaf_module={"classes": ["LlamaDecoderLayer"]}, **PREFETCHING))
set_up("gkd-partitioned", "given", {"lmbda": 0.0}, **unsaved(sample=NO_CALL))
set_up("gkd-partitioned-given", "lora", lora={})
set_up("gkd-partitioned-given", "declining", twist="first_rank_declines_once")
set_up("gkd-partitioned-given", "watched-teacher", twist="watched_teacher")
brief = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1}  # for Triton's interpreter
for name in "sft-tied-partitioned", "dpo-lora-partitioned-unfused", "sft-moe-mixtral-full-balanced-partitioned":
    set_up(name, "brief", brief)
set_up("dpo-lora-partitioned", "saved-head", lora={"modules_to_save": ["lm_head"]})
set_up("trainer-partitioned", "adapted-head", lora={"target_modules": ["q_proj", "lm_head"]})
coarse = zero(3, stage3_module_granularity_threshold=1)
set_up("sft-partitioned", "coarse", coarse, stock_runs=declined("deepspeed-feature"))

set_up("grpo-plain-zero-rank", "static-graph", {"ddp_static_graph": True, "gradient_accumulation_steps": 1})

for name in *TUNED, "grpo", "grpo-lora":
    for stage in range(4):
        set_up(name, f"zero{stage}", zero(stage), precisions=["bf16"])
    for stage in 1, 2, 3:
        set_up(name, f"zero{stage}-offload", zero(stage, offload=True), precisions=["bf16"])

# Every trainer that samples, under each way of sharding.
SAMPLING = """
    grpo-plain grpo-plain-on-policy-lora rloo online-dpo gkd-on-policy gkd-seq-kd distillation gold iwopd sdft sdpo
    orpo-generating
""".split()  # noqa: SIM905
apart = {"ds3_gather_for_generation": False}
for name in SAMPLING:
    for wrapper, options in ("fsdp", sharded()), *((f"zero{stage}", zero(stage)) for stage in (1, 2, 3)):
        # With checkpointing GKD passes use_cache=False, and then stock fails on a rank that has finished.
        set_up(name, f"sampling-{wrapper}", options | (unchecked if "gkd" in name else {}), only=("sampling",))
# Under ZeRO-3 it cannot copy the model for a reference.
SCENARIOS["online-dpo-sampling-zero3"] = replace(SCENARIOS["online-dpo-sampling-zero3"], lora={})
for name in SAMPLING[:4]:
    for wrapper in "fsdp", "zero3":
        set_up(f"{name}-sampling-{wrapper}", "apart", apart)

# Eight rows a rank, so each group lies on both.
set_up("grpo-plain-on-policy", "spread", {"num_generations": 16, "per_device_eval_batch_size": 8})
set_up("grpo-plain-on-policy-lora", "two-passes", twist="half_of_each_group_is_at_zero")
set_up("sft", "watched-layer", twist="first_ranks_layer_is_watched")
for name in """
    grpo-plain-on-policy-spread grpo-plain-on-policy-lora-two-passes grpo-plain-zero-rank sft-tied sft-masked-rank
    grpo-plain-on-policy-lora-zero-rank sft-watched-rank sft-watched-layer grpo-plain-on-policy-lora-reentrant
    grpo-plain-zero-rank-no-checkpointing sft-moe-mixtral-full-balanced rloo kto gkd reward
""".split():  # noqa: SIM905
    set_up(name, "zero2", zero(2))
set_up("grpo-plain-zero-rank", "zero1-overlapped", zero(1, overlap_comm=True))
set_up("grpo-plain-zero-rank", "zero2-offload", zero(2, offload=True))
set_up("sft-watched-layer", "zero2-one-bucket", zero(2, reduce_bucket_size=10**6))
set_up("sft", "zero2-unaccumulated", zero(2) | {"gradient_accumulation_steps": 1})
scaled = {"fp16": {"enabled": "auto", "initial_scale_power": 8}}
for name in "sft", "grpo-plain-on-policy-lora":
    set_up(name, "zero2-scaled", zero(2, engine=scaled), precisions=["fp16"])
# The weights stay in float32, and so does the trainer's config.
autocast = {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
for name in "sft", "grpo-plain-on-policy-lora-two-passes":
    set_up(name, "zero2-autocast-fp32", zero(2), precision="fp32")
    set_up(name, "zero2-autocast-bf16", zero(2, engine=autocast) | {"bf16": False}, precision="bf16")
UNSTUDIED = {
    "layer-drop": {"progressive_layer_drop": {"enabled": True, "theta": 0.5, "gamma": 0.001}},
    "profiled": {"flops_profiler": {"enabled": True, "profile_step": 100}},
}
for name, engine in UNSTUDIED.items():
    set_up("sft", f"zero2-{name}", zero(2, engine=engine), stock_runs=declined("deepspeed-feature"))
set_up("sft-zero2", "watched-engine", twist="engine_is_watched", stock_runs=declined("foreign-head"))
