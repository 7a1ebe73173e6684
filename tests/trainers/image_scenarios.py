"""Scenarios of vision-language models. Their processes need torchvision, so test_parity.py trains none of them."""

from dataclasses import dataclass, replace

from tests.trainers.scenarios import NO_CALL, SCENARIOS, Scenario, unsaved


@dataclass(frozen=True)
class WithImages(Scenario):
    """Its model is a family in vision.py."""

    rows: str = "mixed"  # a table in image_data.py
    frozen: str | None = None  # "tower", or "tower and projector"
    by_name: bool = False  # TRL loads the model
    pads_right: bool = False  # so in GRPO the processor's token types are not where the tokens are
    is_causal: bool = False  # the model is not told which tokens form an image


ON_TEXT = {"target_modules": r".*language_model.*\.(q|v|down)_proj"}
TUNINGS = {
    "full": {},
    "lora": {"lora": ON_TEXT},
    "tower-lora": {"lora": {"target_modules": "all-linear"}},
    "frozen": {"frozen": "tower and projector"},
    "projector": {"frozen": "tower"},
}
# Adam's step is lost in rounding, but each weight that has a gradient, even of zero, decays by a hundredth.
DECAY = {"learning_rate": 1e-20, "weight_decay": 1e18, "lr_scheduler_type": "constant"}
GROUPS = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 8, "shuffle_dataset": False}
GROUPS |= {"temperature": 0.7, "beta": 0.0}
IN_ORDER = {"train_sampling_strategy": "sequential", "max_length": None}
TRAINERS = {
    "grpo": WithImages("GRPO", GROUPS, rows="apart"),
    "grpo-replayed": WithImages("GRPO", GROUPS, twist="rollout_with_images", **unsaved(sample=NO_CALL)),
    "rloo": WithImages("RLOO", GROUPS),
    "grpo-lenient": WithImages("GRPO", GROUPS, twist="lenient_processor"),
    "dpo": WithImages("DPO", IN_ORDER),
    "sft": WithImages("SFT", IN_ORDER),
    "trainer": WithImages("SFT", IN_ORDER | {"remove_unused_columns": False}, twist="bare_trainer"),
}
OPTIONS = {
    "kl": {"beta": 0.1},
    "twice": {"num_iterations": 2},
    "unchecked": {"gradient_checkpointing": False},
    "reentrant": {"gradient_checkpointing_kwargs": {"use_reentrant": True}},
    "unused": {"ddp_find_unused_parameters": True},
    "fsdp": {"fsdp": True, "fsdp_config": {"version": 2}},
}


def scenario(trainer, family, tuning, *options, **changes):
    """Adds it, and returns its name. The rows, if they are not the usual ones, and the precision end that."""
    base = TRAINERS[trainer]
    config = base.config | ({} if "precision" in changes else DECAY)
    for option in options:
        config |= OPTIONS[option]
    if "kl" in options:
        changes["unsaved"] = base.unsaved | {"skip-zero": "every-row" if base.trainer == "GRPO" else "no-idle-rows"}
    flags = [name.removeprefix("is_").replace("_", "-") for name, value in changes.items() if value is True]
    words = ["images", trainer, family, tuning, *options, *flags, changes.get("rows"), changes.get("precision")]
    name = "-".join(filter(None, words))
    SCENARIOS[name] = replace(base, config=config, model=family, releases=(), **TUNINGS[tuning], **changes)
    return name


def table(text, **changes):
    return [scenario(*line.split(), **changes) for line in text.strip().splitlines()]


USUAL = table("""
    grpo qwen3-vl full
    grpo gemma3 lora kl twice
    grpo-replayed llava projector unchecked
    rloo qwen3.5 lora
    dpo gemma4 full
    sft qwen2.5-vl frozen
""")
# With those, each family meets each trainer and each tuning.
FURTHER = table("""
    grpo qwen2.5-vl lora twice
    grpo-replayed qwen2.5-vl full kl
    rloo qwen2.5-vl projector unchecked
    dpo qwen2.5-vl tower-lora
    grpo-replayed qwen3-vl lora kl twice
    rloo qwen3-vl frozen reentrant
    dpo qwen3-vl projector unchecked
    sft qwen3-vl tower-lora
    grpo qwen3.5 frozen kl
    grpo-replayed qwen3.5 full twice unchecked
    dpo qwen3.5 lora
    sft qwen3.5 full reentrant
    grpo-replayed gemma3 full
    rloo gemma3 tower-lora unchecked
    dpo gemma3 frozen
    sft gemma3 projector
    grpo gemma4 full twice
    grpo-replayed gemma4 frozen unchecked
    rloo gemma4 projector kl
    sft gemma4 lora
    grpo gemma4-causal lora
    dpo gemma4-causal frozen
    sft gemma4-causal full unchecked
    grpo llava tower-lora
    rloo llava full kl twice
    dpo llava lora reentrant
    sft llava frozen
    grpo-lenient qwen3-vl full
    grpo-lenient gemma4 full
    trainer qwen3-vl full
    trainer gemma3 lora
    trainer llava projector
""")
FURTHER += table("grpo qwen3-vl lora \n dpo gemma3 full", by_name=True)
FURTHER += table("sft qwen3-vl full \n sft gemma4 full", rows="chats")

# A checkpoint with a tower, trained on text alone. Its processor marks each token as text.
TEXT = table("grpo qwen3.5 full \n grpo gemma4 full", by_name=True, rows="text")
FURTHER_TEXT = table(
    "dpo qwen3.5 lora \n dpo gemma4 lora \n sft qwen3.5 full \n sft gemma4 full", by_name=True, rows="text"
)

_HALVES = """
    grpo qwen3-vl lora
    grpo gemma3 full
    rloo llava lora
    dpo qwen2.5-vl full
    sft qwen3.5 full
    sft gemma4 lora
"""
HALVES = table(_HALVES, precision="bf16")
table(_HALVES, precision="fp32")

INTERPRETED = table("grpo-replayed qwen3-vl lora \n sft qwen2.5-vl frozen \n dpo gemma3 frozen \n sft gemma4 lora")
INTERPRETED += table("dpo qwen3.5 lora \n trainer llava projector")
OLDER = table("grpo qwen3-vl full \n dpo qwen2.5-vl tower-lora \n sft llava frozen")
OLDER += table("grpo gemma3 lora kl twice", rows="one-each")  # TRL 1.9 takes the images of such a model for its rows
REPLICATED = table("dpo gemma3 lora \n sft llava projector unused")
REPLICATED += table("grpo qwen3-vl full \n rloo gemma4 projector", rows="illustrated")
SHARDED = table("rloo qwen2.5-vl tower-lora fsdp \n dpo gemma3 lora fsdp \n sft gemma4 full fsdp", rows="illustrated")
LONE_HEAD = scenario("grpo", "qwen3-vl", "full", "fsdp", rows="illustrated")

# Each is stock's run, and one that is wrong as a fault of ours would be.
MISTAKES = [
    (scenario("sft", family, "full"), scenario("sft", family, "full", **mistake))
    for families, mistake in (
        ("qwen2.5-vl qwen3-vl qwen3.5 gemma3 gemma4 llava", {"rows": "swapped"}),
        ("qwen2.5-vl qwen3-vl qwen3.5 gemma4", {"rows": "one-grid"}),
        ("gemma3 gemma4", {"is_causal": True}),
    )
    for family in families.split()
]

OTHER_MEDIA = [
    scenario("sft", "qwen2.5-vl", "full", rows="video"),
    scenario("sft", "gemma4-audio", "lora", rows="audio"),
    scenario("sft", "mllama", "full", rows="one-each"),
]
SAMPLED_VIDEO = scenario("grpo", "qwen2.5-vl", "lora", rows="video", **unsaved(sample="other-inputs"))
MISALIGNED = scenario("grpo", "gemma3", "lora", pads_right=True)
STOCK_FAILS = scenario("grpo", "qwen3-vl", "full", rows="mixed")
