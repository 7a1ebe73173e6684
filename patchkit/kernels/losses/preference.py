"""DPO, CPO, SimPO, ORPO and KTO, fused with the linear layer. Options have the names and defaults of TRL's configs.

`hidden` is [B, T, H], `weight` [V, H], `targets` [B, T] and `bias` [V], as for `linear_logprobs`: nothing is shifted,
and targets equal to `ignore_index` (the prompt and the padding) are not projected. For a loss of pairs B is 2 P: the
chosen sequences, then the rejected in the same order.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from patchkit.kernels.checks import ID_DTYPES, check_between, check_choice, check_number, check_scaling, check_tensor
from patchkit.kernels.head.api import TokenScores, check_head
from patchkit.kernels.head.layout import Wanted
from patchkit.kernels.losses import preference_formulas as formulas
from patchkit.kernels.losses.options import public_loss
from patchkit.kernels.losses.preference_formulas import gap, logistic
from patchkit.kernels.losses.preference_head import SequenceHead
from patchkit.kernels.losses.projection import Projection, check_projection

_WANTED = Wanted(mean_logits=True)


class PreferenceOutput(NamedTuple):
    """Float32. Only `loss` is differentiable. Log-probs are summed or averaged over a sequence, as the loss does."""

    loss: Tensor
    chosen_rewards: Tensor  # [P]
    rejected_rewards: Tensor  # [P]
    chosen_logprobs: Tensor  # [P]
    rejected_logprobs: Tensor  # [P]
    accuracy: Tensor  # the share of pairs whose chosen reward is the higher
    margin: Tensor  # the mean of chosen less rejected rewards
    nll: Tensor  # the chosen tokens' mean, whatever its weight in the loss
    chosen_mean_logit: Tensor
    rejected_mean_logit: Tensor
    log_odds: Tensor | None = None  # [P], ORPO's: the chosen sequence's less the rejected one's


class KTOOutput(NamedTuple):
    """Float32. Only `loss` is differentiable."""

    loss: Tensor
    rewards: Tensor  # [B]
    logprobs: Tensor  # [B]
    mean_logits: Tensor  # [B]
    kl: Tensor  # the estimate that the loss used


@public_loss()
def linear_dpo_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    ref_logprobs: Tensor | None = None,
    ref_hidden: Tensor | None = None,
    ref_weight: Tensor | None = None,
    ref_bias: Tensor | None = None,
    beta: float = 0.1,
    loss_type: str | Sequence[str] = "sigmoid",
    loss_weights: Sequence[float] | None = None,
    label_smoothing: float = 0.0,
    f_divergence_type: str = "reverse_kl",
    f_alpha_divergence_coef: float = 0.5,
    ld_alpha: float | None = None,
    use_weighting: bool = False,
    discopop_tau: float = 0.05,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> PreferenceOutput:
    """Direct preference optimisation: the mean over pairs. `hidden` is [2 P, T, H], the chosen sequences first.

    Args:
        ref_logprobs: The reference's, [2 P, T] or summed to [2 P]. Zeros make the loss reference-free.
        ref_hidden: [2 P, T, G], with `ref_weight` [U, G] and `ref_bias` [U], instead of `ref_logprobs`. They get the
            policy's `logit_scale` and `softcap`, and no gradient.
        beta: Multiplies the log-ratios to give the rewards.
        loss_type: One of TRL's, or several to be summed. "sft" is the chosen tokens' mean NLL.
        loss_weights: One for each loss type. None means ones.
        label_smoothing: For "robust", "exo_pair", "udpo", "aot" and "aot_unpaired".
        f_divergence_type: "reverse_kl", "forward_kl", "js_divergence", or "alpha_divergence" with its coefficient.
        ld_alpha: The weight of a sequence's tokens past its partner's length. Summed `ref_logprobs` must include it.
        use_weighting: Weigh each pair by how likely the policy is to sample it (WPO).
        discopop_tau: The temperature of "discopop".
    """
    model = Projection(hidden, weight, bias, logit_scale, softcap)
    batch = _Pairs(model, targets, ignore_index)
    terms = _dpo_terms(loss_type, loss_weights, label_smoothing, f_divergence_type, use_weighting)
    check_number("beta", beta, positive=True)
    check_number("f_alpha_divergence_coef", f_alpha_divergence_coef, positive=False)
    check_number("discopop_tau", discopop_tau, positive=True)
    discount = None
    if ld_alpha is not None:
        check_between("ld_alpha", ld_alpha, 0, 1)
        in_common = batch.scored.cumsum(dim=1) <= batch.counts.amin(dim=0).repeat(2)[:, None]
        discount = torch.where(in_common, 1.0, ld_alpha).float()

    def sums(logprobs: Tensor) -> Tensor:
        return batch.sums(logprobs if discount is None else logprobs * discount)

    # Sorting ties each pair's gradient to the others, and so does weighing a mean over all their tokens.
    coupled = any(name in formulas.SORTED or (name == "sft" and use_weighting) for name, _ in terms)
    wanted = _WANTED._replace(log_sum_sq_probs=bool(use_weighting))
    head = SequenceHead(model, targets, ignore_index, 1 if coupled else batch.pairs, wanted)
    given = _reference(head, ref_logprobs, ref_hidden, ref_weight, ref_bias)
    reference = sums(given) if given.ndim == 2 else given.reshape(batch.counts.shape)

    def formula(scores: TokenScores) -> Tensor:
        logprobs = sums(scores.logprobs)
        ratios = logprobs - reference
        shaped = formulas.F_DIVERGENCES[f_divergence_type](ratios, f_alpha_divergence_coef)
        pairs = formulas.Pairs(logprobs, reference, ratios, shaped, batch.lengths, beta, label_smoothing, discopop_tau)
        losses = torch.zeros_like(ratios[0])
        for name, factor in terms:
            losses = losses.add(batch.nll(scores) if name == "sft" else formulas.DPO_LOSSES[name](pairs), alpha=factor)
        if scores.log_sum_sq_probs is not None:
            losses = losses * batch.means(scores.logprobs.detach() - scores.log_sum_sq_probs).sum(dim=0).exp()
        return losses.mean()

    loss, scores = head.loss(formula)
    logprobs = sums(scores.logprobs)
    return batch.output(loss, scores, logprobs, beta * (logprobs - reference), batch.nll(scores))


@public_loss()
def linear_cpo_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    beta: float = 0.1,
    loss_type: str = "sigmoid",
    label_smoothing: float = 0.0,
    cpo_alpha: float = 1.0,
    simpo_gamma: float = 0.5,
    alpha: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> PreferenceOutput:
    """Contrastive preference optimisation, which has no reference. `hidden` is [2 P, T, H], the chosen first.

    Args:
        beta: Multiplies the log-probs to give the rewards.
        loss_type: "sigmoid" and "hinge" sum a sequence's log-probs; "ipo" and "simpo" average them.
        label_smoothing: For "sigmoid" and "simpo".
        cpo_alpha: The weight of the chosen tokens' mean NLL.
        simpo_gamma: The margin between the rewards that "simpo" aims at.
        alpha: AlphaPO's reward, (1 - p ** -alpha) / alpha, takes the place of log p.
    """
    model = Projection(hidden, weight, bias, logit_scale, softcap)
    batch = _Pairs(model, targets, ignore_index)
    check_choice("loss_type", loss_type, ("sigmoid", "hinge", "ipo", "simpo"))
    _check_smoothing(label_smoothing, [loss_type], ("sigmoid", "simpo"))
    check_number("beta", beta, positive=True)
    for name, value in ("cpo_alpha", cpo_alpha), ("simpo_gamma", simpo_gamma), ("alpha", alpha):
        check_number(name, value, positive=False)
    averaged = loss_type in ("ipo", "simpo")
    pool = batch.means if averaged else batch.sums

    def formula(scores: TokenScores) -> Tensor:
        lead = gap(formulas.box_cox(pool(scores.logprobs), -alpha))
        if loss_type == "hinge":
            losses = (1 - beta * lead).relu()
        elif loss_type == "ipo":
            losses = (lead - 0.5 / beta).square()
        else:
            losses = logistic(beta * lead - (simpo_gamma if loss_type == "simpo" else 0), label_smoothing)
        loss = (losses.where(batch.complete, 0.0) if averaged else losses).mean()
        return loss + cpo_alpha * batch.nll(scores) if cpo_alpha else loss

    loss, scores = SequenceHead(model, targets, ignore_index, batch.pairs, _WANTED).loss(formula)
    logprobs = pool(scores.logprobs)
    return batch.output(loss, scores, logprobs, beta * formulas.box_cox(logprobs, -alpha), batch.nll(scores))


@public_loss()
def linear_simpo_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    beta: float = 0.1,
    simpo_gamma: float = 0.5,
    label_smoothing: float = 0.0,
    cpo_alpha: float = 0.0,
    alpha: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> PreferenceOutput:
    """SimPO: `linear_cpo_loss` with loss type "simpo", and by default no NLL term."""
    return linear_cpo_loss(**locals(), loss_type="simpo")  # the locals are the arguments, and nothing else


@public_loss()
def linear_orpo_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    nll_targets: Tensor,
    beta: float = 0.1,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> PreferenceOutput:
    """ORPO: the chosen tokens' mean NLL, plus `beta` times the odds-ratio loss. `hidden` is [2 P, T, H], chosen first.

    Args:
        nll_targets: The tokens of the NLL, [P, T], or [2 P, T] of which the first half is used. In TRL they include
            the prompt, with only the padding ignored. Pass `targets` to leave the prompt out.
        beta: The paper's lambda. It also multiplies the mean log-probs to give the rewards.
    """
    model = Projection(hidden, weight, bias, logit_scale, softcap)
    batch = _Pairs(model, targets, ignore_index)
    check_number("beta", beta, positive=False)
    shapes = (batch.pairs, targets.shape[1]), targets.shape
    check_tensor("nll_targets", nll_targets, ID_DTYPES, ("hidden", hidden), *shapes)
    (chosen, rejected), nll_targets = targets.chunk(2), nll_targets[: batch.pairs]
    in_nll = nll_targets != ignore_index
    if (in_nll & (chosen != ignore_index) & (chosen != nll_targets)).any():
        raise ValueError("nll_targets must equal targets wherever neither is ignored; shift both in the same way")
    shares = in_nll.float() / in_nll.sum().clamp(min=1)

    def nll(scores: TokenScores) -> Tensor:
        return -(scores.logprobs[: batch.pairs] * shares).sum()

    def means(scores: TokenScores) -> Tensor:
        return batch.means(scores.logprobs.where(batch.scored, 0.0))

    def log_odds(logprobs: Tensor) -> Tensor:
        return gap(formulas.log_odds(logprobs)).where(batch.complete, 0.0)

    def formula(scores: TokenScores) -> Tensor:
        losses = logistic(log_odds(means(scores))).where(batch.complete, 0.0)
        return nll(scores) + beta * losses.mean()

    either = torch.cat([nll_targets.where(in_nll, chosen), rejected])
    loss, scores = SequenceHead(model, either, ignore_index, batch.pairs, _WANTED).loss(formula)
    logprobs = means(scores)
    output = batch.output(loss, scores, logprobs, beta * logprobs, nll(scores))
    return output._replace(log_odds=log_odds(logprobs))


@public_loss()
def linear_kto_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    desirable: Tensor,
    kl: Tensor | float | None = None,
    ref_logprobs: Tensor | None = None,
    ref_hidden: Tensor | None = None,
    ref_weight: Tensor | None = None,
    ref_bias: Tensor | None = None,
    beta: float = 0.1,
    loss_type: str = "kto",
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> KTOOutput:
    """Kahneman-Tversky optimisation: the mean over unpaired sequences. `hidden` is [B, T, H].

    Args:
        desirable: [B], bool.
        kl: The policy's summed log-probs less the reference's, [M], on completions given to other prompts than their
            own; or the mean of those. The estimate is the mean, clamped at 0, and has no gradient. "kto" needs it.
        ref_logprobs: The reference's, [B, T] or summed to [B].
        ref_hidden: [B, T, G], with `ref_weight` [U, G] and `ref_bias` [U], instead of `ref_logprobs`. They get the
            policy's `logit_scale` and `softcap`, and no gradient.
        beta: Multiplies the log-ratios to give the rewards.
        loss_type: "kto", or "apo_zero_unpaired", which ignores `kl`.
        desirable_weight: Multiplies those sequences' losses, as `undesirable_weight` does the others'.
    """
    model = Projection(hidden, weight, bias, logit_scale, softcap)
    _check_sequences(model, targets)
    check_tensor("desirable", desirable, [torch.bool], ("hidden", hidden), targets.shape[:1])
    check_choice("loss_type", loss_type, ("kto", "apo_zero_unpaired"))
    check_number("beta", beta, positive=True)
    check_number("desirable_weight", desirable_weight, positive=False)
    check_number("undesirable_weight", undesirable_weight, positive=False)
    estimate = _kl_estimate(kl if loss_type == "kto" else 0.0, hidden)
    head = SequenceHead(model, targets, ignore_index, len(targets), _WANTED)
    given = _reference(head, ref_logprobs, ref_hidden, ref_weight, ref_bias)
    reference = given.sum(dim=1) if given.ndim == 2 else given
    slopes = torch.where(desirable, -float(beta), float(beta)).float()
    shares = torch.where(desirable, float(desirable_weight), float(undesirable_weight)).float() / len(targets)

    def formula(scores: TokenScores) -> Tensor:
        return (shares * (slopes * (scores.logprobs.sum(dim=1) - reference - estimate)).sigmoid()).sum()

    loss, scores = head.loss(formula)
    assert scores.mean_logits is not None
    logprobs, lengths = scores.logprobs.sum(dim=1), head.scored.sum(dim=1).clamp(min=1)
    return KTOOutput(loss, beta * (logprobs - reference), logprobs, scores.mean_logits.sum(dim=1) / lengths, estimate)


class _Pairs:
    """Pools [2 P, T] values, which are zero at ignored targets, into [2, P]."""

    def __init__(self, model: Projection, targets: Tensor, ignore_index: int) -> None:
        _check_sequences(model, targets)
        if len(targets) % 2:
            raise ValueError(
                f"hidden must hold P chosen sequences and then P rejected ones, but has {len(targets)} in all"
            )
        self.pairs = len(targets) // 2
        self.scored = targets != ignore_index
        self.counts = self.sums(self.scored)
        self.lengths = self.counts.clamp(min=1)
        self.tokens = self.counts.sum(dim=1).clamp(min=1)  # chosen, rejected
        self.complete = self.counts.all(dim=0)  # otherwise a mean is undefined

    def sums(self, values: Tensor) -> Tensor:
        return values.sum(dim=1).view(2, self.pairs)

    def means(self, values: Tensor) -> Tensor:
        return self.sums(values) / self.lengths

    def nll(self, scores: TokenScores) -> Tensor:
        return -scores.logprobs[: self.pairs].sum() / self.tokens[0]

    def output(
        self, loss: Tensor, scores: TokenScores, logprobs: Tensor, rewards: Tensor, nll: Tensor
    ) -> PreferenceOutput:
        assert scores.mean_logits is not None
        logits = self.sums(scores.mean_logits.where(self.scored, 0.0)).sum(dim=1) / self.tokens
        lead = gap(rewards)
        accuracy = (lead > 0).float().mean()
        return PreferenceOutput._make((loss, *rewards, *logprobs, accuracy, lead.mean(), nll, *logits, None))


def _check_sequences(model: Projection, targets: Tensor) -> None:
    check_head(model.hidden, model.weight, targets, model.bias)
    check_scaling("", model.logit_scale, model.softcap)
    if targets.ndim != 2 or len(targets) == 0:
        shape = list(model.hidden.shape)
        raise ValueError(f"hidden must be [sequences, tokens, hidden size], with at least one sequence, but is {shape}")


def _check_smoothing(smoothing: float, loss_types: Sequence[str], smoothed: Sequence[str]) -> None:
    check_between("label_smoothing", smoothing, 0, 1)
    if smoothing and not set(loss_types) & set(smoothed):
        raise ValueError(
            f"label_smoothing does nothing for loss_type {', '.join(loss_types)}; it is for {', '.join(smoothed)}"
        )


def _dpo_terms(
    loss_type: str | Sequence[str], weights: Sequence[float] | None, smoothing: float, divergence: str, weighted: bool
) -> list[tuple[str, float]]:
    names = list(loss_type) if isinstance(loss_type, list | tuple) and loss_type else [loss_type]
    for name in names:
        check_choice("loss_type", name, [*formulas.DPO_LOSSES, "sft"])
    types = [str(name) for name in names]
    weights = [1.0] * len(types) if weights is None else weights
    if not isinstance(weights, Sequence) or len(weights) != len(types):
        raise ValueError(f"loss_weights must have one number for each of {types}, but is {weights}")
    for weight in weights:
        check_number("loss_weights", weight, positive=False)

    _check_smoothing(smoothing, types, formulas.SMOOTHED)
    if {"robust", "udpo"} & set(types) and smoothing >= 0.5:
        raise ValueError(f"label_smoothing must be in [0, 0.5) for robust and udpo, but is {smoothing}")
    if "exo_pair" in types and smoothing in (0, 1):
        raise ValueError(f"label_smoothing must be in (0, 1) for exo_pair, such as 1e-3, but is {smoothing}")
    check_choice("f_divergence_type", divergence, formulas.F_DIVERGENCES)
    if divergence != "reverse_kl" and not set(types) <= set(formulas.TAKE_ANY_DIVERGENCE):
        valid = ", ".join(formulas.TAKE_ANY_DIVERGENCE)
        raise ValueError(f"f_divergence_type={divergence!r} is for the loss types {valid}, but they are {types}")
    if weighted and set(types) & set(formulas.SORTED):
        raise ValueError(f"use_weighting is for every loss type but {' and '.join(formulas.SORTED)}, which sort pairs")
    return list(zip(types, weights, strict=True))


@torch.no_grad()
def _reference(
    head: SequenceHead, logprobs: Tensor | None, hidden: Tensor | None, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """The reference's float32 log-probs: [B], or [B, T] with zeros at ignored targets."""
    policy, targets = head.model, head.targets
    if logprobs is not None and hidden is None and weight is None and bias is None:
        check_tensor("ref_logprobs", logprobs, None, ("hidden", policy.hidden), targets.shape, targets.shape[:1])
        logprobs = logprobs.detach().float()
        return logprobs.where(head.scored, 0.0) if logprobs.ndim == 2 else logprobs
    if logprobs is not None or hidden is None or weight is None:
        raise ValueError("give the reference either as ref_logprobs, or as ref_hidden and ref_weight (and ref_bias)")
    check_projection("ref_", Projection(hidden, weight, bias), targets)
    return head.score(policy._replace(hidden=hidden, weight=weight, bias=bias), Wanted()).logprobs


def _kl_estimate(kl: Tensor | float | None, hidden: Tensor) -> Tensor:
    if kl is None:
        raise ValueError("loss_type 'kto' needs kl, the log-ratios of mismatched completions; 0.0 leaves it out")
    if not isinstance(kl, Tensor):
        check_number("kl", kl, positive=False)
        return hidden.new_full((), max(0.0, kl), dtype=torch.float32)
    check_tensor("kl", kl, None, ("hidden", hidden))
    if kl.ndim > 1 or kl.numel() == 0:
        raise ValueError(f"kl must be a scalar or [M], one for each mismatched completion, but is {list(kl.shape)}")
    return kl.detach().float().mean().clamp(min=0)
