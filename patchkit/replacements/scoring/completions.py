"""The engine, for trainers that build full logits and mask their log-probs: GRPO, RLOO, DPO, KTO and Online DPO."""

from typing import Any

from torch import Tensor, nn

from patchkit.engine.request import IGNORED, Request, next_tokens
from patchkit.replacements.groups.losses import reads_padding
from patchkit.replacements.overrides import is_trls_own
from patchkit.replacements.reasons import TrainerWhy
from patchkit.replacements.rules import ONLINE_DPO
from patchkit.replacements.scoring.calls import declined
from patchkit.replacements.scoring.lazy_logits import scored_outputs, with_scored_logits


def score_completions(trainer: Any, model: nn.Module, inputs: dict[str, Any], length: int, entropy: bool) -> Any:
    """`model(**inputs)`, for the last `length` tokens of each row, at the trainer's temperature."""
    ids = inputs["input_ids"]
    labels = ids.clone() if reads_padding(trainer) else ids.masked_fill(inputs["attention_mask"] == 0, IGNORED)
    labels[:, :-length] = IGNORED
    request = Request(
        inputs,
        next_tokens(labels),
        ("entropy",) if entropy else (),
        temperature=trainer.temperature,
        entropy_in_loss=getattr(trainer, "_entropy_bonus_enabled", False),
    )
    return with_scored_logits(trainer, model, request)


def _completions(
    trainer: Any, model: nn.Module, request: Request, keep_logits: bool, everywhere: str | None = None
) -> Any:
    if keep_logits:
        declined(trainer, model, TrainerWhy.LOGITS_WANTED())
        return model(**request.inputs)
    return with_scored_logits(trainer, model, request, everywhere)


def _targets(ids: Tensor, completion_mask: Tensor) -> Tensor:
    return next_tokens(ids.masked_fill(completion_mask == 0, IGNORED))


def _weighting(trainer: Any) -> tuple[str, ...]:
    return ("log_sum_sq_probs",) if trainer.use_weighting else ()


def score_pairs(
    trainer: Any,
    model: nn.Module,
    inputs: dict[str, Any],
    ids: Tensor,
    completion_mask: Tensor,
    keep_logits: bool = False,
    *,
    statistics: bool = False,
) -> Any:
    """DPO's forward, with the statistics that the policy's pass logs if asked."""
    wanted = ("entropy", "mean_logits", "is_top1", *_weighting(trainer)) if statistics else ()
    return _completions(trainer, model, Request(inputs, _targets(ids, completion_mask), wanted), keep_logits)


def score_rolled(trainer: Any, model: nn.Module, ids: Tensor, others: dict[str, Any], completion_mask: Tensor) -> Any:
    """The forward of a DPO whose labels wrap round. It asks for hidden states, which the rule shows to be unread."""
    inputs = {"input_ids": ids} | {name: value for name, value in others.items() if name != "output_hidden_states"}
    targets = ids.masked_fill(completion_mask == 0, IGNORED).roll(-1, 1)
    outputs = scored_outputs(trainer, model, Request(inputs, targets, ("mean_logits", *_weighting(trainer))))
    return model(ids, **others) if outputs is None else outputs


def score_unpaired(
    trainer: Any,
    model: nn.Module,
    inputs: dict[str, Any],
    completion_mask: Tensor,
    keep_logits: bool = False,
    *,
    statistics: bool = False,
    every_token: bool = False,
) -> Any:
    """KTO's forward, with the statistics that the policy's pass logs if asked. The mean logit may cover the prompts."""
    request = Request(inputs, _targets(inputs["input_ids"], completion_mask), ("entropy", "mean_logits") * statistics)
    return _completions(trainer, model, request, keep_logits, "mean_logits" if every_token else None)


def score_unpaired_columns(trainer: Any, model: nn.Module, completion_mask: Tensor, ids: Tensor, **others: Any) -> Any:
    return score_unpaired(trainer, model, {"input_ids": ids, **others}, completion_mask)


def score_online(trainer: Any, model: nn.Module, length: int, ids: Tensor, /, **others: Any) -> Any:
    """Online DPO's forward, for the last `length` tokens of each row. Its own loss masks the padding among them."""
    inputs, width = {"input_ids": ids, **others}, ids.shape[1]
    if length == width:  # stock then scores each token under its own position's logits
        declined(trainer, model, TrainerWhy.NO_PROMPT())
        return model(**inputs)
    masks_padding = all(is_trls_own(trainer, method, *ONLINE_DPO) for method in ("training_step", "_forward"))
    labels = ids.masked_fill(inputs["attention_mask"] == 0, IGNORED) if masks_padding else ids.clone()
    labels[:, : width - length] = IGNORED
    return with_scored_logits(trainer, model, Request(inputs, next_tokens(labels)))
