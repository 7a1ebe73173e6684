"""Where a model's foreign code sits, and so what it can see and which savings it costs."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from patchkit.engine.provenance.description import Description
from patchkit.engine.provenance.origins import Foreign, is_foreign
from patchkit.engine.provenance.survey import attends
from patchkit.engine.provenance.vouch import is_vouched
from patchkit.engine.reasons import Reason, Why
from patchkit.engine.walk import walk

_REMOVE = "Remove it while training: patchkit.tokenwise does not help there."


@dataclass(frozen=True)
class Scope:
    bodies: list[nn.Module]  # the language model's children that turn tokens into hidden states
    decoder: nn.Module
    around: list[Foreign]  # outside those, and not vouched for: it may see logits or labels
    inside: list[Foreign]  # within them, and not vouched for: it sees the rows
    vouched: list[Foreign]
    has_vouched_forward: bool  # between the bodies and the model's output


def scope_of(description: Description, model: PreTrainedModel, head: nn.Module | None) -> Scope:
    """`model` is the one inside PEFT's wrappers."""
    scope = description.once("scope", lambda: _scope(description, model, head), sees_hooks=True)
    if weights := _foreign_weights(description):
        inside, vouched = ([found for found in weights if found.vouched == side] for side in (False, True))
        return replace(scope, inside=scope.inside + inside, vouched=scope.vouched + vouched)
    return scope


def _scope(description: Description, model: PreTrainedModel, head: nn.Module | None) -> Scope:
    survey, decoder = description.survey, model.get_decoder()
    if decoder is head:  # ModernBERT's head has that name
        decoder = model.base_model
    bodies = [child for child in model.children() if child is model.base_model or decoder in walk(child)]
    unused = [child for name, child in model.named_children() if name not in survey.names and child not in bodies]
    outer = dict.fromkeys(walk(description.root, but={*bodies, *unused} - {head}))
    reached = outer | dict.fromkeys(module for body in bodies for module in walk(body))
    entries = {module: entry for module, entry in survey.entries.items() if module in reached and entry.foreign}
    names = {module: name for name, module in description.root.named_modules()} if entries else {}
    around, inside, vouched, seen = list[Foreign](), list[Foreign](), list[Foreign](), set[object]()
    for module, entry in entries.items():
        for found in entry.foreign:
            gets_logits = module in outer and (module is head or found not in entry.in_class)
            if gets_logits:  # and there are none
                found = replace(found, vouched=False, vouchable=False)
            elif found.vouched and found.checkpoints and attends(module):
                found = Foreign(f"{found.name}, which checkpoints attention by hand,", vouchable=False)
            if (found, module in outer) not in seen:
                seen.add((found, module in outer))
                placed = replace(found, name=f"{found.name} on {names[module] or 'the model'}")
                (vouched if found.vouched else around if module in outer else inside).append(placed)
    return Scope(bodies, decoder, around, inside, vouched, not outer.keys().isdisjoint(entries))


def _foreign_weights(description: Description) -> list[Foreign]:
    """Tensor subclasses, which see every operation that they take part in."""
    kinds: set[Any] = set(map(type, description.parameters)) - {nn.Parameter, Tensor}
    return [
        Foreign(f"the tensor class {kind.__qualname__}", is_vouched(kind))
        for kind in kinds
        if is_foreign(kind.__torch_function__) or is_foreign(kind.__torch_dispatch__)
    ]


def blame(cost: Why, *found: Foreign) -> Reason:
    """It names the code. If any of it cannot be vouched for, the remedy says so."""
    first = min(found, key=lambda each: each.vouchable)
    others = f" (and {len(found) - 1} more)" if len(found) > 1 else ""
    reason = cost(code=first.name + others)
    return reason if first.vouchable else replace(reason, remedy=_REMOVE)
