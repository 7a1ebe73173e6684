"""The seam, for transformers' own Trainer, whose model takes the labels and returns the loss."""

import dis
import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.loss import loss_utils

from patchkit.engine.origins import Foreign, is_foreign, label
from patchkit.engine.reach import foreign_behind
from patchkit.engine.scope import costs_everything
from patchkit.replacements.models.eligibility import Parts, find_parts, without_adapter
from patchkit.replacements.models.probing import ordinary_ids, ramp_logits, twin_of
from patchkit.replacements.models.stubs import stubs_for
from patchkit.replacements.outcomes import LOGITS_WANTED, Decline, record, records_of
from patchkit.replacements.planning.losses import MODEL_COLUMNS
from patchkit.replacements.planning.passes import IGNORED, PER_TOKEN
from patchkit.replacements.provenance import is_trls_own, loss_overrides
from patchkit.replacements.rules import DISTILLATION, GKD, SFT
from patchkit.replacements.scoring.seam import Request, declined, score
from patchkit.replacements.scoring.stock_head import LOSS_ARGUMENTS, split_labels

_FOR_THE_BACKBONE = """
    use_cache return_dict output_attentions output_hidden_states output_router_logits cu_seq_lens_q cu_seq_lens_k
    max_length_q max_length_k seq_idx pixel_values_videos video_grid_thw second_per_grid_ts input_features
    input_features_mask feature_attention_mask
"""
_KNOWN_INPUTS = {*PER_TOKEN, *LOSS_ARGUMENTS, *MODEL_COLUMNS, *_FOR_THE_BACKBONE.split()}


@dataclass(frozen=True)
class ModelLoss:
    """The model's loss is transformers' cross-entropy, plus perhaps a multiple of its `aux_loss`."""

    arguments: frozenset[str]  # those of the forward's that reach the cross-entropy
    aux_weight: float

    def request(self, trainer: Any, inputs: dict[str, Any], statistics: tuple[str, ...] = ()) -> Request:
        given = {name: value for name, value in inputs.items() if name != "shift_labels" or name in self.arguments}
        own, targets = split_labels(given, trainer.model.config.get_text_config())
        passed_on = {name: value for name, value in inputs.items() if name in LOSS_ARGUMENTS}
        return Request(own, targets, statistics, mean_loss=True, passed_on=passed_on)

    def value(self, inputs: dict[str, Any], request: Request, logprobs: Tensor, outputs: Any) -> Tensor:
        items = inputs.get("num_items_in_batch") if "num_items_in_batch" in self.arguments else None
        count = (request.targets != IGNORED).sum() if items is None else items
        loss = -logprobs.sum() / torch.as_tensor(count).to(logprobs.device)
        return loss if (aux_loss := outputs.get("aux_loss")) is None else loss + self.aux_weight * aux_loss


def reported_step(trainer: Any, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`training_step`. If an override took it past all of patchkit's rewrites, the report says so."""
    before = records_of("head", trainer)
    loss = trainer.training_step(model, *args, **kwargs)
    is_unseen = records_of("head", trainer) == before and _is_language_model(trainer.model)
    if is_unseen and (names := ", ".join(label(override) for _, override in loss_overrides(trainer))):
        record("head", trainer, "training", Decline(f"{names} calls the model for its logits", expected=True))
    return loss


def evaluation_loss(trainer: Any, loss_only: bool, model: nn.Module, inputs: dict[str, Any], **options: Any) -> Any:
    """`compute_loss` with its outputs, which are left empty if they would only be thrown away."""
    if loss_only and is_trls_own(trainer, "compute_loss", SFT, *GKD, *DISTILLATION):
        return trainer.compute_loss(model, inputs, **options), {}
    return trainer.compute_loss(model, inputs, return_outputs=True, **options)


def model_loss(trainer: Any, model: nn.Module, inputs: dict[str, Any], return_outputs: bool) -> Any:
    """`model(**inputs)`, or just its loss if nothing else will be read."""
    if not isinstance(model, nn.Module) or not _is_language_model(trainer.model):
        return model(**inputs)
    found = LOGITS_WANTED if return_outputs else recognise_loss(trainer, model, inputs)
    if isinstance(found, Decline):
        declined(trainer, model, found)
        return model(**inputs)
    request = found.request(trainer, inputs)
    if (scored := score(trainer, model, request)) is None:
        return model(**inputs)
    return {"loss": found.value(inputs, request, scored.tokens.logprobs, scored.outputs)}


def _is_language_model(model: nn.Module) -> bool:
    """Other models have no head to fuse, which is no news."""
    inner = without_adapter(model)
    return (
        isinstance(inner, PreTrainedModel)
        and isinstance(inner, GenerationMixin)
        and not inner.config.is_encoder_decoder
    )


def loss_on_logits(trainer: Any) -> Decline | None:
    if trainer.compute_loss_func is None and trainer.label_smoother is None:
        return None
    return Decline("label smoothing or compute_loss_func asks for the logits", expected=True)


def recognise_loss(trainer: Any, model: nn.Module, inputs: dict[str, Any]) -> ModelLoss | Decline:
    ids, labels = inputs.get("input_ids"), inputs.get("labels")
    if decline := loss_on_logits(trainer):
        return decline
    if not (isinstance(ids, Tensor) and isinstance(labels, Tensor) and ids.ndim == 2 and ids.shape == labels.shape):
        return Decline("the batch does not have one label for each of its input_ids", expected=True)
    if others := sorted(name for name, value in inputs.items() if value is not None and name not in _KNOWN_INPUTS):
        return Decline(f"the batch has {', '.join(others)}, which may enter the model's loss", expected=True)
    if inputs.get("return_dict") is False or not getattr(trainer.model.config, "return_dict", True):
        return Decline("the model returns a tuple", expected=True)
    if isinstance(parts := find_parts(model), Decline):
        return parts
    inner = parts.language_model
    if decline := _other_loss_function(inner):
        return decline
    if parts.scope.has_vouched_forward:
        return Decline(f"{type(inner).__name__}'s forward is not transformers' own, and may add to its loss")
    if "training" in inspect.unwrap(type(inner).forward).__code__.co_names:
        return Decline(f"{type(inner).__name__}'s loss may differ in training")
    return parts.description.once(_loss_of, lambda: _loss_of(parts), sees_hooks=parts.has_foreign_code)


def _other_loss_function(model: PreTrainedModel) -> Decline | None:
    """Unless the model would call transformers' cross-entropy, as transformers wrote it."""
    if replaced := foreign_behind(loss_utils, ("ForCausalLMLoss",)):
        return Decline(costs_everything([replaced]))
    if (function := model.loss_function) is loss_utils.ForCausalLMLoss:
        return None
    if hasattr(model, "_loss_function") or not is_foreign(function):
        return Decline(f"the model has a loss function of its own, {label(function)}", expected=True)
    return Decline(costs_everything([Foreign(f"the loss function {label(function)}", vouchable=False)]))


def _ignores(module: nn.Module, argument: object) -> bool:
    """Whether its forward has a parameter of that name and never mentions it, as with Gemma 3's labels."""
    code = inspect.unwrap(type(module).forward).__code__
    operands = [instruction.argval for instruction in dis.get_instructions(code)]
    mentioned = any(argument in (operand if isinstance(operand, tuple) else (operand,)) for operand in operands)
    return argument in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] and not mentioned


@torch.inference_mode(False)  # where tensors keep no version
def _loss_of(parts: Parts) -> ModelLoss | Decline:
    """Watch the forward hand three tokens' logits and labels to a stand-in for its loss function."""
    model, name, device = parts.language_model, type(parts.language_model).__name__, parts.device
    ids = ordinary_ids(parts, 1, 3)
    given = {"labels": ids.clone(), "shift_labels": ids.clone(), "num_items_in_batch": torch.tensor(7, device=device)}
    routed = {"output_router_logits": True} if hasattr(model.config.get_text_config(), "output_router_logits") else {}
    calls: list[dict[str, Any]] = []
    readers: list[nn.Module] = []  # of the labels

    def loss_function(*args: Any, **kwargs: Any) -> Tensor:
        calls.append(dict(zip(("logits", "labels", "vocab_size"), args, strict=False)) | kwargs)
        return torch.ones((), device=device)

    def on_child(child: nn.Module, _twin: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        handed = (key for key, value in (*enumerate(args), *kwargs.items()) if value is given["labels"])
        readers.extend(child for key in handed if not _ignores(child, key))

    try:
        with twin_of(parts, stubs_for(parts, ids.shape)) as (twin, twins), torch.no_grad():
            vars(twin.head)["forward"] = lambda _: ramp_logits(twin.head)
            twin.language_model.loss_function = loss_function
            for child in model.children():  # in transformers 4, a multimodal model is its own `base_model`
                twins[child].register_forward_pre_hook(functools.partial(on_child, child), with_kwargs=True)
            outputs = twin.root(input_ids=ids, use_cache=False, **given, **routed)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return Decline(f"{name}'s loss cannot be watched on text alone: {error}")

    if len(calls) != 1 or calls[0].get("labels") is not given["labels"] or "ignore_index" in calls[0]:
        return Decline(f"{name}'s forward computes its loss in a way of its own")
    if given["labels"]._version:
        return Decline(f"{name}'s forward edits its labels")
    if readers:
        return Decline(f"{name}'s backbone reads the labels")
    aux_loss, weight = outputs.get("aux_loss"), getattr(model, "router_aux_loss_coef", 0.0)
    expected = torch.ones((), device=device) + (0 if aux_loss is None else weight * aux_loss)
    same_logits = outputs.get("logits") is not None and torch.equal(calls[0]["logits"].float(), outputs.logits.float())
    if not same_logits or not torch.allclose(outputs.loss, expected, rtol=1e-6):
        return Decline(f"{name}'s loss is more than the cross-entropy of its logits")
    return ModelLoss(frozenset(key for key, value in given.items() if calls[0].get(key) is value), weight)
