"""Cut a job's settings down to one brief step, which touches nothing outside its folder."""

import dataclasses
import itertools
import math
import re
from typing import Any

from transformers import TrainingArguments

from patchkit.cli.explanation.rows import GROUP, NEW_TOKENS
from patchkit.cli.explanation.settings import Settings
from patchkit.cli.explanation.shrinking import VOCABULARY

# Of transformers' own fields only these are kept. The others are about the optimizer, the logs, files and ranks.
_KEPT = re.compile(
    r"(gradient|activation)_checkpointing.*|bf16|fp16|neftune_noise_alpha|label_smoothing_factor|use_cache"
    r"|average_tokens_across_devices"
)
# Of a trainer's own, these name a server, a file or another model, or are about the real data.
_DROPPED = re.compile(
    r".*(vllm|server|hub|path|url|revision|init_kwargs|log_|wandb|continuous_batching|paged|batch_size|_token$).*"
    r"|dataset_.*|judge|callbacks|trust_remote_code|assistant_only_loss|reward_weights|num_generations_eval"
    r"|generate_during_eval|mask_truncated_completions|activation_offloading|padding_value|xtoken_.*"
)
_LENGTHS = "max_length", "max_new_tokens", "min_length", "min_new_tokens"
_ROWS = 2 * GROUP


def _pattern(batch: int, generation: int, accumulation: int, iterations: int) -> tuple[bool, ...]:
    """All that a trainer or the engine makes of these counts."""
    is_on_policy = accumulation % (generation * iterations) == 0
    return batch > 1, generation > 1, math.gcd(generation, accumulation) > 1, iterations > 1, is_on_policy


def _counts(args: Any) -> Settings:
    """The least that have the same pattern, and give each call of the sampler two groups."""
    accumulation = args.gradient_accumulation_steps
    real = args.per_device_train_batch_size, getattr(args, "steps_per_generation", 0), accumulation
    if not real[1]:
        return {"per_device_train_batch_size": min(real[0], _ROWS), "gradient_accumulation_steps": min(accumulation, 2)}
    wanted = _pattern(*real, args.num_iterations)
    small = (
        each for each in itertools.product((1, _ROWS), (1, 2, 4), (1, 2, 4, 8), (1, 2)) if each[0] * each[1] >= _ROWS
    )
    best = min(small, key=lambda each: sum(map(bool.__ne__, _pattern(*each), wanted)))
    names = "per_device_train_batch_size", "steps_per_generation", "gradient_accumulation_steps", "num_iterations"
    return dict(zip(names, best, strict=True))


def in_few_tokens(generation: Settings) -> Settings:
    """Options of `generate`, for the stand-in's vocabulary and short rows."""

    def within(ids: Any) -> Any:
        if isinstance(ids, list):
            return list(map(within, ids))
        return ids % VOCABULARY if type(ids) is int else ids

    found = {name: value for name, value in generation.items() if name not in _LENGTHS or name.startswith("min")}
    found |= {name: min(found[name], NEW_TOKENS) for name in _LENGTHS if found.get(name)}
    return {
        name: within(value) if re.search("token_id|_tokens$|_ids$|_bias$", name) else value
        for name, value in found.items()
    }


def brief(settings: Settings, args: Any, folder: str) -> Settings:
    """`args` is what those settings give."""
    common, own = ({each.name for each in dataclasses.fields(kind)} for kind in (TrainingArguments, args))
    kept = {name: value for name, value in settings.items() if _KEPT.fullmatch(name)}
    kept |= {name: settings[name] for name in settings.keys() & own - common if not _DROPPED.fullmatch(name)}
    if options := getattr(args, "generation_kwargs", None):
        kept["generation_kwargs"] = in_few_tokens(options)
    if args.torch_compile:
        kept["torch_compile_backend"] = "eager"
    if hasattr(args, "lmbda"):  # the chance that a step samples
        kept["lmbda"] = float(args.lmbda > 0)
    if hasattr(args, "generation_kwargs") or hasattr(args, "lmbda"):
        kept |= {"max_completion_length": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    kept |= {"num_generations": min(getattr(args, "num_generations", 1), GROUP), "per_device_eval_batch_size": _ROWS}
    kept |= {"output_dir": folder, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    kept |= {"use_cpu": True, "max_steps": 1, "optim": "sgd", "learning_rate": 0.0, "max_grad_norm": 0.0}
    return kept | _counts(args)
