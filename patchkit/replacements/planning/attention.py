"""Run a model on packed passes."""

import contextlib
import functools
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from patchkit.kernels.attention import packed_attention
from patchkit.patcher.errors import PatchkitError
from patchkit.replacements.planning.decoder import Decoder
from patchkit.replacements.planning.plan import Pass
from patchkit.replacements.planning.redirection import Mask


class PackedRun:
    """The attention of one batch's passes, which must run in order."""

    def __init__(self, decoder: Decoder) -> None:
        self.backend = ""  # the implementation that ran last
        self._decoder = decoder
        self._lent: deque[tuple[Tensor, Tensor]] = deque()  # keys and values, by layer, from one pass for the next
        self._current: Pass | None = None

    @contextlib.contextmanager
    def running(self, step: Pass, backbone: nn.Module, padded_mask: Tensor | None) -> Iterator[dict[str, Any]]:
        """Yields the inputs to call the model with."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._decoder.switches.redirected(functools.partial(self._attend, step)))
            stack.callback(setattr, self, "_current", None)
            self._current = step
            if step.origins is None:
                yield step.inputs
            else:
                stack.enter_context(_routing_as_padded(backbone, step))
                yield step.inputs | {"attention_mask": padded_mask}

    def _attend(
        self, step: Pass, mask: Mask, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> Tensor:
        assert step.layout is not None
        if unknown := mask.unknown_terms:
            raise PatchkitError(
                f"{type(module).__name__} now masks its attention with {', '.join(unknown)}, which it did not do when "
                "patchkit first saw it. Call patch_all(skip='packing')."
            )
        query, key, value = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
        if step.lent is not None and step is self._current:  # and so not when the layer is recomputed
            self._lent.append((key.detach()[step.lent], value.detach()[step.lent]))
        elif len(step.layout.columns) > step.tokens:
            key, value = map(torch.cat, zip((key, value), self._lent.popleft(), strict=True))
        mixed, self.backend = packed_attention(
            query,
            key,
            value,
            step.layout,
            scale=options.get("scaling"),
            window=mask.window,
            softcap=options.get("softcap") if self._decoder.applies_softcap else None,
            dropout=options.get("dropout", 0.0),
        )
        return mixed[None]


@contextlib.contextmanager
def _routing_as_padded(backbone: nn.Module, step: Pass) -> Iterator[None]:
    """Give a balancing loss the router logits of the padded batch, in which a shared token counts once for each row.

    The model's forward keeps the padded batch's mask for that loss, so the backbone gets its own here.
    """

    def before(_module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {"attention_mask": step.inputs["attention_mask"]}

    def after(_module: nn.Module, _args: Any, outputs: Any) -> None:
        if routing := outputs.get("router_logits"):
            outputs["router_logits"] = tuple(logits.flatten(0, -2)[step.origins] for logits in routing)

    with backbone.register_forward_pre_hook(before, with_kwargs=True), backbone.register_forward_hook(after):
        yield
