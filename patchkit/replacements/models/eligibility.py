"""Whether the fused head can stand in for a live model's own. Each predicate gives the reason if it cannot."""

import functools
import sys
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from packaging.version import Version
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from patchkit.engine import hooks
from patchkit.engine.description import Description, description_of
from patchkit.engine.origins import Foreign, label
from patchkit.engine.reach import foreign_behind
from patchkit.engine.scope import Scope, costs_everything, costs_the_plan, scope_of
from patchkit.kernels.backend import FLOAT_DTYPES
from patchkit.replacements.models.sharding import compute_device, is_shard, is_sharded, unsupported_parallelism
from patchkit.replacements.outcomes import Decline
from patchkit.replacements.provenance import reads_captures

OLDEST_PEFT = "0.16"


@dataclass(frozen=True)
class Body:
    """As much of a model as the planner needs. A reward model has no more."""

    root: nn.Module  # the outermost module inside DDP: the PEFT model if there is one
    language_model: PreTrainedModel
    device: torch.device
    description: Description
    scope: Scope
    watched: Decline | None  # why its backbone must get the very rows that stock would give it

    @property
    def vocabulary(self) -> int:
        return self.language_model.config.get_text_config().vocab_size

    @property
    def has_foreign_code(self) -> bool:
        return bool(self.scope.inside or self.scope.vouched)


@dataclass(frozen=True)
class Parts(Body):
    head: nn.Linear

    @property
    def vocabulary(self) -> int:
        return self.head.out_features


B = TypeVar("B", bound=Body)


def find_parts(model: nn.Module) -> Parts | Decline:
    if isinstance(body := find_body(model), Decline):
        return body
    head = body.language_model.get_output_embeddings()
    if reason := unsupported_head(head, gathered=is_sharded(body.root)):
        return Decline(reason)
    return Parts(**vars(replace(body, device=compute_device(body.root, head.weight))), head=head)


def find_body(model: nn.Module) -> Body | Decline:
    """Look inside the wrappers that are known to be safe, and bring the model's description up to date."""
    root = model.module if type(model) is DistributedDataParallel else model
    is_peft = any(cls.__module__ == "peft.peft_model" for cls in type(root).__mro__)
    inner: PreTrainedModel = root
    if is_peft and inner.active_peft_config.is_prompt_learning:
        return Decline("prompt-learning adapters add virtual tokens")
    if is_peft:
        inner = inner.get_base_model()
    if not isinstance(inner, PreTrainedModel):
        return Decline(f"the model is wrapped in {type(inner).__name__}, which patchkit does not support")
    if reason := unsupported_model(root, inner):
        return Decline(reason)
    if watcher := hooks.global_watcher() or hooks.saved_tensor_watcher() or _around_ddp(model, root):
        return Decline(costs_everything([watcher]))
    (description := description_of(root)).refresh()
    scope = scope_of(description, inner, inner.get_output_embeddings())
    if scope.around:
        return Decline(costs_everything(scope.around))
    watched = Decline(costs_the_plan(scope.inside)) if scope.inside else None
    return Body(root, inner, compute_device(root, inner), description, scope, watched)


def under(trainer: Any, body: B) -> B:
    """With the trainer's own code among what may watch it."""
    if body.watched is None and (reader := reads_captures(trainer, body.scope.vouched)):
        return replace(body, watched=Decline(costs_the_plan([reader])))
    return body


def _around_ddp(model: nn.Module, root: nn.Module) -> Foreign | None:
    if model is root:
        return None
    found = next(iter(hooks.foreign_hooks(model)), None) or foreign_behind(type(model), ("forward",))
    return found and Foreign(f"{found.name} on DDP", vouchable=False)


@functools.cache
def is_too_old(peft_version: str) -> bool:
    return Version(peft_version).release < Version(OLDEST_PEFT).release


def unsupported_model(root: nn.Module, model: PreTrainedModel) -> str | None:
    if reason := unsupported_parallelism(root, model):
        return reason
    if len(set(map(str, (getattr(model, "hf_device_map", None) or {}).values()))) > 1:
        return "the model is split across devices"
    if any(module._compiled_call_impl is not None for module in (root, model)):
        return "the model is compiled"
    if hasattr(model, "peft_config") and is_too_old(version := sys.modules["peft"].__version__):
        return f"PEFT {version} is installed, and patchkit needs {OLDEST_PEFT} or later"
    if model.config.is_encoder_decoder:
        return "the model is an encoder-decoder"
    return None


def unsupported_head(head: nn.Module | None, gathered: bool) -> str | None:
    """If its weight is `gathered`, then it is whole by the time that the head is called."""
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        return f"the head is a {type(head).__module__}.{type(head).__name__}, not a plain nn.Linear"
    is_whole = type(head.weight) is nn.Parameter or (gathered and is_shard(head.weight))
    if not is_whole or hasattr(head.weight, "ds_id"):
        return "the head's weight is sharded, quantised or computed"
    if head.weight.dtype not in FLOAT_DTYPES:
        return f"the head's weight is {head.weight.dtype}"
    for _, hook in hooks.hooks_on(head):
        if not hooks.is_fsdps(hook):
            return f"the head has hooks, such as {label(hook)}"
    if "forward" in vars(head) and not upcasts_its_input(head):
        return "the head's forward has been replaced"
    return None


def upcasts_its_input(head: nn.Module) -> bool:
    """Whether the head has the forward that GRPO's `cast_lm_head_to_fp32` installs."""
    forward = head.forward
    return getattr(forward, "__name__", "") == "cast_forward_to_fp32" and forward.__module__.startswith("trl.")


def without_adapter(model: Any) -> nn.Module:
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model
