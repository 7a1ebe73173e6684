"""What a probe runs in place of a backbone that holds foreign code, to learn what happens after it."""

from typing import Any

import torch
from torch import Tensor, nn

from patchkit.engine.model.describe import LanguageModel


class _Outputs(dict[str, Any]):
    """A backbone's outputs, in which any field that it lacks is None."""

    __getattr__ = dict.get

    def __getitem__(self, key: Any) -> Any:
        return self.get(key) if isinstance(key, str) else tuple(self.values())[key]


class Stub(nn.Module):
    """It has the backbone's settings, but of its modules only a stub for the decoder, which OPT calls directly."""

    def __init__(self, body: nn.Module, model: LanguageModel, shape: tuple[int, ...]) -> None:
        super().__init__()
        vars(self).update(_body=body, _model=model, _shape=shape)
        self.given: list[Tensor] | None = None  # the tensors of its last call
        for name, child in body.named_children():
            if child is model.scope.decoder:
                self.add_module(name, Stub(child, model, shape))

    def __getattr__(self, name: str) -> Any:
        own = {name: value for name, value in vars(vars(self)["_body"]).items() if not callable(value)}
        return own[name] if name in own and name not in self._modules else super().__getattr__(name)

    def forward(self, *args: Any, **kwargs: Any) -> _Outputs:
        self.given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        model = self._model

        def made_up(*shape: int) -> Tensor:
            values = torch.arange(torch.Size(shape).numel(), device=model.device) % 7 + 1
            return values.view(shape).to(model.head.weight.dtype)

        outputs = _Outputs(last_hidden_state=made_up(*self._shape, model.head.in_features))
        if kwargs.get("output_router_logits") and (experts := getattr(model.inner, "num_experts", 0)):
            outputs["router_logits"] = (made_up(torch.Size(self._shape).numel(), experts),)
        return outputs


def stubs_for(model: LanguageModel, shape: tuple[int, ...]) -> dict[nn.Module, Stub]:
    """For a batch of that shape. None are needed where the twin can leave the foreign code out, as it does hooks."""
    return {body: Stub(body, model, shape) for body in model.scope.bodies} if model.has_foreign_code else {}
