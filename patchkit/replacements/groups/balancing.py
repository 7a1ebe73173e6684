"""Regroup under a balancing loss that trains nothing, and keep the value that stock logs for it.

That value is a product of means over a micro-batch. So each row's sums are kept, and a regrouped micro-batch gives the
losses of those of stock's whose last rows it holds. Over an optimizer step, that adds up to stock's total.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from patchkit.engine import context
from patchkit.engine.model.balancing import Routing, is_usual, loss_from
from patchkit.engine.model.describe import Model, without_adapter
from patchkit.engine.model.routers import balances_as_usual, trains_routing
from patchkit.engine.provenance.description import description_of
from patchkit.engine.swaps import Swap
from patchkit.replacements.groups.census import Place, place_of
from patchkit.replacements.groups.trial import calls_score_policy
from patchkit.replacements.reasons import Reason, TrainerWhy

TERM = "the balancing loss, which router_aux_loss_coef=0 turns off,"


def is_on(trainer: Any) -> bool:
    return bool(getattr(trainer, "aux_loss_enabled", False))


def is_weighted(trainer: Any) -> bool:
    """Otherwise it is at most logged."""
    return is_on(trainer) and getattr(trainer, "router_aux_loss_coef", None) != 0


def trls_function() -> Any:
    """TRL's heads use Mixtral's for every model, whatever its own forward computes."""
    from transformers.models.mixtral import modeling_mixtral

    return modeling_mixtral.load_balancing_loss_func


def ties_rows(trainer: Any, model: Model, has_images: bool = False) -> Reason | None:
    """Unless the balancing loss lets rows move between micro-batches."""
    if not is_on(trainer):
        return None
    trains = is_weighted(trainer) and (has_images or trains_routing(model))
    is_free = not trains and calls_score_policy(trainer) and is_usual(trls_function()) and balances_as_usual(model)
    return None if is_free else TrainerWhy.COUPLED_ROWS(term=TERM)


def with_stocks_balance(trainer: Any, batch: dict[str, Any], scores: Callable[[], Any]) -> Any:
    """`scores()` gives the log-probs, the entropies and the balancing loss of this micro-batch."""
    if not is_on(trainer) or (place := place_of(trainer, batch)) is None:
        return scores()
    model: Any = without_adapter(description_of(trainer.model).root)
    routings: list[Routing] = []

    def backbone(call: context.Function, /, *args: Any, **kwargs: Any) -> Any:
        """For a call that the engine declines."""
        outputs = call(*args, **kwargs)
        mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1)
        routings.append(Routing(outputs["router_logits"], mask))
        return outputs

    with context.using(on_routing=routings.append), context.around_call(model.base_model, backbone, Swap.FORWARD):
        *others, own = scores()
    if not routings:  # the loss is being tried, with no model
        return *others, own
    return *others, _completed(place, routings[-1].row_sums(model.config.get_text_config().num_experts_per_tok))


def _completed(place: Place, sums: Tensor) -> Tensor:
    homes, kept = place.census.homes, place.census.routing_sums
    kept[place.number] = sums
    totals = sums.new_zeros(len(homes), *sums.shape[1:])
    for number, each in kept.items():  # any that are left from an earlier iteration belong to other micro-batches
        totals.index_add_(0, homes[number], each)
    numbers = torch.arange(len(homes), device=homes.device)
    holds = (homes[..., None] == numbers).any(1)  # [regrouped micro-batches, stock's]
    return loss_from(totals).where(holds[place.number] & ~holds[place.number + 1 :].any(0), 0).sum()
