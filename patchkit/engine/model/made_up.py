"""Made-up weights in the place of a twin's shards, since a probe must not wait for other ranks."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from patchkit.engine.model.fsdp import compute_device, is_shard, is_sharded
from patchkit.engine.model.zero import whole_shape
from patchkit.engine.provenance.description import parameters_in


def make_up_weights(root: Any, twins: list[nn.Module]) -> None:
    """They are all trained, so that one which a probe must not depend on shows in the graph."""
    by_fsdp = is_sharded(root)

    def is_absent(weight: Any) -> bool:
        return is_shard(weight) if by_fsdp else hasattr(weight, "ds_status") and weight.ds_status.name != "AVAILABLE"

    largest = max((whole_shape(each).numel() for each in parameters_in(twins) if is_absent(each)), default=0)

    @functools.cache
    def pool(dtype: torch.dtype, device: torch.device) -> Tensor:
        generator = torch.Generator(device).manual_seed(0)
        return torch.empty(largest, dtype=dtype, device=device).normal_(std=0.02, generator=generator)

    def made_up(name: str, weight: Any) -> nn.Parameter:
        dtype = (by_fsdp and root._get_fsdp_state()._mp_policy.param_dtype) or weight.dtype
        shape = whole_shape(weight)
        values = pool(dtype, compute_device(root, weight))[: shape.numel()].view(shape)
        return nn.Parameter(values + 1 if values.ndim == 1 and name == "weight" else values)  # a norm's is near 1

    for twin in twins:
        twin._parameters.update({name: made_up(name, p) for name, p in twin._parameters.items() if is_absent(p)})
