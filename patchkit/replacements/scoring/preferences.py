"""The seam, for the preference trainers that build full logits: KTO in older releases, Online DPO, ORPO and CPO."""

import functools
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from patchkit.kernels.losses.projection import Projection
from patchkit.replacements.planning.losses import is_trls_own
from patchkit.replacements.planning.plan import IGNORED, Pass, next_tokens
from patchkit.replacements.rules import CPO, ONLINE_DPO, ORPO
from patchkit.replacements.scoring.eligibility import LOGITS_WANTED, Decline
from patchkit.replacements.scoring.seam import Request, declined, project, run_with_head
from patchkit.replacements.scoring.stand_in import StandIn, with_scored_logits

# Set while ORPO's or CPO's own loss calls `concatenated_forward`. Any other caller gets real logits back.
_FOR_THE_LOSS: ContextVar[bool] = ContextVar("for_the_loss", default=False)


def score_unpaired(
    trainer: Any,
    model: nn.Module,
    inputs: dict[str, Any],
    completion_mask: Tensor,
    keep_logits: bool = False,
    *,
    statistics: bool = False,
) -> Any:
    """KTO's forward, with the statistics that the policy's pass logs if asked."""
    if keep_logits:
        declined(trainer, model, LOGITS_WANTED)
        return model(**inputs)
    targets = next_tokens(inputs["input_ids"].masked_fill(completion_mask == 0, IGNORED))
    return with_scored_logits(trainer, model, Request(inputs, targets, ("entropy", "mean_logits") * statistics))


def score_unpaired_columns(trainer: Any, model: nn.Module, batch: dict[str, Any], prefix: str) -> Any:
    """The same, on the batch's columns that have this prefix."""
    inputs = {name: batch[prefix + name] for name in ("input_ids", "attention_mask")}
    return score_unpaired(trainer, model, inputs, batch[f"{prefix}completion_mask"])


def score_online(trainer: Any, model: nn.Module, ids: Tensor, others: dict[str, Any], length: int) -> Any:
    """Online DPO's forward, for the last `length` tokens of each row. Its own loss masks the padding among them."""
    inputs, width = {"input_ids": ids, **others}, ids.shape[1]
    if length == width:  # stock then scores each token under its own position's logits
        declined(trainer, model, Decline("truncation has left no prompt", by_request=True))
        return model(**inputs)
    masks_padding = all(is_trls_own(trainer, method, ONLINE_DPO) for method in ("training_step", "_forward"))
    labels = ids.masked_fill(inputs["attention_mask"] == 0, IGNORED) if masks_padding else ids.clone()
    labels[:, : width - length] = IGNORED
    return with_scored_logits(trainer, model, Request(inputs, next_tokens(labels)))


def forward_for_loss(trainer: Any, model: nn.Module, batch: dict[str, Any]) -> Any:
    """ORPO's or CPO's `concatenated_forward`, for a caller that takes only the mean of the logits."""
    for method in "concatenated_forward", "get_batch_logps":
        if not is_trls_own(trainer, method, ORPO, CPO):
            declined(trainer, model, Decline(f"{method} is overridden, and may read the logits"))
            return trainer.concatenated_forward(model, batch)
    token = _FOR_THE_LOSS.set(True)
    try:
        return trainer.concatenated_forward(model, batch)
    finally:
        _FOR_THE_LOSS.reset(token)


def score_concatenated(
    trainer: Any, model: nn.Module, batch: dict[str, Tensor], others: dict[str, Any], *, whole_rows: int = 0
) -> Any:
    """ORPO's or CPO's forward. The first `whole_rows` are scored on their prompts too."""
    ids, mask = batch["concatenated_input_ids"], batch["concatenated_attention_mask"]
    inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False, **others}
    labels = _labels(trainer, ids, mask, batch["concatenated_labels"], whole_rows)
    if isinstance(labels, Decline):
        declined(trainer, model, labels)
        return model(**inputs)

    # The logged mean logit covers every real token, so each needs its state, though not always a projection.
    targets = next_tokens(labels)
    counted = (mask != 0) | (targets != IGNORED)
    scored = (targets[counted] != IGNORED).nonzero().squeeze(1)
    request = Request(inputs, torch.where(counted & (targets == IGNORED), 0, targets))
    outputs = run_with_head(trainer, model, request, functools.partial(_score_and_average, request, scored))
    if outputs is None:
        return model(**inputs)
    vocabulary, logprobs, means = outputs["logits"]
    zeros = means.new_zeros(counted.shape)
    fields = {"logprobs": zeros.masked_scatter(targets != IGNORED, logprobs), "counted": counted}
    outputs["logits"] = StandIn(vocabulary, fields | {"mean_logits": zeros.masked_scatter(counted, means)})
    return outputs


def _labels(trainer: Any, ids: Tensor, mask: Tensor, labels: Tensor, whole_rows: int) -> Tensor | Decline:
    """One label a position, for the preference term and the NLL term both."""
    if not _FOR_THE_LOSS.get():
        return LOGITS_WANTED
    if trainer.is_encoder_decoder:
        return Decline("the model is an encoder-decoder")
    if labels.shape != ids.shape:
        return Decline("the batch does not have one label for each of its input_ids", by_request=True)
    whole = (mask == 1) & (torch.arange(len(ids), device=ids.device) < whole_rows)[:, None]
    if (whole & (labels != IGNORED) & (labels != ids)).any():
        return Decline("the labels differ from the input_ids, which the NLL term scores")
    return torch.where(whole, ids, labels)


def _score_and_average(request: Request, scored: Tensor, states: Projection, step: Pass) -> tuple[int, Tensor, Tensor]:
    """The vocabulary's size, the log-probs of the `scored` states, and the mean logit of every state."""
    logprobs = project(
        states._replace(hidden=states.hidden.index_select(0, scored)), step.targets[scored], request
    ).logprobs
    with torch.no_grad():
        if states.softcap is None:  # the mean of a linear map's outputs is linear too
            means = (states.hidden * states.weight.mean(0, dtype=torch.float32)).sum(1)
            means = (means if states.bias is None else means + states.bias.float().mean()) * states.logit_scale
        else:
            averaged = project(states, step.targets, Request(request.inputs, request.targets, ("mean_logits",)))
            assert averaged.mean_logits is not None
            means = averaged.mean_logits
    return len(states.weight), logprobs, means
