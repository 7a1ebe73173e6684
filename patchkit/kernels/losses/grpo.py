"""GRPO's public functions: argument checks, advantages, and the way to per-token log-probs."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from patchkit.kernels.checks import (
    ID_DTYPES,
    check_between,
    check_choice,
    check_ids,
    check_number,
    check_shape,
    check_tensor,
)
from patchkit.kernels.head import products
from patchkit.kernels.head.api import TokenScores, check_head, kept_positions, run_head
from patchkit.kernels.head.layout import Transform, Wanted, checked_transform
from patchkit.kernels.losses.grpo_formula import grpo_compute_loss
from patchkit.kernels.losses.options import public_loss
from patchkit.kernels.losses.projection import Projection, check_projection
from patchkit.kernels.losses.rows import ScoredLogits, Scoring, check_logits
from patchkit.kernels.second_order import own_graph

_FORMULA = dict(grpo_compute_loss.__kwdefaults__ or {})
_PER_BATCH = ("old_logprobs", "ref_logprobs", "vllm_ratio", "num_items_in_batch")
_SETTINGS = [name for name in _FORMULA if name not in _PER_BATCH]
_HEADS = {policy: [f"{policy}_{part}" for part in ("hidden", "weight", "bias")] for policy in ("old", "ref")}
_OPTIONS = dict.fromkeys([*_FORMULA, "rewards", "group_size", "scale_rewards", *_HEADS["old"], *_HEADS["ref"]])
_WANTED = Wanted(mean_logits=True)

# `kept_positions` for a size of vocabulary, with one wait for the device however many policies ask.
Finder = Callable[[int], Tensor | None]


class GRPOOutput(NamedTuple):
    """`metrics` holds detached scalars by name."""

    loss: Tensor
    metrics: dict[str, Tensor]


@public_loss(*_OPTIONS)
def grpo_loss(
    logits: Tensor,
    targets: Tensor,
    *,
    advantages: Tensor | None = None,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    inplace: bool = False,
    check_targets: bool = True,
    **options: Any,
) -> GRPOOutput:
    """GRPO or one of its relatives, on the sampled `targets` under softmax(logits / temperature).

    Args:
        logits: [B, T, V], where `logits[b, t]` predicts `targets[b, t]`. Or [B, T + 1, V], whose last position is left
            out: that spares the backward pass the copy that a slice would cost.
        targets: [B, T], int64 or int32.
        advantages: [B], or [B, T] for one a token. None if `rewards` are given.
        mask: [B, T], zero at the tokens to leave out. There the other tensors may hold anything.
        temperature: Divides the logits.
        inplace: Let the backward pass overwrite the logits with their gradient.
        check_targets: False saves a wait for the device. An id outside [0, V) then gives NaN instead of an error.
        **options: The keywords of `grpo_compute_loss`, and these.
            `rewards` [B] and `group_size` give the advantages: each reward less the mean of its run of `group_size`,
            over a standard deviation that `scale_rewards` chooses: "group" (the default), "batch" or "none".
            `ref_hidden` [B, T, H], `ref_weight` [V, H] and, optionally, `ref_bias` [V] give `ref_logprobs`.
            `old_hidden`, `old_weight` and `old_bias` give `old_logprobs`.
    """
    check_logits(logits)
    _check_tokens(("logits", logits), targets, mask)
    (batch, length), width = targets.shape, logits.shape[-1]
    check_shape("logits", logits, (batch, length, width), (batch, length + 1, width))
    transform = checked_transform(1.0, None, temperature)
    advantages, options = _resolved(targets, advantages, _finder(targets, mask), transform, options)
    if check_targets:
        check_ids("targets", targets, mask, width, "be masked")
    scoring = Scoring(transform, _WANTED, inplace=inplace)

    if products.backend_for(logits.device.type) == "triton" and batch and length:
        from patchkit.kernels.losses.grpo_triton import METRICS, FusedGRPO, Inputs

        inputs = Inputs(advantages, options["vllm_ratio"], options["old_logprobs"], options["ref_logprobs"])
        loss, values = FusedGRPO.apply(logits, targets, mask, inputs, options, scoring)
        metrics = dict(zip(METRICS, values.unbind(), strict=True))
        if inputs.ref_logprobs is None:
            del metrics["kl"]
        return GRPOOutput(loss, metrics)
    scores = TokenScores(*ScoredLogits.apply(logits, targets, mask, scoring))
    return _by_formula(scores, temperature, advantages, mask, options)


@public_loss(*_OPTIONS)
def linear_grpo_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    advantages: Tensor | None = None,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    **options: Any,
) -> GRPOOutput:
    """`grpo_loss` on the logits softcap(logit_scale * (hidden @ weight.T + bias)), which never exist all at once.

    `hidden` is [B, T, H], `weight` [V, H] and `bias` [V]. Masked tokens are not projected. A reference or old policy
    that comes as hidden states gets the same scale, cap and temperature.
    """
    check_head(hidden, weight, targets, bias)
    _check_tokens(("hidden", hidden), targets, mask)
    transform = checked_transform(logit_scale, softcap, temperature)
    find = _finder(targets, mask)
    advantages, options = _resolved(targets, advantages, find, transform, options)
    kept = find(len(weight))

    expected = None
    trained = torch.is_grad_enabled() and (weight.requires_grad or (bias is not None and bias.requires_grad))
    if trained and options["old_logprobs"] is None and options["beta"] == 0 and options["reduce"]:
        # Every ratio is 1, so the loss's gradient is the same whatever the log-probs turn out to be.
        anything = torch.zeros_like(targets, dtype=torch.float32, requires_grad=True)
        with own_graph():
            loss, _ = grpo_compute_loss(anything, advantages, mask, **options)
        (expected,) = torch.autograd.grad(loss, anything)
    scores = run_head(hidden, weight, targets, bias, kept, transform, _WANTED, expected)
    return _by_formula(scores, temperature, advantages, mask, options)


def _by_formula(
    scores: TokenScores, temperature: float, advantages: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> GRPOOutput:
    assert scores.mean_logits is not None
    loss, metrics = grpo_compute_loss(scores.logprobs, advantages, mask, **options)
    tokens = (metrics["completion_length"] * len(scores.logprobs)).clamp(min=1)
    return GRPOOutput(loss, metrics | {"mean_logit": scores.mean_logits.sum() * temperature / tokens})


def _finder(targets: Tensor, mask: Tensor | None) -> Finder:
    found: dict[int, Tensor | None] = {}

    def find(vocabulary: int) -> Tensor | None:
        if vocabulary not in found:
            kept = torch.ones_like(targets, dtype=torch.bool) if mask is None else mask != 0
            found[vocabulary] = kept_positions(targets, kept, vocabulary, "be masked")
        return found[vocabulary]

    return find


def _resolved(
    targets: Tensor, advantages: Tensor | None, find: Finder, transform: Transform, given: dict[str, Any]
) -> tuple[Tensor, dict[str, Any]]:
    """The advantages and every keyword of `grpo_compute_loss`, checked."""
    options, first = {name: given.get(name, default) for name, default in _FORMULA.items()}, ("targets", targets)
    referenced = options["ref_logprobs"] is not None or given.get("ref_hidden") is not None
    settings = {name: given[name] for name in _SETTINGS if name in given}
    hashable = all(isinstance(value, Hashable) for value in settings.values())
    (_check_settings if hashable else _check_settings.__wrapped__)(referenced, **settings)
    (batch, length), rewards = targets.shape, given.get("rewards")
    if (advantages is None) == (rewards is None):
        raise ValueError("give either advantages, or rewards and a group_size")
    if advantages is None:
        check_tensor("rewards", rewards, None, first, (batch,))
        advantages = _advantages(given["rewards"], given.get("group_size"), given.get("scale_rewards", "group"))
    for name, tensor in ("advantages", advantages), ("vllm_ratio", options["vllm_ratio"]):
        if tensor is not None:
            check_tensor(name, tensor, None, first, (batch,), (batch, 1), (batch, length))
    if isinstance(items := options["num_items_in_batch"], Tensor):
        check_shape("num_items_in_batch", items, ())
    elif items is not None:
        check_between("num_items_in_batch", items, 0, math.inf)

    for policy, names in _HEADS.items():
        name, (hidden, weight, bias) = f"{policy}_logprobs", map(given.get, names)
        if hidden is not None and weight is not None and options[name] is None:
            check_projection(f"{policy}_", Projection(hidden, weight, bias), targets)
            with torch.no_grad():
                kept = find(len(weight))
                options[name] = run_head(hidden, weight, targets, bias, kept, transform, Wanted()).logprobs
        elif hidden is not None or weight is not None or bias is not None:
            raise ValueError(f"give either {name}, or both {names[0]} and {names[1]}")
        elif options[name] is not None:
            check_tensor(name, options[name], None, first, (batch, length))
    return advantages, options


def _advantages(rewards: Tensor, group_size: object, scale_rewards: str) -> Tensor:
    """As in TRL, a reward of NaN is left out of the statistics and gets an advantage of 0."""
    if not isinstance(group_size, int) or group_size < 1 or len(rewards) % group_size:
        raise ValueError(f"group_size must be a positive int that divides {len(rewards)} rewards, but is {group_size}")
    check_choice("scale_rewards", scale_rewards, ("group", "batch", "none"))
    groups = rewards.detach().float().reshape(len(rewards) // group_size, group_size)
    advantages = groups - groups.nanmean(1, keepdim=True)
    if scale_rewards != "none":
        pools = groups if scale_rewards == "group" else groups.reshape(1, len(rewards))
        squares = (pools - pools.nanmean(1, keepdim=True)).square().nansum(1, keepdim=True)
        advantages /= (squares / (pools.isfinite().sum(1, keepdim=True) - 1).clamp(min=1)).sqrt() + 1e-4
    return advantages.nan_to_num(0.0).flatten()


def _check_tokens(first: tuple[str, Tensor], targets: Tensor, mask: Tensor | None) -> None:
    check_tensor("targets", targets, ID_DTYPES, first)
    if targets.ndim != 2:
        raise ValueError(f"targets must be [batch, tokens], but is {list(targets.shape)}")
    if mask is not None:
        check_tensor("mask", mask, None, first, targets.shape)


@functools.lru_cache
def _check_settings(referenced: bool, **settings: Any) -> None:
    """By running the formula on one token, so that the kernels refuse just what it does."""
    for name, value in settings.items():
        if isinstance(_FORMULA[name], bool) and value not in (True, False):
            raise TypeError(f"{name} must be True or False, but is {value!r}")
        if not isinstance(_FORMULA[name], str | bool) and (value is not None or _FORMULA[name] is not None):
            check_number(name, value, positive=False)
    token = torch.zeros(1, 1, device="cpu")
    grpo_compute_loss(token, token, ref_logprobs=token if referenced else None, **settings)
