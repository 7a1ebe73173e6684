"""Models that FSDP2 has sharded. Their weights are whole only inside a forward, and every forward is a collective."""

import sys
from typing import Any

import torch
from accelerate.state import AcceleratorState, is_initialized
from torch import nn

from patchkit.engine.provenance.description import Description
from patchkit.engine.reasons import Reason, Why
from patchkit.engine.walk import walk


def is_sharded(module: object) -> bool:
    """Whether FSDP2 gathers weights when this very module is called."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def is_shard(tensor: object) -> bool:
    tensors = sys.modules.get("torch.distributed.tensor")
    return tensors is not None and isinstance(tensor, tensors.DTensor)


def trains_a_lone_head(root: Any) -> bool:
    """Whether FSDP2 gathers a trained weight only when the head, or a part of it, is called."""
    if not is_sharded(root) or (head := root.get_output_embeddings()) is None:
        return False
    modules: list[Any] = walk(head)
    units = (each for each in modules if is_sharded(each) and {*each._get_fsdp_state()._modules} <= {*modules})
    return any(each.requires_grad for unit in units for each in unit.parameters())


def compute_device(root: Any, otherwise: Any) -> torch.device:
    """Where the model runs, which is `otherwise`'s device unless FSDP may keep the shards on the CPU."""
    return root._get_fsdp_state()._device if is_sharded(root) else otherwise.device


def unsupported_parallelism(root: nn.Module, model: Any) -> Reason | None:
    """Only data parallelism is understood, by DDP or by FSDP2 around the whole model."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    config = getattr(AcceleratorState(), "parallelism_config", None) if is_initialized() else None
    if getattr(config, "non_data_parallel_size", 1) > 1 or (getattr(model, "tp_size", None) or 1) > 1:
        return Why.MODEL_PARALLEL()
    if getattr(model, "is_distributed_loading_by_transformers", False):
        return Why.SHARDED_AT_LOAD()
    is_unknown = getattr(model, "is_quantized", False) and not getattr(model, "is_loaded_in_4bit", False)
    return Why.QUANTISED_SHARDS() if is_unknown and is_sharded(root) else None


def is_partly_sharded(description: Description) -> bool:
    """As of the last `refresh`. FSDP changes a module's class, which a survey notices."""
    return not is_sharded(description.root) and description.once(
        is_partly_sharded, lambda: any(map(is_sharded, description.modules))
    )
