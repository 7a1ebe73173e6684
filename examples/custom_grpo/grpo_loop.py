"""A GRPO loop of your own, which knows nothing of patchkit."""

from typing import Any

import torch
from torch import Tensor

GROUP, LENGTH, KL_WEIGHT, CLIP = 8, 6, 0.02, 0.2
Batch = dict[str, Tensor]


def reward(completions: Tensor) -> Tensor:
    """The task is to write even token ids."""
    return (completions % 2 == 0).float().mean(dim=1)


def token_logprobs(model: Any, batch: Batch) -> Tensor:
    ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
    logits = model(ids).logits[:, -LENGTH - 1 : -1]
    return logits.log_softmax(dim=-1).gather(-1, batch["completion_ids"][..., None]).squeeze(-1)


@torch.no_grad()
def sample(model: Any, reference: Any, prompts: Tensor) -> Batch:
    prompts = prompts.repeat_interleave(GROUP, dim=0)
    ones = torch.ones_like(prompts)
    completions = model.generate(prompts, attention_mask=ones, do_sample=True, max_new_tokens=LENGTH)[:, -LENGTH:]
    rewards = reward(completions).view(-1, GROUP)
    advantages = (rewards - rewards.mean(dim=1, keepdim=True)) / (rewards.std(dim=1, keepdim=True) + 1e-4)
    batch = {"prompt_ids": prompts, "prompt_mask": ones, "advantages": advantages.flatten()}
    batch |= {"completion_ids": completions, "completion_mask": torch.ones_like(completions)}
    batch["old_per_token_logps"] = token_logprobs(model, batch)
    batch["ref_per_token_logps"] = token_logprobs(reference, batch)
    return batch


def clipped_loss(logprobs: Tensor, advantages: Tensor, old: Tensor, reference: Tensor) -> Tensor:
    ratio, gain, gap = (logprobs - old).exp(), advantages[:, None], reference - logprobs
    surrogate = torch.minimum(ratio * gain, ratio.clamp(1 - CLIP, 1 + CLIP) * gain)
    return (KL_WEIGHT * ratio * (gap.exp() - gap - 1) - surrogate).mean()


def policy_loss(model: Any, batch: Batch) -> Tensor:
    logprobs = token_logprobs(model, batch)
    return clipped_loss(logprobs, batch["advantages"], batch["old_per_token_logps"], batch["ref_per_token_logps"])
