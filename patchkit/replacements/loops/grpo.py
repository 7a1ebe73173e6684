"""The library's GRPO loss, with its settings and its models taken from a `GRPOTrainer`."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from patchkit.kernels.losses.grpo import GRPOOutput
from patchkit.replacements import RL_REPLACEMENTS
from patchkit.replacements.groups.losses import MODEL_COLUMNS

_BY_TOKEN_COUNT = ("dapo", "cispo", "vespo")
_SETTINGS = """
    loss_type importance_sampling_level beta use_bias_correction_kl epsilon_low epsilon_high delta max_completion_length
    sapo_temperature_pos sapo_temperature_neg vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg
"""


def grpo_accumulated_loss(trainer: Any, batch: dict[str, Any], model: nn.Module | None = None) -> GRPOOutput:
    """One micro-batch's share of an optimizer step's loss, as in TRL 1.20.

    Args:
        trainer: A `GRPOTrainer`. It scores the tokens, so after `patch_all()` the planner and the fused head do.
        batch: As the trainer makes it: `prompt_ids`, `prompt_mask`, `completion_ids`, `completion_mask` and
            `advantages`, and optionally `old_per_token_logps`, `ref_per_token_logps`, `num_items_in_batch` and others.
            Without the reference's log-probs, they come from its reference model or with its adapter disabled.
        model: The policy, by default the trainer's own inside its wrappers.
    """
    _check(trainer, batch)
    mask = batch["completion_mask"] * batch.get("tool_mask", 1)
    reference = batch.get("ref_per_token_logps")
    if reference is None and trainer.beta != 0:
        reference = _reference_logprobs(trainer, batch)
    routed = getattr(trainer, "aux_loss_enabled", False)
    policy = trainer.model_wrapped if model is None else model
    logprobs, *others = _scores(trainer, policy, batch, compute_aux_loss=routed)
    old = batch.get("old_per_token_logps")

    share, items = 1.0, batch.get("num_items_in_batch")
    if trainer.model.training:
        share /= getattr(trainer, "current_gradient_accumulation_steps", trainer.args.gradient_accumulation_steps)
    loss, metrics = RL_REPLACEMENTS["grpo_compute_loss"](
        logprobs,
        batch["advantages"],
        mask,
        old_logprobs=old,
        ref_logprobs=reference,
        vllm_ratio=_vllm_ratio(trainer, batch, logprobs.detach() if old is None else old, mask),
        num_items_in_batch=items,
        **{name: getattr(trainer if hasattr(trainer, name) else trainer.args, name) for name in _SETTINGS.split()},
    )
    if trainer.loss_type in _BY_TOKEN_COUNT and items is not None:  # which counts every process's generation batch
        loss = loss * trainer.accelerator.num_processes
        loss = loss * trainer.args.steps_per_generation if trainer.model.training else loss
    if routed:
        loss, metrics = loss + trainer.router_aux_loss_coef * others[1], metrics | {"aux_loss": others[1].detach()}
    return GRPOOutput(loss * share, metrics)


def _check(trainer: Any, batch: dict[str, Any]) -> None:
    needed = "prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "advantages"
    if missing := [name for name in needed if name not in batch]:
        raise ValueError(f"the batch lacks {', '.join(missing)}; it needs {', '.join(needed)}")
    options = {
        "top_entropy_quantile": trainer.top_entropy_quantile < 1,
        "off_policy_mask_threshold": trainer.off_policy_mask_threshold is not None,
        "an entropy bonus": getattr(trainer, "_entropy_bonus_enabled", False),
    }
    if used := [name for name, is_on in options.items() if is_on]:
        raise ValueError(f"grpo_accumulated_loss does not support {', '.join(used)}; the trainer's own loss does")


def _scores(trainer: Any, model: nn.Module, batch: dict[str, Any], **options: Any) -> tuple[Tensor, ...]:
    ids, mask = (torch.cat([batch[f"prompt_{name}"], batch[f"completion_{name}"]], dim=1) for name in ("ids", "mask"))
    score = trainer._get_per_token_logps_and_entropies
    given = options | {name: batch[name] for name in MODEL_COLUMNS & batch.keys()}
    parameters = inspect.signature(score).parameters
    accepted = {name: value for name, value in given.items() if name in parameters}
    return score(model, ids, mask, batch["completion_ids"].shape[1], **accepted)


@torch.no_grad()
def _reference_logprobs(trainer: Any, batch: dict[str, Any]) -> Tensor:
    from trl.trainer.utils import use_adapter

    batch = {name: value for name, value in batch.items() if name != "sampling_mask"}  # that is the policy's alone
    if trainer.ref_model is not None:
        return _scores(trainer, trainer.ref_model, batch)[0]
    adapted = trainer.accelerator.unwrap_model(trainer.model)
    if not hasattr(adapted, "disable_adapter"):
        raise ValueError("beta is not 0, but there is no ref_per_token_logps, no reference model and no adapter")
    with use_adapter(adapted, adapter_name="ref" if "ref" in adapted.peft_config else None):
        return _scores(trainer, trainer.model, batch)[0]


def _vllm_ratio(trainer: Any, batch: dict[str, Any], old: Tensor, mask: Tensor) -> Tensor | None:
    """Older releases put it in the batch."""
    if not (trainer.use_vllm and trainer.vllm_importance_sampling_correction):
        return None
    if "importance_sampling_ratio" in batch:
        return batch["importance_sampling_ratio"]
    level, _, treatment = trainer.vllm_importance_sampling_mode.partition("_")
    gaps = ((old - batch["sampling_per_token_logps"]) * mask).nan_to_num(0.0)
    ratio = (gaps.sum(1) if level == "sequence" else gaps).exp()
    low, high = trainer.vllm_importance_sampling_clip_min, trainer.vllm_importance_sampling_clip_max
    bounded = ratio.clamp(low or 0, torch.inf if high is None else high)
    return bounded if treatment == "truncate" else torch.where(bounded == ratio, ratio, 0)
