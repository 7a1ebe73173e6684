"""The seam, for transformers' own Trainer, whose model takes the labels and returns the loss."""

import contextlib
import dis
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from patchkit.replacements.models.eligibility import Parts, find_parts, without_adapter
from patchkit.replacements.models.probing import leaving_no_trace, once_per_model, ordinary_ids, ramp_logits
from patchkit.replacements.outcomes import LOGITS_WANTED, Decline
from patchkit.replacements.overriding import overridden
from patchkit.replacements.planning.losses import MODEL_COLUMNS
from patchkit.replacements.planning.passes import IGNORED, PER_TOKEN
from patchkit.replacements.provenance import is_foreign, is_trls_own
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
        return Request(*split_labels(given, trainer.model.config.get_text_config()), statistics, mean_loss=True)

    def value(self, inputs: dict[str, Any], request: Request, logprobs: Tensor, outputs: Any) -> Tensor:
        items = inputs.get("num_items_in_batch") if "num_items_in_batch" in self.arguments else None
        count = (request.targets != IGNORED).sum() if items is None else items
        loss = -logprobs.sum() / torch.as_tensor(count).to(logprobs.device)
        return loss if (aux_loss := outputs.get("aux_loss")) is None else loss + self.aux_weight * aux_loss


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
    default = LOSS_MAPPING.get(getattr(inner, "loss_type", None), LOSS_MAPPING["ForCausalLM"])
    if getattr(inner, "_loss_function", default) is not ForCausalLMLoss:
        return Decline("the model has a loss function of its own", expected=True)
    if any(map(is_foreign, (type(inner).forward, inner.forward))):
        return Decline(f"{type(inner).__name__}'s forward is not transformers' own, and may add to its loss")
    if "training" in inspect.unwrap(type(inner).forward).__code__.co_names:
        return Decline(f"{type(inner).__name__}'s loss may differ in training")
    return _loss_of(parts)


def _ignores(module: nn.Module, argument: object) -> bool:
    """Whether its forward has a parameter of that name and never mentions it, as with Gemma 3's labels."""
    code = inspect.unwrap(type(module).forward).__code__
    operands = [instruction.argval for instruction in dis.get_instructions(code)]
    mentioned = any(argument in (operand if isinstance(operand, tuple) else (operand,)) for operand in operands)
    return argument in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] and not mentioned


@once_per_model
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

    def on_child(child: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        handed = (key for key, value in (*enumerate(args), *kwargs.items()) if value is given["labels"])
        readers.extend(child for key in handed if not _ignores(child, key))

    try:
        with (
            leaving_no_trace(parts.root),
            torch.no_grad(),
            overridden(parts.head, "forward", lambda _: ramp_logits(parts.head)),
            overridden(model, "_loss_function", loss_function),
            contextlib.ExitStack() as hooks,
        ):
            for child in model.children():  # in transformers 4, a multimodal model is its own `base_model`
                hooks.enter_context(child.register_forward_pre_hook(on_child, with_kwargs=True))
            outputs = parts.root(input_ids=ids, use_cache=False, **given, **routed)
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
