"""Run a model on packed passes."""

import contextlib
import functools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from patchkit.engine.overrides import Function, around_call
from patchkit.kernels.attention import packed_attention
from patchkit.patcher.errors import PatchkitError
from patchkit.replacements.planning.decoder import Decoder
from patchkit.replacements.planning.passes import Pass
from patchkit.replacements.planning.redirection import Mask

if TYPE_CHECKING:
    from patchkit.kernels.layers.running import Runner
    from patchkit.replacements.layers.substitution import Lean, LeanLayers


class PackedRun:
    """The attention of one batch's passes, which must run in order, and the lean layers if there are any."""

    def __init__(self, decoder: Decoder, lean: "LeanLayers | None") -> None:
        self._decoder, self._lean = decoder, lean
        self._lent: deque[Sequence[Tensor]] = deque()  # keys and values, by layer, from one pass for the next
        self._current: Pass | None = None
        self.backend = ""  # one of the implementations that ran
        self.replayed = False  # whether any lean layer ran as a CUDA graph
        self._runners: dict[object, Runner] = {}

    @contextlib.contextmanager
    def running(self, step: Pass, backbone: nn.Module, padded_mask: Tensor | None) -> Iterator[dict[str, Any]]:
        """Yields the inputs to call the model with."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._decoder.switches.redirected(functools.partial(self._attend, step)))
            if self._lean is not None:
                stack.enter_context(self._lean.substituted(functools.partial(self._run_lean, step)))
            stack.callback(setattr, self, "_current", None)
            self._current = step
            if step.origins is None:
                yield step.inputs
            else:
                stack.enter_context(_routing_as_padded(backbone, step))
                yield step.inputs | {"attention_mask": padded_mask}
        while self._runners:
            _, runner = self._runners.popitem()
            runner.finish()
            self.backend, self.replayed = runner.attention.backend, self.replayed or runner.replays > 0

    def _settings(self, mask: Mask, options: dict[str, Any]) -> dict[str, Any]:
        if unknown := mask.unknown_terms:
            raise PatchkitError(
                f"the model now masks its attention with {', '.join(unknown)}, which it did not do when patchkit first "
                "saw it. Call patch_all(skip='packing')."
            )
        softcap = options.get("softcap") if self._decoder.applies_softcap else None
        return {"scale": options.get("scaling"), "window": mask.window, "softcap": softcap}

    def _borrowed(self, step: Pass) -> Sequence[Tensor]:
        return self._lent.popleft() if step.layout is not None and len(step.layout.columns) > step.tokens else ()

    def _exchange(self, step: Pass, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Keep what the next pass borrows, or add what this one does."""
        if step is self._current:  # and so not when a layer is recomputed
            if step.lent is not None:
                self._lent.append((key.detach()[step.lent], value.detach()[step.lent]))
            elif borrowed := self._borrowed(step):
                key, value = map(torch.cat, zip((key, value), borrowed, strict=True))
        return key, value

    def _attend(
        self, step: Pass, mask: Mask, _module: nn.Module, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> Tensor:
        assert step.layout is not None
        query, key, value = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
        settings = self._settings(mask, options) | {"dropout": options.get("dropout", 0.0)}
        mixed, self.backend = packed_attention(query, *self._exchange(step, key, value), step.layout, **settings)
        return mixed[None]

    def _run_lean(self, step: Pass, lean: "Lean", x: Tensor, mask: Mask, angles: Sequence[Tensor]) -> Tensor:
        settings = self._settings(mask, lean.options)
        kind = *settings.values(), lean.layer.shape.heads, lean.head_size, lean.layer.dtype
        if kind not in self._runners:
            from patchkit.kernels.attention.by_hand import Attention  # these need Triton
            from patchkit.kernels.layers.running import Runner

            assert step.layout is not None
            self._runners[kind] = Runner(Attention(step.layout, lent=step.lent, **settings))
        out, *lent = self._runners[kind](lean.layer, x, angles, self._borrowed(step), lean.recompute)
        if lent:
            self._lent.append(lent)
        return out


def _routing_as_padded(backbone: nn.Module, step: Pass) -> contextlib.AbstractContextManager[None]:
    """Give a balancing loss the router logits of the padded batch, in which a shared token counts once for each row.

    The model's forward keeps the padded batch's mask for that loss, so the backbone gets its own here.
    """

    def packed(call: Function, /, *args: Any, **kwargs: Any) -> Any:
        outputs = call(*args, **kwargs | {"attention_mask": step.inputs["attention_mask"]})
        if routing := outputs.get("router_logits"):
            outputs["router_logits"] = tuple(logits.flatten(0, -2)[step.origins] for logits in routing)
        return outputs

    return around_call(backbone, packed)
