"""GRPO and its relatives in plain torch, from per-token log-probs. This module imports nothing else of patchkit's."""

import math

import torch


def grpo_compute_loss(
    logprobs: torch.Tensor,
    advantages: torch.Tensor,
    mask: torch.Tensor | None = None,
    *,
    old_logprobs: torch.Tensor | None = None,
    ref_logprobs: torch.Tensor | None = None,
    vllm_ratio: torch.Tensor | None = None,
    num_items_in_batch: torch.Tensor | float | None = None,
    loss_type: str = "dapo",
    importance_sampling_level: str = "token",
    beta: float = 0.0,
    use_bias_correction_kl: bool = True,
    epsilon_low: float = 0.2,
    epsilon_high: float | None = None,
    delta: float | None = None,
    sapo_temperature_pos: float = 1.0,
    sapo_temperature_neg: float = 1.05,
    vespo_k_pos: float = 2.0,
    vespo_lambda_pos: float = 3.0,
    vespo_k_neg: float = 3.0,
    vespo_lambda_neg: float = 2.0,
    max_completion_length: int | None = None,
    reduce: bool = True,
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The loss, and detached metrics by name. Only `logprobs` gets a gradient. The defaults are TRL's.

    Args:
        logprobs: [B, T], of the sampled tokens under the policy.
        advantages: [B], or [B, T] for one a token.
        mask: [B, T], zero at the tokens to leave out. There the other tensors may hold anything.
        old_logprobs: [B, T], under the policy that sampled. None means the present one.
        ref_logprobs: [B, T], under the reference. Needed unless `beta` is 0.
        vllm_ratio: [B] or [B, T], the old policy's probability over the sampler's, already truncated or masked.
        num_items_in_batch: What "dapo", "cispo" and "vespo" divide by: the tokens of one optimizer step, averaged over
            the processes. None means the tokens of this batch.
        loss_type: "grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo" or "vespo".
        importance_sampling_level: "token", or "sequence" for GSPO's geometric mean of the tokens' ratios.
        beta: The weight of the KL term.
        use_bias_correction_kl: Multiply each token's KL by its own ratio.
        epsilon_low: The ratio is clipped below at 1 - epsilon_low.
        epsilon_high: And above at 1 + epsilon_high, or for "cispo" at epsilon_high. None means `epsilon_low`.
        delta: A ceiling on the ratio that holds for negative advantages too. Not for "cispo", "sapo" or "vespo".
        sapo_temperature_pos: The steepness of SAPO's gate, for positive advantages. `_neg` is for the others.
        vespo_k_pos: With `vespo_lambda_pos`, the power and the decay of VESPO's weight. `_neg` is for negative
            advantages.
        max_completion_length: "dr_grpo" divides by B times this, and needs it.
        reduce: False returns each token's loss, [B, T], zero where masked and not normalised.
    """
    loss_types = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")
    if loss_type not in loss_types:
        raise ValueError(f"loss_type must be one of {', '.join(loss_types)}, but is {loss_type!r}")
    if importance_sampling_level not in ("token", "sequence"):
        raise ValueError(f"importance_sampling_level must be token or sequence, but is {importance_sampling_level!r}")
    if beta != 0 and ref_logprobs is None:
        raise ValueError("a beta other than 0 needs the reference policy's log-probs")
    if loss_type == "dr_grpo" and reduce and (max_completion_length is None or max_completion_length <= 0):
        raise ValueError(f"dr_grpo needs a positive max_completion_length, but it is {max_completion_length}")
    if epsilon_high is None:
        epsilon_high = epsilon_low
    if epsilon_low < 0 or epsilon_high < 0:
        raise ValueError(f"epsilon_low and epsilon_high must be at least 0, but are {epsilon_low} and {epsilon_high}")
    if sapo_temperature_pos <= 0 or sapo_temperature_neg <= 0 or (delta is not None and delta <= 0):
        raise ValueError("sapo_temperature_pos, sapo_temperature_neg and delta must be positive")
    if logprobs.ndim != 2:
        raise ValueError(f"logprobs must be [batch, tokens], but is {list(logprobs.shape)}")
    batch, length = logprobs.shape
    for name, given in ("mask", mask), ("old_logprobs", old_logprobs), ("ref_logprobs", ref_logprobs):
        if given is not None and given.shape != (batch, length):
            raise ValueError(f"{name} must have shape {[batch, length]}, but has {list(given.shape)}")
    for name, given in ("advantages", advantages), ("vllm_ratio", vllm_ratio):
        if given is not None and given.shape not in ((batch,), (batch, 1), (batch, length)):
            valid = f"{[batch]} or {[batch, 1]} or {[batch, length]}"
            raise ValueError(f"{name} must have shape {valid}, but has {list(given.shape)}")

    dtype = torch.promote_types(logprobs.dtype, torch.float32)
    kept = torch.ones_like(logprobs, dtype=torch.bool) if mask is None else mask != 0
    lengths = kept.sum(1, keepdim=True, dtype=dtype)
    tokens = lengths.sum().clamp(min=1)

    def constant(x: torch.Tensor) -> torch.Tensor:
        return torch.where(kept, (x[:, None] if x.ndim == 1 else x).detach().to(dtype), 0)

    by_sequence = importance_sampling_level == "sequence"
    clips_sequences = by_sequence and (advantages.ndim == 1 or advantages.shape[1] == 1)
    logprobs, advantages = torch.where(kept, logprobs.to(dtype), 0), constant(advantages)
    log_ratio = logprobs - constant(logprobs if old_logprobs is None else old_logprobs)
    ratio = (log_ratio.sum(1, keepdim=True) / lengths.clamp(min=1) if by_sequence else log_ratio).exp()
    correction = None if vllm_ratio is None else constant(vllm_ratio)
    rewarded = advantages > 0
    one = torch.ones_like(lengths)

    # `gain` is what multiplies the advantage.
    clipped = torch.zeros_like(kept)
    if loss_type == "cispo":
        gain = ratio.detach().clamp(max=epsilon_high) * logprobs
        clipped = rewarded & (ratio > epsilon_high)
    elif loss_type == "sapo":
        steepness = torch.where(rewarded, one * sapo_temperature_pos, one * sapo_temperature_neg)
        gain = 4 / steepness * (steepness * (ratio - 1)).sigmoid()
    elif loss_type == "vespo":
        floor = math.log(1e-8)
        terms = log_ratio.detach().clamp(-20, 20)
        if correction is not None:  # it enters the sequence's weight, and only its zeros act on single tokens
            terms = torch.where(correction > 0, terms + correction.log().clamp(floor, 20), 0)
            correction = correction > 0
        log_weight = terms.sum(1, keepdim=True).clamp(floor, 20)
        power = torch.where(advantages < 0, one * vespo_k_neg, one * vespo_k_pos)
        decay = torch.where(advantages < 0, one * vespo_lambda_neg, one * vespo_lambda_pos).clamp(min=1e-4)
        gain = (power * log_weight + decay * (1 - log_weight.exp())).exp().nan_to_num(0.0, 0.0) * logprobs
    else:
        bounded = ratio.clamp(1 - epsilon_low, 1 + epsilon_high)
        if delta is not None:
            ratio = ratio.clamp(max=delta)
        gain = torch.where(rewarded, torch.minimum(ratio, bounded), torch.maximum(ratio, bounded))
        clipped = torch.where(rewarded, ratio > 1 + epsilon_high, (advantages < 0) & (ratio < 1 - epsilon_low))
    losses = -advantages * (gain if correction is None else gain * correction)

    metrics = {}
    if ref_logprobs is not None:
        gap = constant(ref_logprobs) - logprobs
        kl = gap.expm1() - gap
        if use_bias_correction_kl:
            kl = kl * log_ratio.exp()
        if beta != 0:
            losses = losses + beta * kl
        metrics["kl"] = kl.detach().sum() / tokens
    sequences = max(batch, 1)
    mean = logprobs.detach().sum() / tokens
    metrics["clip_ratio"] = clipped.any(1).sum(dtype=dtype) / sequences if clips_sequences else clipped.sum() / tokens
    metrics["completion_length"] = lengths.sum() / sequences
    metrics["logprob_mean"] = mean
    metrics["logprob_std"] = (constant(logprobs - mean).square().sum() / tokens).sqrt()

    if not reduce:
        return losses, metrics
    if loss_type in ("grpo", "sapo"):
        return (losses / lengths.clamp(min=1)).sum() / sequences, metrics
    if loss_type == "luspo":
        return losses.sum() / sequences, metrics
    if loss_type == "dr_grpo" and max_completion_length is not None:
        return losses.sum() / (sequences * max_completion_length), metrics
    if loss_type == "bnpo" or num_items_in_batch is None:
        return losses.sum() / tokens, metrics
    return losses.sum() / (torch.zeros_like(tokens) + num_items_in_batch).clamp(min=1), metrics
