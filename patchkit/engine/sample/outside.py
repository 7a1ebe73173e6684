"""Watch what a model's forward does outside its decoder layers, once, on a twin."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from patchkit.engine.attention import Switches
from patchkit.engine.model.describe import Model
from patchkit.engine.model.head_parts import token_layers
from patchkit.engine.model.probe import WAITING, ordinary_ids, twin_of
from patchkit.engine.model.rows import adapter_switches

_COPIES = torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default


class Outside(NamedTuple):
    waits: bool  # for the device, or copies from the host, as a CUDA graph may not
    is_chain: bool  # each layer but the last gives its output to the next, and to nothing else


class _Watcher(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self.waits = device, False
        self.inputs: list[Tensor] = []
        self.outputs: list[Tensor] = []
        self.used: list[Tensor] = []

    def layer(self, /, *args: Any, **kwargs: Any) -> Tensor:
        self.inputs.append(x := args[0] if args else kwargs["hidden_states"])
        self.outputs.append(torch.ones(x.shape, dtype=x.dtype, device=x.device))
        return self.outputs[-1]

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        given, made = ([x for x in tree_leaves(each) if isinstance(x, Tensor)] for each in ((args, kwargs), result))
        self.used += () if operation.is_view else given  # a use of the view counts
        devices = {each.device for each in given + made}
        if self._device in devices:
            is_upload = operation is torch.ops.aten.lift_fresh.default and self._device.type != "cpu"
            self.waits |= is_upload or (operation in _COPIES and len(devices) > 1) or bool(WAITING & {*operation.tags})
        return result


def without_routing(model: Model) -> dict[str, bool]:
    """For a forward whose config asks for a balancing loss. A fused step keeps no router logits."""
    is_asked = any(getattr(config, "output_router_logits", False) for config in (model.config, model.inner.config))
    return {"output_router_logits": False} if is_asked else {}


def outside_of(model: Model, layers: Sequence[nn.Module]) -> Outside:
    """Its `layers` must all return a bare tensor."""
    return model.description.once((outside_of, adapter_switches(model)), lambda: _outside_of(model, layers))


def _outside_of(model: Model, layers: Sequence[nn.Module]) -> Outside:
    ids, watcher = ordinary_ids(model, 1, 2), _Watcher(model.device)
    inputs = {"position_ids": torch.ones_like(ids), "attention_mask": torch.ones_like(ids, dtype=torch.bool)}
    with twin_of(model) as (twin, twins), Switches.of(twins[model.scope.decoder], None).redirected(print, print):  # type: ignore[arg-type]
        for layer in layers:
            vars(twins[layer])["forward"] = watcher.layer
        for layer in token_layers(list(twins.values())):  # the steps find it made
            vars(layer)["get_merged_weights"] = lambda _, weight=layer.base_layer.weight: weight
        with torch.inference_mode(False), torch.no_grad(), watcher:  # which hides the operations inside others
            twin.inner(input_ids=ids, use_cache=False, **inputs, **without_routing(model))
    passed, used = watcher.outputs[:-1], {id(x if x._base is None else x._base) for x in watcher.used}
    is_chain = all(map(Tensor.is_set_to, passed, watcher.inputs[1:])) and used.isdisjoint(map(id, passed))
    return Outside(watcher.waits, is_chain)
