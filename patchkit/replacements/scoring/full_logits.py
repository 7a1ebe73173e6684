"""The seam, for trainers that build full logits and then reduce them.

The rewritten code reads each reduction as an attribute: from the fused head's results or, when the seam declines, from
real logits through TRL's own helpers, at the moment and in the gradient mode in which stock would have.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from patchkit.kernels import TokenScores
from patchkit.replacements.planning.plan import IGNORED, next_tokens
from patchkit.replacements.rules import GRPO, RLOO
from patchkit.replacements.scoring.eligibility import LOGITS_WANTED
from patchkit.replacements.scoring.seam import Request, Scored, declined, score

# GRPO's loss types that mask every term. `luspo` does not, so there padding has a gradient and must be scored.
_MASKING_LOSSES = {"grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "vespo"}
_MASKING_TRAINERS = {GRPO, RLOO}


@dataclass
class FromHead:
    model_outputs: Any
    aux_loss: Tensor | None
    logprobs: Tensor
    _entropy: Tensor | None
    mean_logits: Tensor | None
    is_top1: Tensor | None
    log_sum_sq_probs: Tensor | None

    @classmethod
    def of(cls, scored: Scored, columns: slice) -> "FromHead":
        tokens = TokenScores._make(None if field is None else field[:, columns].clone() for field in scored.tokens)
        return cls(scored.outputs, getattr(scored.outputs, "aux_loss", None), *tokens)

    @property
    def entropy(self) -> Tensor | None:
        return self._entropy if torch.is_grad_enabled() or self._entropy is None else self._entropy.detach()

    def detach(self) -> "FromHead":
        return replace(
            self, logprobs=self.logprobs.detach(), _entropy=None if self._entropy is None else self._entropy.detach()
        )


@dataclass
class FromLogits:
    model_outputs: Any
    logits: Tensor
    targets: Tensor

    @property
    def aux_loss(self) -> Tensor | None:
        return self.model_outputs.aux_loss

    @functools.cached_property
    def logprobs(self) -> Tensor:
        from trl.trainer.utils import selective_log_softmax

        return selective_log_softmax(self.logits, self.targets)

    @property
    def entropy(self) -> Tensor:
        from trl.trainer.utils import entropy_from_logits

        return entropy_from_logits(self.logits)

    @property
    def mean_logits(self) -> Tensor:
        return self.logits.detach().mean(-1)

    @property
    def is_top1(self) -> Tensor:
        return self.logits.argmax(-1) == self.targets

    @property
    def log_sum_sq_probs(self) -> Tensor:
        return (2 * self.logits).logsumexp(-1) - 2 * self.logits.logsumexp(-1)

    def detach(self) -> "FromLogits":
        return replace(self, logits=self.logits.detach())


def score_completions(
    trainer: Any, model: nn.Module, inputs: dict[str, Any], length: int, entropy: bool
) -> FromHead | FromLogits:
    """Score the last `length` tokens of each row, at the trainer's temperature. For GRPO and RLOO."""
    ids, columns = inputs["input_ids"], slice(-length - 1, -1)
    labels = ids.masked_fill(inputs["attention_mask"] == 0, IGNORED) if _masks_padding(trainer) else ids.clone()
    labels[:, :-length] = IGNORED
    request = Request(
        inputs,
        next_tokens(labels),
        ("entropy",) if entropy else (),
        temperature=trainer.temperature,
        entropy_in_loss=getattr(trainer, "_entropy_bonus_enabled", False),
    )
    if scored := score(trainer, model, request):
        return FromHead.of(scored, columns)
    outputs = model(**inputs)
    return FromLogits(outputs, outputs.logits[:, columns].div_(trainer.temperature), ids[:, -length:])


def _masks_padding(trainer: Any) -> bool:
    """Whether the loss is one that is known never to read the log-probs of padding."""
    own_loss = {type(trainer).compute_loss.__module__, type(trainer)._compute_loss.__module__} <= _MASKING_TRAINERS
    return own_loss and getattr(trainer, "loss_type", "grpo") in _MASKING_LOSSES


def score_pairs(
    trainer: Any,
    model: nn.Module,
    inputs: dict[str, Any],
    batch: dict[str, Any],
    *,
    statistics: bool = False,
    keep_logits: bool = False,
) -> FromHead | FromLogits:
    """Score the completions of a DPO batch, with the statistics that the policy's pass logs if asked."""
    ids = batch["input_ids"]
    wanted = ("entropy", "mean_logits", "is_top1", *["log_sum_sq_probs"] * trainer.use_weighting) if statistics else ()
    targets = next_tokens(ids.masked_fill(batch["completion_mask"] == 0, IGNORED))
    if keep_logits:
        declined(trainer, model, LOGITS_WANTED)
    elif scored := score(trainer, model, Request(inputs, targets, wanted)):
        return FromHead.of(scored, slice(None, -1))
    outputs = model(**inputs)
    return FromLogits(outputs, outputs.logits[:, :-1], ids[:, 1:])
