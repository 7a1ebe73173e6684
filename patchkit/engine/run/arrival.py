"""Give ZeRO-1 and ZeRO-2 their gradients in one order on every rank.

ZeRO fills its buckets as gradients arrive, and adds up the ranks' buckets without comparing their contents. But the
order of arrival differs between a model's own modules, a fused layer and an idle pass. So here a gradient waits until
all before it in a fixed order have gone, or until the backward pass ends.
"""

from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from patchkit.engine.model.deepspeed import unsupported_engine
from patchkit.engine.model.describe import without_adapter
from patchkit.engine.provenance.wrappers import engines_of, inside_wrapper
from patchkit.engine.swaps import Swap
from patchkit.patcher.report import JOURNAL

_TAKE, _FINISH = "reduce_independent_p_g_buckets_and_remove_grads", "independent_gradient_partition_epilogue"


def expected_order(model: Any) -> list[nn.Parameter]:
    """The head's and the decoder layers' matrices as backward reaches them, so that few wait. Then all the others."""
    layers = [each for each in model.get_decoder().modules() if isinstance(each, GradientCheckpointingLayer)]
    head, parameters = model.get_output_embeddings(), list(model.parameters())[::-1]
    early = [p for module in (*layers, *([] if head is None else [head])) for p in module.parameters() if p.ndim > 1]
    tables = {id(p) for each in model.modules() if isinstance(each, nn.Embedding) for p in each.parameters()}
    first = [p for p in reversed(early) if id(p) not in tables]  # a tied head's gradient is whole only at the end
    return list({id(p): p for p in (*first, *sorted(parameters, key=lambda p: p.ndim > 1))}.values())


class _Queue:
    def __init__(self, optimizer: Any, order: list[nn.Parameter]) -> None:
        self._take, self._finish = getattr(optimizer, _TAKE), getattr(optimizer, _FINISH)
        held = {id(p): p for group in optimizer.bit16_groups for p in group}
        self._order = list(({id(p): p for p in order if id(p) in held} | held).values())
        self._arrived: dict[int, tuple[Any, ...]] = {}
        self._next = 0

    def take(self, parameter: nn.Parameter, group: int) -> None:
        if id(parameter) in self._arrived or not getattr(parameter, "ds_grad_is_ready", True):
            self._take(parameter, group)  # ZeRO has its own answers to a second gradient, and to a part of one
        else:
            self._arrived[id(parameter)] = parameter, group
            self._release(has_ended=False)

    def finish(self) -> None:
        self._release(has_ended=True)
        self._next = 0
        self._arrived.clear()
        self._finish()

    def _release(self, has_ended: bool) -> None:
        while self._next < len(self._order):
            if arrived := self._arrived.get(id(parameter := self._order[self._next])):
                self._take(*arrived)
            elif parameter.requires_grad and not has_ended:
                return
            self._next += 1


def fix_arrival(module: nn.Module) -> None:
    """Every rank must call this before a backward pass, whether or not it declines. It lasts for the engine's life."""
    for engine in engines_of(root := inside_wrapper(module)):
        optimizer, model = engine.optimizer, without_adapter(root)
        if engine.zero_optimization_stage() not in (1, 2) or not isinstance(model, PreTrainedModel):
            continue
        is_eager = getattr(optimizer, "partition_gradients", False) or getattr(optimizer, "overlap_comm", False)
        if is_eager and _TAKE not in vars(optimizer) and not unsupported_engine(root):
            queue = _Queue(optimizer, expected_order(model))
            vars(optimizer).update({_TAKE: queue.take, _FINISH: queue.finish})
            JOURNAL.swaps.add((Swap.ARRIVAL, f"{type(optimizer).__name__}.{_TAKE}"))
