"""The engine, for an SFT trainer whose model returns the loss: its own, or TRL's chunked one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from patchkit.engine.model.describe import describe_backbone
from patchkit.engine.request import IGNORED, Request
from patchkit.replacements.reasons import Reason, TrainerWhy, Why
from patchkit.replacements.rules import SFT
from patchkit.replacements.scoring.calls import declined, score
from patchkit.replacements.scoring.lazy_logits import scored_outputs
from patchkit.replacements.scoring.model_loss import loss_value, recognise_loss, request_for
from patchkit.replacements.scoring.own_loss import loss_on_logits
from patchkit.replacements.scoring.stock_head import balancing_loss, split_labels, stock_forward

_SETTINGS = {"logit_scale", "final_logit_softcapping", "text_config"}
_STATISTICS = ("entropy", "is_top1")


def scoring_model(
    trainer: Any, model: nn.Module, keep_logits: bool, *, every_token: bool = False
) -> Callable[..., Any]:
    """What `Trainer.compute_loss` should call: a function of ours, or else the model itself."""
    is_chunked = getattr(trainer.args, "loss_type", None) == "chunked_nll"
    if reason := _unsupported_loss(trainer) or (TrainerWhy.LOGITS_WANTED() if keep_logits and not is_chunked else None):
        declined(trainer, model, reason, reads_head=is_chunked)
        return model
    if not is_chunked:
        return functools.partial(_own_forward, trainer, model, "entropy" if every_token else None)
    stock = _adds_to_the_loss(model) or stock_forward(model, SFT, "_chunked_ce_forward", _SETTINGS)
    if isinstance(stock, Reason):
        declined(trainer, model, stock, reads_head=True)
        return model
    return functools.partial(_chunked_forward, trainer, model, stock[1])


def _unsupported_loss(trainer: Any) -> Reason | None:
    if (kind := getattr(trainer.args, "loss_type", "nll")) not in ("nll", "chunked_nll"):
        return TrainerWhy.LOSS_TYPE_LOGITS(loss_type=kind)
    if reason := loss_on_logits(trainer):
        return reason
    if getattr(getattr(trainer.accelerator, "parallelism_config", None), "sp_enabled", False):
        return Why.MODEL_PARALLEL()
    return None


def _adds_to_the_loss(model: nn.Module) -> Reason | None:
    """A PEFT tuner with a forward of its own may, as AdaLoRA does."""
    body = describe_backbone(model)
    if isinstance(body, Reason) or body.root is body.inner:
        return None
    tuner: Any = type(body.root.base_model)
    is_plain = tuner.forward.__module__ == "peft.tuners.tuners_utils"
    return None if is_plain else TrainerWhy.TUNER_LOSS(tuner=tuner.__name__)


def _own_forward(trainer: Any, model: nn.Module, everywhere: str | None, /, **inputs: Any) -> Any:
    found = recognise_loss(trainer, model, inputs)
    if not isinstance(found, Reason) and "shift_labels" in inputs.keys() - found.arguments:
        found = TrainerWhy.SHIFT_LABELS()
    if isinstance(found, Reason):
        declined(trainer, model, found)
        return model(**inputs)
    request = request_for(found, trainer, inputs, _STATISTICS)
    if (outputs := scored_outputs(trainer, model, request, everywhere)) is None:
        return model(**inputs)
    outputs["loss"] = loss_value(found, inputs, request, outputs.logits.fields["logprobs"], outputs)
    return outputs


def _chunked_forward(trainer: Any, model: nn.Module, settings: dict[str, Any], /, **inputs: Any) -> Any:
    from trl.trainer.sft_trainer import _ChunkedCELMHeadOutput

    config = settings["text_config"]
    model_inputs, targets = split_labels(inputs, config)
    transform = (settings["logit_scale"], settings["final_logit_softcapping"])
    request = Request(model_inputs, targets, _STATISTICS, mean_loss=True, stock_transform=transform)
    if (scored := score(trainer, model, request)) is None:
        return model(**inputs)

    tokens, count = scored.tokens, (targets != IGNORED).sum()
    assert tokens.entropy is not None and tokens.is_top1 is not None
    items = inputs.get("num_items_in_batch")
    loss = -tokens.logprobs.sum() / torch.as_tensor(count if items is None else items).to(count.device).clamp(min=1)
    aux_loss = None
    if model_inputs.get("output_router_logits"):
        aux_loss = balancing_loss(scored, config)
        loss = loss + config.router_aux_loss_coef * aux_loss
    return _ChunkedCELMHeadOutput(
        loss=loss,
        hidden_states=scored.outputs.hidden_states,
        attentions=scored.outputs.attentions,
        num_correct_tokens=tokens.is_top1.sum().float(),
        entropy_sum=tokens.entropy.detach().sum(),
        num_valid_tokens=count,
        aux_loss=aux_loss,
    )
