"""Whether the engine can answer a request as stock would, on this model and on the caller's others."""

from dataclasses import replace

from torch import nn

from patchkit.engine.model.describe import LanguageModel, describe, read_by
from patchkit.engine.model.head_parts import shows_its_adapters
from patchkit.engine.model.logit_transform import LogitTransform, transform_of
from patchkit.engine.reasons import Reason, Why
from patchkit.engine.request import Caller, Request
from patchkit.engine.walk import having


def describe_for(module: nn.Module, request: Request, caller: Caller) -> tuple[LanguageModel, LogitTransform] | Reason:
    if isinstance(model := describe(module), Reason):
        return model
    model, inputs, shape = read_by(caller.reader, model), request.forward_inputs(), request.targets.shape
    is_bypassed = request.stock_transform or request.backbone is not None
    # Policy and reference take the same path or neither does, so that their rounding cancels in a ratio.
    for other in (describe(each) for each in caller.other_models if each is not module):
        if isinstance(other, Reason):
            return other
        if is_bypassed and not shows_its_adapters(other.head):
            return Why.HEAD_BYPASSED()
        if caller.compares and other.device == model.device:
            if isinstance(theirs := transform_of(other, inputs, shape), Reason):
                return theirs
            model = replace(model, watched=model.watched or read_by(caller.reader, other).watched)
    if isinstance(transform := transform_of(model, inputs, shape), Reason):
        return transform
    if is_bypassed and not transform.reads_backbone:
        return Why.FORWARD_BYPASSED()
    if is_bypassed and not shows_its_adapters(model.head):
        return Why.HEAD_BYPASSED()
    # Where the trainer's head and the model disagree, the same training means the trainer's.
    if request.stock_transform and not transform.equals(*request.stock_transform):
        return Why.TRANSFORM_CONFLICT(trainers=request.stock_transform, models=(transform.scale, transform.softcap))
    model = replace(model, is_head_read=bool(request.stock_transform))
    return Why.CACHE_LEAK() if _leaks_in_stock(model, request) else (model, transform)


def _leaks_in_stock(model: LanguageModel, request: Request) -> bool:
    """transformers keeps packed sequences apart only where it has no cache, and the engine switches that off."""
    inputs, config = request.inputs, model.config
    if model.watched or request.stock_transform:  # stock's own `use_cache` goes to the model, or is off too
        return False
    if inputs.get("position_ids") is None or inputs.get("attention_mask") is not None:
        return False
    asked = getattr(config, "use_cache", False) if inputs.get("use_cache") is None else inputs["use_cache"]
    if not asked or "flash" in config._attn_implementation:
        return False
    checkpointed = next(having(model.description.modules, "gradient_checkpointing"), None)
    if model.inner.training and checkpointed is not None:  # which switches the cache off
        return False
    return bool((inputs["position_ids"].diff() != 1).any())
