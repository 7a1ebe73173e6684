"""The seam, for an SFT trainer whose model returns the loss: its own, or TRL's chunked one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from patchkit.replacements.models.eligibility import find_body
from patchkit.replacements.outcomes import LOGITS_WANTED, Decline
from patchkit.replacements.planning.passes import IGNORED
from patchkit.replacements.rules import SFT
from patchkit.replacements.scoring.model_loss import loss_on_logits, recognise_loss
from patchkit.replacements.scoring.seam import Request, declined, score
from patchkit.replacements.scoring.stand_in import scored_outputs
from patchkit.replacements.scoring.stock_head import balancing_loss, split_labels, stock_forward

_SETTINGS = {"logit_scale", "final_logit_softcapping", "text_config"}
_STATISTICS = ("entropy", "is_top1")


def scoring_model(
    trainer: Any, model: nn.Module, keep_logits: bool, *, every_token: bool = False
) -> Callable[..., Any]:
    """What `Trainer.compute_loss` should call: a stand-in for the model's forward, or else the model itself."""
    is_chunked = getattr(trainer.args, "loss_type", None) == "chunked_nll"
    if decline := _unsupported_loss(trainer) or (LOGITS_WANTED if keep_logits and not is_chunked else None):
        declined(trainer, model, decline)
        return model
    if not is_chunked:
        return functools.partial(_own_forward, trainer, model, "entropy" if every_token else None)
    stock = _adds_to_the_loss(model) or stock_forward(model, SFT, "_chunked_ce_forward", _SETTINGS)
    if isinstance(stock, Decline):
        declined(trainer, model, stock)
        return model
    return functools.partial(_chunked_forward, trainer, model, stock[1])


def _unsupported_loss(trainer: Any) -> Decline | None:
    if (kind := getattr(trainer.args, "loss_type", "nll")) not in ("nll", "chunked_nll"):
        return Decline(f"in this TRL, loss_type={kind!r} reads the logits")
    if decline := loss_on_logits(trainer):
        return decline
    if getattr(getattr(trainer.accelerator, "parallelism_config", None), "sp_enabled", False):
        return Decline("sequence parallelism reduces the model's own loss")
    return None


def _adds_to_the_loss(model: nn.Module) -> Decline | None:
    """A PEFT tuner with a forward of its own may, as AdaLoRA does."""
    body = find_body(model)
    if isinstance(body, Decline) or body.root is body.language_model:
        return None
    tuner: Any = type(body.root.base_model)
    is_plain = tuner.forward.__module__ == "peft.tuners.tuners_utils"
    return None if is_plain else Decline(f"PEFT's {tuner.__name__} may add to the model's loss")


def _own_forward(trainer: Any, model: nn.Module, everywhere: str | None, /, **inputs: Any) -> Any:
    found = recognise_loss(trainer, model, inputs)
    if not isinstance(found, Decline) and "shift_labels" in inputs.keys() - found.arguments:
        found = Decline("the model ignores shift_labels, which SFT's accuracy reads")
    if isinstance(found, Decline):
        declined(trainer, model, found)
        return model(**inputs)
    request = found.request(trainer, inputs, _STATISTICS)
    if (outputs := scored_outputs(trainer, model, request, everywhere)) is None:
        return model(**inputs)
    outputs["loss"] = found.value(inputs, request, outputs.logits.fields["logprobs"], outputs)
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
        aux_loss = balancing_loss(scored, config, inputs.get("attention_mask"))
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
