"""What a trainer's loss allows, by allow-list. Each predicate gives the reason if it does not.

An option counts if the loss's code names it, so one that a later TRL adds is noticed as soon as it is set.
"""

import functools
import inspect
from types import CodeType
from typing import Any

from patchkit.engine.origins import names_in
from patchkit.engine.reach import foreign_behind
from patchkit.patcher.graft import nested_code
from patchkit.replacements.outcomes import Decline
from patchkit.replacements.planning import trial
from patchkit.replacements.provenance import is_trls_own
from patchkit.replacements.rules import GRPO, RLOO

_LOSS_METHODS = ("compute_loss", "_compute_loss")
_LOSS_TYPES = {"grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"}
_HELPERS = {"_get_per_token_logps_and_entropies", "get_gamma_weights", "get_high_entropy_mask", "get_off_policy_mask"}
_HELPERS |= {"get_sapo_token_loss"}

# Options that the predicates below look at.
_CHECKED = "loss_type beta top_entropy_quantile _entropy_bonus_enabled aux_loss_enabled"
# Options that act only when one of those is on, or only under use_liger_kernel, which is not known and so must be off.
_DEPENDENT = """
    use_bias_correction_kl router_aux_loss_coef entropy_coef entropy_coef_delta entropy_coef_max entropy_coef_min
    entropy_target use_adaptive_entropy _entropy_window_stats _last_world_entropy compute_liger_loss
    _forward_redirection is_fsdp_enabled
"""
# Options that scale a row's advantage by a number that depends on that row alone.
_PER_ROW = """
    delta epsilon_high epsilon_low importance_sampling_level off_policy_mask_threshold sapo_temperature_neg
    sapo_temperature_pos vespo_k_neg vespo_k_pos vespo_lambda_neg vespo_lambda_pos use_vllm max_completion_length
    vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min vllm_importance_sampling_correction
    vllm_importance_sampling_mode steps_per_generation current_gradient_accumulation_steps tools
"""
_NOT_OPTIONS = "accelerator args device model _metrics"
_OPTIONS = {*f"{_CHECKED} {_DEPENDENT} {_PER_ROW} {_NOT_OPTIONS}".split(), *_LOSS_METHODS, *_HELPERS}

TEXT_COLUMNS = {"prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask", "advantages"}
TEXT_COLUMNS |= {"old_logps", "old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"}
TEXT_COLUMNS |= {"importance_sampling_ratio", "num_items_in_batch"}
# These the loss only hands to the model.
MODEL_COLUMNS = {"pixel_values", "pixel_attention_mask", "image_grid_thw", "image_position_ids", "image_sizes"}
MODEL_COLUMNS |= {"num_images", "num_tiles", "spatial_shapes", "token_type_ids", "mm_token_type_ids", "sampling_mask"}
MODEL_COLUMNS |= {"pixel_position_ids"}


def has_other_inputs(batch: dict[str, Any]) -> bool:
    """Whether the model gets more than text from this batch. The sampling mask goes no further than the head."""
    return any(batch.get(name) is not None for name in MODEL_COLUMNS - {"sampling_mask"})


@functools.cache
def _words(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The attributes that a function reads, among its other names, and its strings."""
    names = frozenset(names_in(code))
    return names, frozenset(word for part in nested_code(code) for word in part.co_consts if isinstance(word, str))


def has_advantages(trainer: Any) -> bool:
    return any(cls.__module__ in (GRPO, RLOO) for cls in type(trainer).__mro__)


def unknown_loss(trainer: Any, batch: dict[str, Any] | None = None) -> Decline | None:
    """Unless this is TRL's GRPO or RLOO loss, with nothing switched on that patchkit has not studied."""
    if not has_advantages(trainer):
        return Decline("the loss is not a sum over rows", expected=True)
    for method in *_LOSS_METHODS, *sorted(_HELPERS):
        if hasattr(trainer, method) and not is_trls_own(trainer, method):
            return Decline(f"{method} is overridden")
    trls = next(cls for cls in type(trainer).__mro__ if cls.__module__ in (GRPO, RLOO))
    if helper := foreign_behind(trls, (*_LOSS_METHODS, *sorted(_HELPERS))):
        return Decline(f"the loss calls {helper.name}, which patchkit does not know")
    if getattr(trainer, "loss_type", "grpo") not in _LOSS_TYPES:
        return Decline(f"patchkit does not know loss_type={trainer.loss_type!r}")
    for method in _LOSS_METHODS:
        names, strings = _words(inspect.unwrap(getattr(trainer, method)).__code__)
        holders = vars(trainer), vars(trainer.args)
        unknown = {name for name in names - _OPTIONS if any(_is_on(holder.get(name)) for holder in holders)}
        unknown |= {name for name in names - _OPTIONS if _is_loss_helper(trainer, name)}
        unknown |= {key for key in strings - TEXT_COLUMNS - MODEL_COLUMNS if (batch or {}).get(key) is not None}
        if unknown:
            return Decline(f"the loss uses {', '.join(sorted(unknown))}, which patchkit does not know")
    return None


def _is_on(value: object) -> bool:
    return value is not None and not (isinstance(value, bool | int | float) and value == 0)


def _is_loss_helper(trainer: Any, name: str) -> bool:
    """`log` is also a method of the trainer, but in a loss it is the logarithm."""
    return name != "log" and any(name in vars(cls) for cls in type(trainer).__mro__ if cls.__module__ in (GRPO, RLOO))


def _first(*reasons: tuple[object, str]) -> Decline | None:
    return next((Decline(reason, expected=True) for applies, reason in reasons if applies), None)


def reads_padding(trainer: Any) -> bool:
    """Unless the loss is known to be the same whatever the scores of padding. Up to TRL 1.9, `luspo` is not."""
    return unknown_loss(trainer) is not None or not trial.ignores_padding(trainer)


def _fails(holds: bool, fault: str) -> Decline | None:
    return None if holds else Decline(f"tried on a small batch, the loss fails or {fault}")


def reaches_zero_rows(trainer: Any, batch: dict[str, Any]) -> Decline | None:
    """Unless a row with an advantage of 0 has no gradient."""
    known = unknown_loss(trainer, batch) or _first(
        # RLOO has no loss_type, and its KL term is part of the reward.
        (hasattr(trainer, "loss_type") and trainer.beta != 0, "the KL term gives every row a gradient"),
        (getattr(trainer, "_entropy_bonus_enabled", False), "the entropy bonus gives every row a gradient"),
        (getattr(trainer, "aux_loss_enabled", False), "the balancing loss gives every row a gradient"),
        (batch["advantages"].ndim != 1, "the advantages are per token"),
    )
    return known or _fails(trial.spares_zero_rows(trainer), "gives a gradient to a row with an advantage of 0")


def couples_rows(trainer: Any, batch: dict[str, Any] | None = None) -> Decline | None:
    """Unless a micro-batch's loss is a sum of terms, each of which depends on the model's outputs for one row."""
    return unknown_loss(trainer, batch) or _first(
        (getattr(trainer, "top_entropy_quantile", 1) < 1, "the entropy quantile is taken over a micro-batch"),
        (getattr(trainer, "aux_loss_enabled", False), "the balancing loss is taken over a micro-batch"),
    )


def depends_on_grouping(trainer: Any, batch: dict[str, Any]) -> Decline | None:
    """Unless rows can move between the micro-batches of an optimizer step and leave its gradient as it was."""
    for method in "training_step", "_prepare_inputs":
        if not is_trls_own(trainer, method):
            return Decline(f"{method} is overridden")
    known = couples_rows(trainer, batch) or _first(
        (getattr(trainer, "loss_type", None) == "bnpo", "bnpo divides by each micro-batch's own token count"),
        (getattr(trainer, "_entropy_bonus_enabled", False), "the entropy bonus is a mean over a micro-batch"),
    )
    return known or _fails(trial.ignores_grouping(trainer), "depends on which rows share a micro-batch")
