"""Whether the fused head can stand in for a live model's own. Each predicate gives the reason if it cannot."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from patchkit.kernels.backend import FLOAT_DTYPES
from patchkit.replacements.models.sharding import (
    beside_fsdp,
    compute_device,
    is_shard,
    is_sharded,
    unsupported_parallelism,
)
from patchkit.replacements.outcomes import Decline


@dataclass(frozen=True)
class Body:
    """As much of a model as the planner needs. A reward model has no more."""

    root: nn.Module  # the outermost module inside DDP: the PEFT model if there is one
    language_model: PreTrainedModel

    @property
    def device(self) -> torch.device:
        return compute_device(self.root, self.language_model)

    @property
    def vocabulary(self) -> int:
        return self.language_model.config.get_text_config().vocab_size


@dataclass(frozen=True)
class Parts(Body):
    head: nn.Linear

    @property
    def device(self) -> torch.device:
        return compute_device(self.root, self.head.weight)

    @property
    def vocabulary(self) -> int:
        return self.head.out_features


def find_parts(model: nn.Module) -> Parts | Decline:
    if isinstance(body := find_body(model), Decline):
        return body
    head = body.language_model.get_output_embeddings()
    reason = unsupported_head(head, gathered=is_sharded(body.root))
    return Parts(body.root, body.language_model, head) if reason is None else Decline(reason)


def find_body(model: nn.Module) -> Body | Decline:
    """Look inside the wrappers that are known to be safe, and check what is there."""
    root = model.module if type(model) is DistributedDataParallel else model
    is_peft = any(cls.__module__ == "peft.peft_model" for cls in type(root).__mro__)
    inner: PreTrainedModel = root
    if is_peft and inner.active_peft_config.is_prompt_learning:
        return Decline("prompt-learning adapters add virtual tokens")
    if is_peft:
        inner = inner.get_base_model()
    if not isinstance(inner, PreTrainedModel):
        return Decline(f"the model is wrapped in {type(inner).__name__}, which patchkit does not support")
    reason = unsupported_model(root, inner)
    return Body(root, inner) if reason is None else Decline(reason)


def unsupported_model(root: nn.Module, model: PreTrainedModel) -> str | None:
    if reason := unsupported_parallelism(root, model):
        return reason
    if len(set(map(str, (getattr(model, "hf_device_map", None) or {}).values()))) > 1:
        return "the model is split across devices"
    if any(module._compiled_call_impl is not None for module in (root, model)):
        return "the model is compiled"
    wrappers = [] if root is model else [root, root.get_submodule("base_model")]
    if any(beside_fsdp(module._forward_hooks) for module in (*wrappers, model)):
        return "the model has forward hooks, which may read its logits"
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
    for hooks in head._forward_hooks, head._forward_pre_hooks, head._backward_hooks, head._backward_pre_hooks:
        for hook in beside_fsdp(hooks).values():
            return f"the head has hooks, from {getattr(hook, '__module__', None) or type(hook).__name__}"
    if "forward" in vars(head) and not upcasts_its_input(head):
        return "the head's forward has been replaced"
    return None


def upcasts_its_input(head: nn.Module) -> bool:
    """Whether the head has the forward that GRPO's `cast_lm_head_to_fp32` installs."""
    forward = head.forward
    return getattr(forward, "__name__", "") == "cast_forward_to_fp32" and forward.__module__.startswith("trl.")


def without_adapter(model: Any) -> nn.Module:
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model
